"""Our names and patches against the installed vLLM. `make test` runs this on both releases."""

import contextlib
from importlib import metadata

import pytest

from support import compat, starts
from support.children import Child, ChildError, in_child
from support.engines import shard_config

pytestmark = pytest.mark.model

only_on_035 = pytest.mark.skipif(
    not metadata.version("vllm").startswith("0.35."), reason="only on vLLM 0.35"
)


def test_every_name_resolves():
    assert in_child(compat.missing_names) == {}


def test_one_rank_halves_large_batches_but_not_while_it_profiles(checkpoint):
    assert in_child(compat.halves, checkpoint("llama"), [(64, False), (8, False), (64, True)]) == (
        [2, 1, 1],
        1,
    )


@only_on_035
def test_microbatches_refuse_to_take_turns_at_all_reduces(checkpoint):
    with pytest.raises(ChildError, match="cannot be used with --dbo-schedule all-reduce-overlap"):
        in_child(compat.halves, checkpoint("llama"), [], dbo_schedule="all-reduce-overlap")


def test_a_shards_process_group_keeps_its_store(checkpoint):
    """Without it, NCCL's monitor logs a stack trace every five minutes."""
    read_back = Child(starts.read_back_from_a_shards_store, checkpoint("qwen3_moe"), b"kept")
    with contextlib.closing(read_back):
        assert read_back.result(timeout=120) == b"kept"


def test_a_spawned_engine_accepts_the_configuration(checkpoint):
    pickled = in_child(compat.pickled_config, checkpoint("qwen3_moe"))
    assert in_child(compat.check_again, pickled) == compat.ATTENTION


@only_on_035
def test_a_cpu_refuses_drafts(checkpoint):
    drafts = {"method": "ngram", "num_speculative_tokens": 2}
    with pytest.raises(ChildError, match=r"speculative decoding .* on a CPU with vLLM 0\.35"):
        in_child(shard_config, checkpoint("qwen3_moe"), compat.ATTENTION, speculative_config=drafts)


def test_ascend_refuses_any_release_but_one(checkpoint):
    with pytest.raises(ChildError, match=r"vLLM 0\.35 is not supported on Ascend"):
        in_child(compat.start_ascend_on, checkpoint("llama"), "0.35")
