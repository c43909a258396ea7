"""Lets vLLM's NVIDIA models with sparse attention be built on a CPU. Only attention is replaced."""

import copy
import dataclasses

import torch
from torch import nn

from afd_runtime.vllm_compat import releases

NVIDIA_CLASSES = {
    "DeepseekV32ForCausalLM": "vllm.models.deepseek_v32.nvidia.model:DeepseekV32ForCausalLM",
    "GlmMoeDsaForCausalLM": "vllm.models.deepseek_v32.nvidia.model:DeepseekV32ForCausalLM",
    "DeepseekV4ForCausalLM": "vllm.models.deepseek_v4.nvidia.model:DeepseekV4ForCausalLM",
}
AS_ON_NVIDIA = {
    "model_class_overrides": NVIDIA_CLASSES,
    "kernel_config": {"enable_jit_warmup": False},
}


def allow_on_cpu():
    from afd_runtime.platforms.cpu import Cpu

    Cpu.adjust_config = lambda *_: None


def dense_attention():
    """For DeepSeek V3.2 and GLM-MoE-DSA: exact while the indexer would keep every token."""
    from vllm.model_executor.layers.linear import MergedColumnParallelLinear
    from vllm.model_executor.models.deepseek_v2 import DeepseekV2MLAAttention
    from vllm.models.common.ops.sequence_parallel import sp_all_gather
    from vllm.models.deepseek_v32.nvidia import model

    class DenseAttention(DeepseekV2MLAAttention):
        def __init__(self, vllm_config, config, prefix, **_index):
            dense = copy.copy(config)
            dense.__class__ = type("Dense", (type(config),), {"index_topk": property()})
            sizes = ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
            sizes += ("hidden_size", "q_lora_rank", "kv_lora_rank", "max_position_embeddings")
            super().__init__(
                vllm_config,
                dense,
                num_heads=config.num_attention_heads,
                cache_config=vllm_config.cache_config,
                quant_config=vllm_config.quant_config,
                prefix=prefix,
                reduce_results=False,
                **{size: getattr(config, size) for size in sizes},
            )
            # Under sequence parallelism, 0.30's layer gathers the rows, and 0.35's attention does.
            is_sharded = vllm_config.parallel_config.use_sequence_parallel_moe
            self.gathers = is_sharded and releases.installed() != "0.30"
            # Loaded, but never run.
            heads, width = config.index_n_heads, config.index_head_dim
            self.indexer = nn.Module()
            self.indexer.wq_b = nn.Linear(config.q_lora_rank, heads * width, bias=False)
            self.indexer.k_norm = nn.LayerNorm(width)
            if releases.installed() == "0.30":
                self.indexer.wk_weights_proj = MergedColumnParallelLinear(
                    config.hidden_size, [width, heads], bias=False, disable_tp=True
                )
            else:
                self.indexer.wk = nn.Linear(config.hidden_size, width, bias=False)
                self.indexer.weights_proj = nn.Linear(config.hidden_size, heads, bias=False)
            self.indexer.requires_grad_(False)

        def forward(self, positions, hidden_states):
            if self.gathers:
                hidden_states = sp_all_gather(hidden_states)[: len(positions)]
            return super().forward(positions, hidden_states, None)

    allow_on_cpu()
    model.DeepseekV32Attention = DenseAttention
    # This replaces a Triton kernel. Given None as the normed rows, the first layer norms them.
    model.fused_embed_norm = lambda ids, table, **_: (table[ids], None)


def cpu_attention():
    """For DeepSeek V4: its attention class for CPUs has the same weights, though no kernels."""
    from vllm.models.deepseek_v4.cpu.cpu_sparse import DeepseekV4CPUAttention
    from vllm.models.deepseek_v4.nvidia import model

    allow_on_cpu()
    model._select_dsv4_attn_cls = lambda _: DeepseekV4CPUAttention
    torch.cuda.Stream = torch.cpu.Stream
    torch.ops._C.convert_weight_packed = lambda weight: weight


def always_reduce():
    """A planted fault: attention all-reduces after a block although the model does so later."""
    from afd_runtime.attention import model

    dense_attention()
    stub = model._stub
    model._stub = lambda *a, **k: dataclasses.replace(stub(*a, **k), reduces=True)
