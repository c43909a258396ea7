"""Routed experts in plain PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

Activation = Callable[[torch.Tensor, Any], torch.Tensor]


def _gated(function: Callable[[torch.Tensor], torch.Tensor]) -> Activation:
    def activate(both: torch.Tensor, settings: Any) -> torch.Tensor:
        gate, up = both.chunk(2, -1)
        if limit := settings.swiglu_limit:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        return function(gate) * up

    return activate


def _openai_swiglu(both: torch.Tensor, _settings: Any) -> torch.Tensor:
    """As in gpt-oss, where the gate's columns alternate with the others."""
    gate, up = both.unflatten(-1, (-1, 2)).clamp(max=7.0).unbind(-1)  # type: ignore[no-untyped-call]
    result: torch.Tensor = gate * torch.sigmoid(1.702 * gate) * (up.clamp(min=-7.0) + 1)
    return result


def _step_swiglu(both: torch.Tensor, _settings: Any) -> torch.Tensor:
    """As in Step 3.5, which limits the gate after its activation and not before."""
    gate, up = both.chunk(2, -1)
    return functional.silu(gate).clamp(max=7.0) * up.clamp(-7.0, 7.0)


ACTIVATIONS: dict[str, Activation] = {
    "silu": _gated(functional.silu),
    "gelu": _gated(functional.gelu),
    "gelu_tanh": _gated(partial(functional.gelu, approximate="tanh")),
    "swigluoai": _openai_swiglu,
    "swiglustep": _step_swiglu,
    "relu2_no_mul": lambda up, _: up.relu().square(),
}


def apply_experts(
    kernel: Any,
    *,
    output: torch.Tensor,
    hidden_states: torch.Tensor,
    w1: torch.Tensor,
    w2: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    activation: Any,
    expert_map: torch.Tensor | None,
    apply_router_weight_on_input: bool,
    **_workspace: object,
) -> None:
    """Stands for CPUUnquantizedExperts.apply, which also ignores `expert_map`."""
    activate = ACTIVATIONS[activation.value]
    ids = topk_ids.flatten().long()
    if expert_map is not None:
        ids = torch.where(ids < 0, ids, expert_map[ids])
    # Sorted by expert, each one's rows are a single slice. Those of other shards come first.
    ids, order = ids.sort(stable=True)
    foreign, *counts = torch.bincount(ids + 1, minlength=1).tolist()
    order = order[foreign:]
    rows = order // topk_ids.shape[1]
    results = []
    for expert, inputs in enumerate(hidden_states[rows].split(counts) if counts else ()):  # type: ignore[no-untyped-call]
        if len(inputs):
            up = functional.linear(inputs, w1[expert], _row(kernel.w1_bias, expert))
            inner = activate(up, kernel.moe_config)
            results.append(functional.linear(inner, w2[expert], _row(kernel.w2_bias, expert)))
    total = torch.zeros_like(output, dtype=torch.float32)
    if results:
        parts = torch.cat(results).float()
        # Where the weight goes on the input, vLLM has put it there already.
        if not apply_router_weight_on_input:
            parts *= topk_weights.flatten()[order, None]
        total.index_add_(0, rows, parts)
    output.copy_(total)


def _row(biases: torch.Tensor | None, expert: int) -> torch.Tensor | None:
    return None if biases is None else biases[expert]
