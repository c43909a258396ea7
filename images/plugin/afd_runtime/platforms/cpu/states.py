"""Runs the recurrent layers over a batch, each sequence with its own slot of the cache.

Names and argument orders are those of vLLM's compiled kernels.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.nn import functional

from afd_runtime.platforms.cpu.recurrent import convolve, gated_delta_rule, state_space


def convolve_step(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    conv_state_indices: Tensor,
    query_start_loc: Tensor | None,
    pad_slot_id: int,
) -> Tensor:
    """One token of each sequence."""
    out = x.clone()
    for row, slot in enumerate(conv_state_indices.reshape(len(x), -1)[:, 0].tolist()):
        if slot != pad_slot_id:
            out[row] = convolve(x[row, None], conv_state[slot], weight, bias)[0]
    return functional.silu(out) if activation else out


def scan_step(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor,
    z: Tensor | None,
    dt_bias: Tensor,
    dt_softplus: bool,
    sources: Tensor,
    destinations: Tensor | None,
    null_block_id: int,
    out: Tensor,
    *_for_drafts: object,
) -> None:
    """One token of each sequence. With prefix caching, the new state may go to another slot."""
    steps = dt.float() + dt_bias
    steps = functional.softplus(steps) if dt_softplus else steps
    slots = (sources, sources if destinations is None else destinations)
    pairs = zip(*(each.reshape(len(x), -1)[:, 0].tolist() for each in slots), strict=True)
    for index, (source, destination) in enumerate(pairs):
        if source != null_block_id:
            row = slice(index, index + 1)
            state[destination] = state[source]
            gate = None if z is None else z[row]
            out[row] = state_space(
                x[row], steps[row], a, b[row], c[row], d, gate, state[destination]
            )


def scan(
    out: Tensor,
    states: Tensor,
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor,
    z: Tensor | None,
    cu_seqlens: Tensor,
) -> None:
    """Mamba 2's prefill, where `dt`, `a` and `d` have one value for each head."""
    a, d = a.view(-1, 1, 1), d.view(len(d), -1)
    for state, rows in zip(states, _sequences(cu_seqlens), strict=True):
        gate = None if z is None else z[rows]
        out[rows] = state_space(x[rows], dt[rows, :, None], a, b[rows], c[rows], d, gate, state)


def attend_linearly(
    layer: Any, batch: Any, states: tuple[Tensor, Tensor], mixed: Tensor, b: Tensor, a: Tensor
) -> Iterator[tuple[slice, Tensor]]:
    """Gated DeltaNet, as in Qwen3-Next. It gives each sequence's rows and their output."""
    count = batch.num_decodes + batch.num_prefills
    for index, rows in enumerate(_sequences(batch.non_spec_query_start_loc[: count + 1])):
        window, memory = (
            each[batch.non_spec_state_indices_tensor[index].item()] for each in states
        )
        if index >= batch.num_decodes and not batch.has_initial_state[index]:
            window.zero_()
            memory.zero_()
        convolved = convolve(mixed[rows], window, layer.conv1d.weight, layer.conv1d.bias)
        parts = layer.rearrange_mixed_qkv(functional.silu(convolved).contiguous())
        query, key, value = (part[0] for part in parts)
        decay = -layer.A_log.float().exp() * functional.softplus(a[rows].float() + layer.dt_bias)
        rate = b[rows].float().sigmoid()
        yield rows, gated_delta_rule(query, key, value, decay.exp(), rate, memory)


def _sequences(starts: Tensor) -> Iterator[slice]:
    return itertools.starmap(slice, itertools.pairwise(starts.tolist()))
