"""The modules that stand where FFN weights were, and the custom op that they call."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from afd_runtime.attention.calls import BlockCall
from afd_runtime.vllm_compat.names import (
    LayerNameType,
    direct_register_custom_op,
    encode_layer_name,
    resolve_layer_name,
    tensor_model_parallel_all_reduce,
)

_CALLS: dict[str, BlockCall] = {}


def _remote_ffn(
    hidden: torch.Tensor,
    logits: torch.Tensor | None,
    token_ids: torch.Tensor | None,
    output: torch.Tensor,
    rows_are_shared: bool,
    layer_name: LayerNameType,
) -> None:
    _CALLS[resolve_layer_name(layer_name)](hidden, logits, token_ids, output, rows_are_shared)


# The output is an argument so that it keeps its address between pieces of a CUDA graph.
direct_register_custom_op(
    "afd_remote_ffn", _remote_ffn, mutates_args=["output"], fake_impl=lambda *_, **__: None
)


@dataclass(frozen=True)
class Stub:
    """What the compiler sees of one layer's call."""

    name: str
    rows_are_shared: bool
    """All tensor-parallel ranks are given the same rows."""
    reduces: bool
    """False where the model leaves the all-reduce to a later step."""

    def bind(self, call: BlockCall) -> "Stub":
        _CALLS[self.name] = call
        return self

    def run(
        self,
        hidden: torch.Tensor,
        logits: torch.Tensor | None,
        token_ids: torch.Tensor | None,
        rows_are_own: bool = False,
    ) -> torch.Tensor:
        shared = self.rows_are_shared and not rows_are_own
        rows = hidden.reshape(-1, hidden.shape[-1])
        output = torch.empty_like(rows, memory_format=torch.contiguous_format)
        name = encode_layer_name(self.name)
        torch.ops.vllm.afd_remote_ffn(rows, logits, token_ids, output, shared, name)
        if shared and self.reduces:
            output = tensor_model_parallel_all_reduce(output)
        return output.view(hidden.shape)


class RemoteBlock(nn.Module):
    afd_stub: Stub

    @classmethod
    def take_over(cls, block: nn.Module, stub: Stub) -> None:
        """Change the block in place, into a subclass: decoder layers test its type."""
        original = type(block)
        if original not in _REMOTE_CLASSES:
            _REMOTE_CLASSES[original] = type(f"Remote{original.__name__}", (cls, original), {})
        block.__class__ = _REMOTE_CLASSES[original]
        for members in (block._modules, block._parameters, block._buffers):
            members.clear()
        vars(block)["afd_stub"] = stub

    def forward(
        self,
        hidden_states: torch.Tensor,
        input_ids: torch.Tensor | None = None,
        already_sequence_parallel: bool = False,
    ) -> torch.Tensor:
        return self.afd_stub.run(hidden_states, None, input_ids, already_sequence_parallel)


_REMOTE_CLASSES: dict[type, Any] = {}


class RemoteExperts(nn.Module):
    """Stands for vLLM's MoERunner in a block whose own forward still runs."""

    def __init__(self, stub: Stub, runs_router: bool) -> None:
        super().__init__()
        self.stub = stub
        self.runs_router = runs_router

    def forward(
        self,
        hidden_states: torch.Tensor,
        router_logits: torch.Tensor,
        input_ids: torch.Tensor | None = None,
    ) -> torch.Tensor:
        return self.stub.run(hidden_states, None if self.runs_router else router_logits, input_ids)
