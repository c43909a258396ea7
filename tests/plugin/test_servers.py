"""Every kind of parallelism at once, through `afd run`, with both roles over two pods."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file

from e2e.load import stream
from support.checkpoints import assert_exact, prompts
from support.private_network import private_network
from support.servers import AfdRun, cpu_spec

pytestmark = pytest.mark.model

ATTENTION, FFN = ("attention-0-0", "attention-0-1"), ("ffn-0-0", "ffn-0-1")


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint("deepseek_v2")


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    spec = cpu_spec(model, "--no-enable-prefix-caching") | {
        "topology": {
            "attention": {
                "dataParallel": 2,
                "tensorParallel": 2,
                "sequenceParallel": True,
                "pods": 2,
            },
            "ffn": {"expertParallel": 4, "pods": 2},
        },
        "connector": {"gate": "attention", "async": True},
        "attention": {"args": ["--max-logprobs=512", f"--kv-cache-memory-bytes={2**25}"]},
    }
    with private_network(), AfdRun(spec, tmp_path_factory.mktemp("run")) as run:
        yield run.wait()


def by_rank(run, pods, name):
    return {rank: value for pod in pods for rank, value in run.metrics(pod)[name].items()}


def test_it_answers_as_the_unsplit_model(run, model):
    # Alone, a prompt leaves one data-parallel rank idle, and one token leaves a tensor rank none.
    answers = run.complete(prompts([1]), 4, logprobs=512)
    answers += run.complete(prompts() + prompts(seed=1), 8, logprobs=512)
    assert_exact(model, answers)
    sent = by_rank(run, ATTENTION, "afd_attention_sent_rows_total")
    received = by_rank(run, FFN, "afd_ffn_batch_rows_sum")
    assert sorted(sent) == sorted(received) == [0, 1, 2, 3]
    assert all(sent.values()) and all(received.values())


def test_sequence_parallelism_is_in_effect(run, model):
    """Only then does each tensor-parallel rank hold the shared experts whole."""
    whole = ("norm.", ".kv_a_proj_with_mqa.", ".mlp.gate.", ".shared_experts.")
    owned = shared = 0
    for name, tensor in load_file(model / "model.safetensors").items():
        if ".mlp.experts." not in name:
            owned += tensor.nbytes // (1 if any(mark in name for mark in whole) else 2)
            shared += tensor.nbytes * (".shared_experts." in name)
    held = by_rank(run, ATTENTION, "afd_parameter_bytes")
    assert held == dict.fromkeys(range(4), pytest.approx(owned, abs=shared / 10))


def test_on_sigterm_the_first_pod_finishes_the_streams_of_both(run, model):
    """This ends the server, so it comes last. In a cluster, a preStop hook holds the other pod."""
    begun = [threading.Event(), threading.Event()]

    def ask(rank, tokens):
        headers = {"X-data-parallel-rank": str(rank)}
        return stream(run.url, prompts([3])[0], tokens, begun[rank].set, headers)

    with ThreadPoolExecutor() as pool:
        # The other pod's stream outlasts the first pod's own.
        streams = [pool.submit(ask, 0, 25), pool.submit(ask, 1, 60)]
        assert all(event.wait(60) for event in begun)
        os.kill(run.pods()[ATTENTION[0]][0], signal.SIGTERM)
        assert_exact(model, [each.result() for each in streams])
    assert "draining in-flight requests" in run.log(f"m-{ATTENTION[0]}")


@pytest.mark.long
def test_data_parallel_ranks_of_one_pod_need_no_numa_node_each(model, tmp_path):
    """Left to itself, vLLM 0.35 would ask for one."""
    spec = cpu_spec(model, f"--kv-cache-memory-bytes={2**25}") | {
        "topology": {"attention": {"dataParallel": 2}},
    }
    with private_network(), AfdRun(spec, tmp_path) as run:
        assert_exact(model, run.wait().complete(prompts(), 6, logprobs=5))
