"""With a draft on attention, a split model writes and accepts what unsplit vLLM does."""

import functools
import signal

import pytest
from safetensors.torch import load_file

from support import drafts
from support.checkpoints import assert_exact, difference
from support.children import Child, ChildError, in_child, new_host
from support.draft_checkpoints import DRAFT_TOKENS, write_drafted
from support.draft_comparison import assert_as_good, score
from support.engines import Split, generate, generate_unsplit, placement, serve_shard

pytestmark = pytest.mark.model

FAMILY_OF_METHOD = {
    "mtp": "deepseek_v3",
    "eagle3": "qwen3_moe",
    "eagle": "llama",
    "draft_model": "qwen3_moe",
    "ngram": "qwen3_moe",
}
ASYNC = placement("attention", routed=True, experts=2)
SEQUENCE = {"data": 2, "tensors": 2, "enable_expert_parallel": True}
CASES = {
    "mtp-async-tp": ("mtp", ASYNC, {"tensors": 2}),
    # Three ranks do not divide the width of the draft's experts.
    "mtp-dp": ("mtp", placement(), {"data": 3}),
    "mtp-sp": ("mtp", placement(), SEQUENCE),
    "eagle3-async-tp": ("eagle3", ASYNC, {"tensors": 2}),
    "eagle3-dp": ("eagle3", placement("attention"), {"data": 2}),
    "eagle": ("eagle", placement(), {}),
    "draft-model": ("draft_model", placement(), {}),
    # Its calls are cut up, since a step's draft tokens overflow the mailbox.
    "ngram": (
        "ngram",
        placement(connector="mailbox", connector_extra_config={"mailbox_rows": 16}),
        {},
    ),
}


@pytest.fixture(scope="module")
def drafted(tmp_path_factory):
    return functools.cache(
        lambda method: write_drafted(method, FAMILY_OF_METHOD[method], tmp_path_factory.mktemp("m"))
    )


@pytest.fixture(scope="module")
def assert_as_unsplit(drafted):
    unsplit = functools.cache(lambda method: answer_unsplit(drafted(method)))

    def check(method, answers):
        by_prompt = {tuple(answer.prompt): answer for answer in unsplit(method)}
        assert {tuple(answer.prompt) for answer in answers} == set(by_prompt)
        expected = [by_prompt[tuple(answer.prompt)] for answer in answers]
        counts = {count for answer in expected for count in answer.accepted}
        assert {0, DRAFT_TOKENS} < counts, "drafts must be accepted whole, in part, and not at all"

        error, same_tokens = difference(drafts.texts(answers), drafts.texts(expected))
        assert error < 1e-4 and same_tokens
        # Both engines verify drafts with our kernels, so transformers must judge those.
        assert_exact(drafted(method).model, drafts.texts(answers))
        assert [a.accepted for a in answers] == [a.accepted for a in expected], "accepted counts"

    return check


def answer_unsplit(case, **engine):
    engine |= drafts.engine_arguments(case)
    return in_child(generate_unsplit, case.model, case.prompts, drafts.count_accepted, **engine)


def split_of(case, afd, prepare=drafts.count_accepted, **engine):
    """Both roles are given the draft's flags."""
    return Split(case.model, afd, prepare, **drafts.engine_arguments(case), **engine)


@pytest.mark.parametrize("name", CASES)
def test_the_split_writes_and_accepts_what_unsplit_vllm_does(drafted, assert_as_unsplit, name):
    method, afd, server = CASES[name]
    with split_of(drafted(method), afd) as split:
        assert_as_unsplit(method, split.answer(drafted(method).prompts, **server))


@pytest.mark.parametrize(("method", "connector"), [("mtp", "mailbox"), ("eagle3", "tcp")])
def test_a_shard_killed_mid_run_changes_nothing(drafted, assert_as_unsplit, own, method, connector):
    case, afd = drafted(method), placement(connector=connector)
    with Split(case.model, afd, drafts.die_while_computing) as first:
        afd |= {"host": first.host, "bind_host": new_host()}
        arguments = (case.model, afd, case.prompts, drafts.count_accepted)
        attention = own(Child(generate, *arguments, **drafts.engine_arguments(case)))
        with pytest.raises(ChildError, match="the process died"):
            attention.result(*first.shards)
        first.shards[0].process.join()
        assert first.shards[0].process.exitcode == -signal.SIGKILL
    shard = placement(connector=connector, bind_host=first.host)
    answers, metrics = attention.result(own(Child(serve_shard, case.model, shard, 0)))
    assert metrics["afd_attention_resends_total"][0] > 0
    assert_as_unsplit(method, answers)


def test_attention_holds_the_drafts_experts_and_needs_them(drafted, assert_as_unsplit):
    case = drafted("mtp")
    with split_of(case, placement(), drafts.silence_the_drafts_experts) as split:
        answers = split.answer(case.prompts)
    with pytest.raises(AssertionError, match="accepted counts"):
        assert_as_unsplit("mtp", answers)

    def is_held(name):
        if name.startswith("model.layers.4."):
            return "embed_tokens" not in name and "shared_head.head" not in name
        return ".mlp." not in name

    tensors = load_file(case.model / "model.safetensors")
    expected = sum(tensor.nbytes for name, tensor in tensors.items() if is_held(name))
    assert split.metrics[0]["afd_parameter_bytes"][0] == expected


def test_the_gpus_comparison_passes_the_split_and_fails_a_dropped_answer(drafted):
    case, engine = drafted("mtp"), {"dtype": "bfloat16"}
    unsplit = score(case.model, answer_unsplit(case, **engine))
    with split_of(case, placement(), **engine) as split:
        assert_as_good(score(case.model, split.answer(case.prompts)), unsplit)
        split.prepare = drafts.drop_an_answer
        dropped = score(case.model, split.answer(case.prompts))
    with pytest.raises(AssertionError, match="log-probabilities are off"):
        assert_as_good(dropped, unsplit)
