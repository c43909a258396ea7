"""The two kernels that vLLM 0.35's CPU sampler does not have in PyTorch already.

The names and parameters are vLLM's. `expanded_idx_mapping` gives, for each row of logits, the row
of the runner's tables that holds its request's settings.
"""

import numpy as np
import torch
from torch import Tensor


def gumbel_sample(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    use_fp64: bool,
) -> Tensor:
    """The largest logit after Gumbel noise is added is a sample of their softmax.

    The noise depends only on the request's seed and the position, so a seeded request draws the
    same tokens in any batch. It is always in float64.
    """
    sampled = logits.argmax(-1)
    for index, row in enumerate(expanded_idx_mapping.tolist()):
        if row < 0 or temperature[row] == 0:
            continue
        scores = logits[index].double()
        if apply_temperature:
            scores = scores / temperature[row]
        # torch's CPU generator would keep only 32 bits of a seed.
        key = [int(positions[index]), int(is_drafting), int(seeds[row]) % 2**64]
        noise = np.random.default_rng(key).gumbel(size=len(scores))
        sampled[index] = (scores + torch.from_numpy(noise)).argmax()
    return sampled


def apply_logit_bias(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    positions: Tensor,
    num_allowed_token_ids: Tensor,
    allowed_token_ids: Tensor,
    num_logit_bias: Tensor,
    logit_bias_token_ids: Tensor,
    logit_bias: Tensor,
    min_lens: Tensor,
    num_stop_token_ids: Tensor,
    restore_when_all_masked: Tensor,
    stop_token_ids: Tensor,
    check_all_masked_rows: bool,
) -> None:
    """Applies `allowed_token_ids`, `logit_bias` and `min_tokens`, in that order and in place."""
    for index, row in enumerate(expanded_idx_mapping.tolist()):
        scores = logits[index]
        allowed = allowed_token_ids[row, : int(num_allowed_token_ids[row])]
        if len(allowed):
            kept = scores[allowed]
            scores.fill_(-torch.inf)[allowed] = kept

        biased = int(num_logit_bias[row])
        scores[logit_bias_token_ids[row, :biased]] += logit_bias[row, :biased]

        if positions[index] + 1 < min_lens[row]:
            stops = stop_token_ids[row, : int(num_stop_token_ids[row])]
            kept = scores[stops]
            scores[stops] = -torch.inf
            # A grammar that allows nothing but a stop wins over `min_tokens`.
            if check_all_masked_rows and restore_when_all_masked[row] and scores.isneginf().all():
                scores[stops] = kept
