"""`afd verify` on real servers, against `connector.name: none` with expert parallelism."""

import json
import subprocess
import sys

import pytest

from support.checkpoints import assert_exact, prompts
from support.private_network import private_network
from support.servers import AfdRun, cpu_spec

pytestmark = pytest.mark.model

SMALL_CACHE = f"--kv-cache-memory-bytes={2**25}"
FAULTS = {
    "dropped_answer": {},
    "sharded_shared_experts": {"dataParallel": 2, "tensorParallel": 2, "sequenceParallel": True},
}


def verify(*arguments):
    command = [sys.executable, "-m", "afd_operator", "verify", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


@pytest.fixture(scope="module")
def record(checkpoint, tmp_path_factory):
    model, folder = checkpoint("deepseek_v3"), tmp_path_factory.mktemp("unsplit")
    spec = cpu_spec(model, SMALL_CACHE) | {
        "connector": {"name": "none"},
        "topology": {"attention": {"tensorParallel": 2}},
    }
    with private_network(), AfdRun(spec, folder) as run:
        assert_exact(model, run.wait().complete(prompts(), 6, logprobs=5))
        assert "Expert parallelism is enabled" in run.log("m-attention-0")
        assert verify(run.url, "--record", folder / "record.json").returncode == 0
        assert verify(run.url, "--expect", folder / "record.json").returncode == 0
    # Noise would raise the limit, and float32 has next to none.
    assert json.loads((folder / "record.json").read_text())["noise"] < 1e-5
    return folder / "record.json"


@pytest.mark.parametrize(
    "fault", ["dropped_answer", pytest.param("sharded_shared_experts", marks=pytest.mark.long)]
)
def test_it_fails_on_a_planted_fault(checkpoint, record, tmp_path, fault):
    spec = cpu_spec(checkpoint("deepseek_v3"), SMALL_CACHE) | {
        "connector": {"async": True},
        "topology": {"attention": FAULTS[fault]},
        "attention": {"args": [f"--worker-extension-cls=support.{fault}.Extension"]},
    }
    with private_network(), AfdRun(spec, tmp_path) as run:
        result = verify(run.wait().url, "--expect", record)
    print(result.stdout)
    assert result.returncode == 1
    assert result.stdout.count("DIFFERS; most at prompt") == 3
    assert f"Differs from the reference: {run.url}" in result.stderr
