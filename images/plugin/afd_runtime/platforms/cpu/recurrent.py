"""The layers of hybrid models that keep a state in place of a KV cache, in plain PyTorch.

Each function takes one sequence, goes through it token by token, and updates its state in place.
"""

import torch
from torch.nn import functional


def convolve(
    inputs: torch.Tensor, state: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    """A causal convolution of [token, channel]. The state is [channel, earlier token]."""
    window = torch.cat([state.float(), inputs.float().T], 1)
    state.copy_(window[:, -state.shape[1] :])
    taps = window.unfold(1, weight.shape[-1], 1) * weight.float().view(len(window), 1, -1)
    return taps.sum(-1).T if bias is None else taps.sum(-1).T + bias


def gated_delta_rule(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    decay: torch.Tensor,
    rate: torch.Tensor,
    state: torch.Tensor,
) -> torch.Tensor:
    """Inputs are [token, head, channel] or [token, head], and the state is [head, value, key]."""
    heads_per_key = value.shape[1] // key.shape[1]
    query, key = (_unit(each).repeat_interleave(heads_per_key, 1) for each in (query, key))
    memory, outputs = state.float(), []
    for q, k, v, keep, write in zip(query, key, value, decay, rate, strict=True):
        memory = memory * keep[:, None, None]
        error = v - torch.einsum("hvk,hk->hv", memory, k)
        memory = memory + torch.einsum("h,hv,hk->hvk", write, error, k)
        outputs.append(torch.einsum("hvk,hk->hv", memory, q))
    state.copy_(memory)
    return torch.stack(outputs) / float(query.shape[-1] ** 0.5)


def _unit(vectors: torch.Tensor) -> torch.Tensor:
    return vectors * torch.rsqrt(vectors.square().sum(-1, keepdim=True) + 1e-6)


def state_space(
    inputs: torch.Tensor,
    step: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    c: torch.Tensor,
    skip: torch.Tensor,
    gate: torch.Tensor | None,
    state: torch.Tensor,
) -> torch.Tensor:
    """Mamba's scan, in its paper's letters. The state is [head, channel, component].

    `inputs` is [token, head, channel], and `b` and `c` are [token, group of heads, component].
    `step` and `skip` broadcast to `inputs`, and `a` to the state.
    """
    b, c = (each.float().repeat_interleave(len(state) // each.shape[1], 1) for each in (b, c))
    memory, rows = state.float(), []
    for x, delta, write, read in zip(inputs.float(), step, b, c, strict=True):
        memory = memory * (delta[..., None] * a).exp() + (delta * x)[..., None] * write[:, None]
        rows.append(torch.einsum("hcn,hn->hc", memory, read))
    state.copy_(memory)
    outputs = torch.stack(rows) + skip * inputs
    return outputs if gate is None else outputs * functional.silu(gate.float())
