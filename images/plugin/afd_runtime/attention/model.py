"""Turns a skeleton into attention's model."""

from typing import Any

import torch
from torch import nn

from afd_runtime.attention.calls import BlockCall, LogitsCall, Rank, RoutedCall
from afd_runtime.attention.modules import RemoteBlock, RemoteExperts, Stub
from afd_runtime.config import ConfigError
from afd_runtime.split.blocks import Block, is_whole, output_projection
from afd_runtime.split.families import family_of
from afd_runtime.split.model import Skeleton
from afd_runtime.split.ownership import Part, locate
from afd_runtime.vllm_compat.lone_token import share_lone_tokens


def attention_model(skeleton: Skeleton, rank: Rank, device: torch.device) -> nn.Module:
    config = skeleton.share.config
    family = family_of(skeleton.vllm_config.model_config.hf_config.model_type)
    for block in skeleton.blocks:
        if not config.compute_gate_on_attention:
            stub = _stub(block, rank, before_chunking=family.chunks_rows_itself)
            RemoteBlock.take_over(block.module, stub.bind(BlockCall(block, rank)))
        elif block.runner is not None:
            if config.async_dispatch:
                _check_shared_experts(block)
                call: BlockCall = RoutedCall(block, rank, config, device)
            else:
                call = LogitsCall(block, rank)
                for name in block.children(Part.SHARED):
                    setattr(block.module, name, None)
            stub = _stub(block, rank, before_chunking=False).bind(call)
            block.module.experts = RemoteExperts(stub, runs_router=block.runner.gate is not None)
    _forget_experts(skeleton.model, skeleton.vllm_config.compilation_config)
    model: nn.Module = skeleton.model
    share_lone_tokens(model)
    return model


def _stub(block: Block, rank: Rank, before_chunking: bool) -> Stub:
    """The block was built for this server's parallelism, so it shows what the model expects."""
    if block.runner is None:
        divided = not is_whole(block.module)
        reduces = not divided or output_projection(block.module).reduce_results
        return Stub(block.name, divided, reduces)
    moe = block.runner.moe_config
    shared = rank.count > 1 and (before_chunking or not moe.is_sequence_parallel)
    return Stub(block.name, shared, reduces=not moe.skip_final_all_reduce)


def _check_shared_experts(block: Block) -> None:
    shared = block.shared_experts
    if block.runner.moe_config.is_sequence_parallel and shared is not None and not is_whole(shared):
        raise ConfigError(
            f"{block.name} divides its shared experts over ranks that hold different tokens; "
            "turn off sequence parallelism or async"
        )


def _forget_experts(model: Any, compilation: Any) -> None:
    """The engine would otherwise warm up and inspect experts that are not here."""
    for name in [name for name in compilation.static_forward_context if locate(name)]:
        del compilation.static_forward_context[name]
    compilation.static_all_moe_layers.clear()
    for module in model.modules():
        if "moe_layers" in vars(module):
            module.moe_layers = []
            module.num_moe_layers = 0
