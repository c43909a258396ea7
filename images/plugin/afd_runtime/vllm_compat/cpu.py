"""Where vLLM looks for the compiled CPU kernels that its standard wheel lacks.

The kernels themselves are in `platforms/cpu/`, which hands them over by the names used here.
"""

import importlib
from collections.abc import Mapping
from typing import Any, NoReturn

import torch

from afd_runtime.vllm_compat import releases
from afd_runtime.vllm_compat.patching import replace

_OPS = {"0.30": "_custom_ops", "0.35": "_cpu_ops"}
_MOE = "model_executor.layers.fused_moe"


def install_kernels(kernels: Mapping[str, object]) -> None:
    # vLLM's stand-ins for streams and pinned memory.
    _module("v1.worker.cpu.shm")
    ops = _module(_OPS[releases.installed()])
    experts = _module(f"{_MOE}.experts.cpu_moe").CPUUnquantizedExperts

    replace(ops, "cpu_attn_get_scheduler_metadata", lambda **_: None)
    replace(ops, "cpu_attn_reshape_and_cache", kernels["store"])
    replace(ops, "cpu_attention_with_kv_cache", kernels["attend"])
    replace(ops, "mla_decode_kvcache_cpu", kernels["attend_latent"])
    replace(_module("model_executor.layers.utils"), "check_cpu_sgl_kernel", lambda *_: False)
    # Packing and padding serve only the compiled kernel.
    replace(experts, "process_weights_after_loading", lambda *_: None)
    replace(experts, "apply", kernels["apply_experts"])
    replace(_module(f"{_MOE}.router.cpu_router"), "_sqrtsoftplus_bias_topk", kernels["choose"])

    provide_op("silu_and_mul", _looked_up_only)
    provide_op("silu_and_mul_with_clamp", _looked_up_only)
    # It binds memory to a NUMA node, which is left to the kubelet.
    provide_op("init_cpu_memory_env", lambda nodes: None)
    provide_op("compute_slot_mapping_kernel_impl", kernels["map_slots"])


def provide_op(name: str, kernel: object) -> None:
    """An op of the compiled library, which is absent. So this replaces nothing."""
    setattr(torch.ops._C, name, kernel)


def _module(name: str) -> Any:
    return importlib.import_module(f"vllm.{name}")


def _looked_up_only(*_: object) -> NoReturn:
    raise NotImplementedError("a compiled vLLM kernel was called; keep custom_ops at none on a CPU")
