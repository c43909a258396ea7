"""The features of the CPU's paged attention that the tiny checkpoints do not reach."""

import pytest
import torch

from afd_runtime.platforms.cpu import attention

BLOCK, HEADS, KV_HEADS, CHANNELS = 4, 4, 2, 8
LENGTH, NEW = 19, 7


def paged(**features):
    torch.manual_seed(0)
    query = torch.randn(NEW, HEADS, CHANNELS)
    key, value = torch.randn(2, LENGTH, KV_HEADS, CHANNELS)
    caches = torch.full((2, 9, KV_HEADS, BLOCK, CHANNELS), torch.nan)
    table = torch.tensor([[7, 2, 5, 0, 8]], dtype=torch.int32)
    slots = torch.empty(LENGTH, dtype=torch.long)
    attention.map_slots(torch.tensor([0, LENGTH]), torch.arange(LENGTH), table, slots, BLOCK)
    attention.store(key, value, *caches, slots, "vec")
    output = torch.empty_like(query)
    plain = {
        "causal": True,
        "sliding_window": -1,
        "softcap": 0,
        "alibi_slopes": None,
        "s_aux": None,
    }
    attention.attend(
        query=query,
        key_cache=caches[0],
        value_cache=caches[1],
        output=output,
        query_start_loc=torch.tensor([0, NEW]),
        seq_lens=torch.tensor([LENGTH]),
        block_table=table,
        scale=0.5,
        **plain | features,
    )
    return query, key, value, output


@pytest.mark.parametrize(
    ("window", "cap", "sinks"),
    [(-1, 0, None), (5, 0, None), (-1, 1.5, None), (5, 0, torch.arange(HEADS) / 2)],
)
def test_it_equals_attention_worked_out_one_head_at_a_time(monkeypatch, window, cap, sinks):
    monkeypatch.setattr(attention, "QUERY_CHUNK", 3)
    query, key, value, output = paged(sliding_window=window, softcap=cap, s_aux=sinks)
    for row in range(NEW):
        end = LENGTH - NEW + row + 1
        seen = slice(end - window if window > 0 else 0, end)
        for head in range(HEADS):
            scores = 0.5 * key[seen, head // 2] @ query[row, head]
            scores = cap * (scores / cap).tanh() if cap else scores
            # A sink takes its share of the weights, and has no value.
            total = scores.exp().sum() + (0 if sinks is None else sinks[head].exp())
            torch.testing.assert_close(
                output[row, head], scores.exp() / total @ value[seen, head // 2]
            )


@pytest.mark.parametrize(
    ("feature", "name"),
    [
        ({"alibi_slopes": torch.ones(HEADS)}, "ALiBi"),
        ({"causal": False}, "not causal"),
    ],
)
def test_it_refuses_what_it_does_not_implement(feature, name):
    with pytest.raises(NotImplementedError, match=name):
        paged(**feature)
