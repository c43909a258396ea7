"""MTP on a split model against MTP on unsplit vLLM, compiled and under CUDA graphs."""

import contextlib

import pytest
import torch

from support.draft_checkpoints import write_drafted
from support.draft_comparison import ask_server, assert_as_good, score, server_arguments
from support.gpu_comparison import ARGUMENTS, PROMPTS, SHAPES
from support.private_network import private_network
from support.servers import AfdRun, Unsplit

pytestmark = pytest.mark.gpu

SHAPE = SHAPES["deepseek_v2"]
DROP = ["--worker-extension-cls", "support.dropped_answer.Extension"]
# A shard is given the draft's flags too, as it is wherever they stand in engine.args.
SPECS = {
    "async": {"topology": {"ffn": {"expertParallel": 2}}},
    "nccl": {"connector": {"name": "nccl"}},
    "v1-runner": {"attention": {"env": [{"name": "VLLM_USE_V2_MODEL_RUNNER", "value": "0"}]}},
    "planted": {"attention": {"args": DROP}},
}


@pytest.fixture(scope="module")
def drafted(tmp_path_factory):
    with torch.device("cuda"):
        written = write_drafted("mtp", "deepseek_v3", tmp_path_factory.mktemp("mtp"), **SHAPE)
    torch.cuda.empty_cache()
    return written


@pytest.fixture(scope="module")
def drafting(request, drafted, tmp_path_factory):
    """The servers of all selected tests start side by side, since compiling takes only the CPU."""
    folder, arguments = tmp_path_factory.mktemp("drafting"), ARGUMENTS + server_arguments(drafted)
    calls = (getattr(item, "callspec", None) for item in request.session.items)
    names = {call.params["mtp"] for call in calls if call and "mtp" in call.params}
    common = {"model": {"name": str(drafted.model)}, "engine": {"args": arguments}}
    with private_network(), contextlib.ExitStack() as stack:
        started = {
            "whole": stack.enter_context(Unsplit(drafted.model, arguments, folder / "whole"))
        }
        for name in names:
            started[name] = stack.enter_context(AfdRun(common | SPECS[name], folder / name))
        yield started


@pytest.fixture(scope="module")
def unsplit(drafted, drafting):
    return score_of(drafting["whole"], drafted)


def score_of(server, drafted):
    server.wait()
    answers = ask_server(server, PROMPTS, 5) + ask_server(server, PROMPTS, len(PROMPTS))
    return score(drafted.model, answers)


@pytest.mark.parametrize("mtp", [name for name in SPECS if name != "planted"])
def test_the_split_drafts_as_well_as_unsplit_vllm(drafted, drafting, unsplit, mtp):
    assert_as_good(score_of(drafting[mtp], drafted), unsplit)
    log = drafting[mtp].log("m-attention-0")
    assert "torch.compile took" in log
    assert "Capturing CUDA graphs" in log


@pytest.mark.parametrize("mtp", ["planted"])
def test_a_dropped_answer_fails_the_comparison(drafted, drafting, unsplit, mtp):
    with pytest.raises(AssertionError, match="log-probabilities are off"):
        assert_as_good(score_of(drafting[mtp], drafted), unsplit)
