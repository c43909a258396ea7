"""`afd-colocated` as a process, with a small program in place of each role."""

import ctypes
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from afd_runtime.colocated.cli import parse
from afd_runtime.colocated.devices import deal
from afd_runtime.colocated.errors import FatalError
from afd_runtime.colocated.restarts import STARTUP_SECONDS, BackOff, Liveness

pytestmark = pytest.mark.slow
PR_SET_CHILD_SUBREAPER = 36
# Shard 0 serves the status port. With HOLD, a role that got SIGTERM drains until SIGUSR1.
ROLE = """
import http.server, os, signal, subprocess, sys, threading
wanted = {signal.SIGTERM, signal.SIGUSR1}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
if "FAIL" in os.environ:
    sys.exit(os.environ["FAIL"])
class Healthy(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
    def log_message(self, *_):
        pass
if sys.argv[-2:] == ["--local-rank", "0"]:
    server = http.server.HTTPServer(("127.0.0.1", int(os.environ["PORT"])), Healthy)
    threading.Thread(target=server.serve_forever, daemon=True).start()
worker = subprocess.Popen(["/bin/sleep", "600"])
print(f"runs as {os.getpid()} with {worker.pid} on {os.environ.get('CUDA_VISIBLE_DEVICES')}")
signal.sigwait({signal.SIGTERM})
print("drains")
if "HOLD" in os.environ:
    signal.sigwait({signal.SIGUSR1})
print("has stopped")
"""


class Supervised:
    def __init__(self, *options, program=sys.executable, **env):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        role = ["--", program, "-c", ROLE]
        command = [sys.executable, "-m", "afd_runtime.colocated.cli", "--accelerator=cpu"]
        self.process = subprocess.Popen(
            [*command, "--shards=2", f"--ffn-status-port={port}", *options, *role, *role],
            env={"PORT": str(port), **env},
            stdout=subprocess.PIPE,
            text=True,
            # Like process 1, it then inherits the orphans below it.
            preexec_fn=lambda: ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1),
        )
        self.lines = []

    def said(self, pattern, times=1):
        """The last match, once there have been that many."""
        while len(found := [m for line in self.lines if (m := re.search(pattern, line))]) < times:
            line = self.process.stdout.readline()
            assert line, f"it ended without {pattern}: {self.lines}"
            self.lines.append(line.rstrip("\n"))
        return found[-1]

    def pids(self, name, life=1):
        """Of a role's first process, and of its worker."""
        return [*map(int, self.said(rf"^\[{name}\] runs as (\d+) with (\d+)", life).groups())]

    def wait_until_up(self):
        self.said("The shards are up")
        return {name: self.pids(name) for name in ("attention", "shard 0", "shard 1")}

    def end(self):
        self.lines += self.process.stdout.read().splitlines()
        return self.process.wait()

    def close(self):
        if self.process.poll() is None:
            # The container ends with attention, even in the middle of a drain.
            os.kill(self.pids("attention")[0], signal.SIGKILL)
            self.process.terminate()
        self.process.communicate()


def exists(pid):
    """A zombie counts."""
    return Path(f"/proc/{pid}").exists()


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def test_only_the_dead_shard_starts_again_and_its_orphans_are_reaped(own):
    supervised = own(Supervised())
    pids = supervised.wait_until_up()
    os.kill(pids["shard 1"][0], signal.SIGKILL)
    supervised.said("shard 1 was killed by signal 9; starting it again in 0 s")
    os.kill(supervised.pids("shard 1", life=2)[0], signal.SIGKILL)
    supervised.said("starting it again in 1 s")
    supervised.pids("shard 1", life=3)
    assert not any(map(exists, pids.pop("shard 1")))
    assert all(is_running(pid) for role in pids.values() for pid in role)


def test_stuck_shards_are_killed_and_started_again(own):
    supervised = own(Supervised("--stuck-seconds=3"))
    pids = supervised.wait_until_up()
    os.kill(pids["shard 0"][0], signal.SIGSTOP)
    supervised.said("The shards have failed /healthz for 3 s; killing them")
    supervised.said("The shards are up", times=2)
    assert (exists(pids["shard 0"][0]), is_running(pids["attention"][0])) == (False, True)


def test_attention_drains_first_and_keeps_its_shards_meanwhile(own):
    supervised = own(Supervised(AFD_ATTENTION_ENV_HOLD="1"))
    pids = supervised.wait_until_up()
    supervised.process.terminate()
    supervised.said(r"\[attention\] drains")
    os.kill(pids["shard 1"][0], signal.SIGKILL)
    pids["shard 1"] = supervised.pids("shard 1", life=2)
    assert not [line for line in supervised.lines if re.match(r"\[shard .\] drains", line)]
    os.kill(pids["attention"][0], signal.SIGUSR1)
    assert supervised.end() == 0
    assert {f"[{name}] has stopped" for name in pids} < {*supervised.lines}
    assert not any(is_running(pid) for role in pids.values() for pid in role)


def test_attentions_death_ends_the_container_and_all_in_it(own):
    supervised = own(Supervised())
    pids = supervised.wait_until_up()
    os.kill(pids["attention"][0], signal.SIGKILL)
    assert supervised.end() == 137
    assert supervised.lines[-2].startswith("[attention] runs as")
    assert supervised.lines[-1].startswith("[supervisor] attention was killed by signal 9")
    assert not any(is_running(pid) for role in pids.values() for pid in role)


def test_a_shard_that_never_came_up_ends_the_container_with_its_last_words(own):
    supervised = own(Supervised("--shards=1", AFD_FFN_ENV_FAIL="no such model"))
    assert supervised.end() == 1
    assert supervised.lines[-2:] == [
        "[shard 0] no such model",
        "[supervisor] shard 0 exited with status 1, before the shards had come up",
    ]


def test_each_role_sees_its_own_gpus_first(own):
    supervised = own(Supervised("--accelerator=nvidia", CUDA_VISIBLE_DEVICES="4,GPU-a,6"))
    seen = [supervised.said(rf"\[{name}\] .* on (.*)")[1] for name in ("attention", "shard 1")]
    assert seen == ["4", "GPU-a,6,4"]


@pytest.mark.parametrize(
    ("options", "settings", "cause"),
    [
        ((), {"program": "absent"}, "[attention] cannot start: [Errno 2]"),
        (("--accelerator=nvidia",), {"PATH": "/none"}, "name them in CUDA_VISIBLE_DEVICES"),
    ],
)
def test_what_keeps_it_from_starting_is_explained(own, options, settings, cause):
    supervised = own(Supervised(*options, **settings))
    assert (supervised.end(), cause in supervised.lines[-1]) == (1, True), supervised.lines


def test_with_too_few_gpus_shards_share_but_attentions_ranks_cannot():
    assert deal("abc", 2, 2) == (["a", "b"], ["c", "a", "b"])
    assert deal("a", 1, 4) == (["a"], ["a"])
    with pytest.raises(FatalError, match="2 ranks, but the container has 1 GPUs; give it 3"):
        deal("a", 2, 1)


def test_the_back_off_doubles_up_to_a_limit_and_a_long_life_resets_it():
    back_off = BackOff()
    delays = [back_off.delay_after(lifetime) for lifetime in (*[5] * 12, 3600, 5)]
    assert delays == [0, 1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300, 0, 1]


def test_a_shard_that_loads_again_gets_the_time_of_a_first_start():
    loading = Liveness(stuck_seconds=60, started_at=100, passed_at=99)
    assert (loading.up, loading.why_stuck(100 + STARTUP_SECONDS)) == (False, None)
    assert "have not come up" in loading.why_stuck(101 + STARTUP_SECONDS)


@pytest.mark.parametrize("commands", [[], ["--", "vllm"], ["--", "vllm", "--"]])
def test_it_needs_both_commands(capsys, commands):
    with pytest.raises(SystemExit, match="2"):
        parse(["--ffn-status-port=7095", *commands])
    assert "exactly two commands" in capsys.readouterr().err


def test_it_imports_neither_torch_nor_vllm():
    program = "import sys, afd_runtime.colocated.cli; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"torch", "vllm"} & {*imported}
