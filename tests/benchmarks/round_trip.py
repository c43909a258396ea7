"""The round trip of 128 x 2048 half-precision values between two processes that share a GPU."""

import contextlib
import statistics
import time
from multiprocessing.reduction import ForkingPickler

import torch

from afd_runtime.config import AFDConfig
from afd_runtime.connectors.base import Endpoint
from afd_runtime.connectors.registry import CONNECTORS
from afd_runtime.ffn.scheduler import Policy
from afd_runtime.ffn.server import ShardServer
from afd_runtime.link.protocol.handshake import Identity
from afd_runtime.link.protocol.rows import CallPlan, Field, RowLayout
from afd_runtime.metrics import AttentionMetrics, ShardMetrics
from afd_runtime.net import listen
from afd_runtime.threads import spawn
from benchmarks.remote import Remote
from support.children import new_host
from support.links import VARIANTS, eventually

LAYERS, ROWS, WIDTH = 27, 128, 2048
ROUNDS, STEPS = 7, 10
DEVICE = torch.device("cuda", 0)
PLAN = CallPlan(
    RowLayout((Field("hidden", torch.float16, WIDTH),)), dict.fromkeys(range(LAYERS), (0,))
)
ONLY_TCP = {"UCX_TLS": "tcp,cuda_copy"}
PATHS = {
    "mailbox, IPC": ("mailbox-ipc", {}),
    "mailbox, NIXL": ("mailbox-nixl", {}),
    "mailbox, NIXL over TCP": ("mailbox-nixl", ONLY_TCP),
    "tcp": ("tcp", {}),
}


class _Timed:
    """Each layer adds one, so the result counts the trips."""

    def __init__(self):
        self.values = torch.zeros(ROWS, WIDTH, dtype=torch.float16, device=DEVICE)

    def record(self):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            self.step()
        self.step = graph.replay

    def run(self):
        for _ in range(STEPS):
            self.step()
        torch.cuda.synchronize()

    def microseconds(self):
        self.values.zero_()
        began = time.perf_counter()
        self.run()
        seconds = time.perf_counter() - began
        assert (self.values == STEPS * LAYERS).all()
        return seconds / STEPS / LAYERS * 1e6


class BareFlags(_Timed):
    """The floor: two graphs hand one buffer back and forth, with no host, table or check."""

    def __init__(self, shared=None):
        super().__init__()
        self._asks = shared is None
        flags = torch.zeros(2, 32, dtype=torch.int32, device=DEVICE)
        own = (self.values.clone(), flags)
        self._buffer, self._flags = ForkingPickler.loads(shared) if shared else own
        self.values.clone().add_(1).copy_(self.values)  # Loads the kernels.
        self.record()

    def shared(self):
        """As bytes, since torch passes on no tensor that it has received."""
        return bytes(ForkingPickler.dumps((self._buffer, self._flags)))

    def step(self):
        from cuda.bindings import driver

        stream = torch.cuda.current_stream().cuda_stream
        asked, answered = (flag.data_ptr() for flag in self._flags)
        for layer in range(1, LAYERS + 1):
            if self._asks:
                self._buffer.copy_(self.values)
                driver.cuStreamWriteValue32(stream, asked, layer, 0)
                driver.cuStreamWaitValue32(stream, answered, layer, 1)
                self.values.copy_(self._buffer)
            else:
                driver.cuStreamWaitValue32(stream, asked, layer, 1)
                self._buffer.add_(1)
                driver.cuStreamWriteValue32(stream, answered, layer, 0)


def _endpoint(**afd):
    return Endpoint(AFDConfig.from_mapping(afd), Identity("trip", {}, b"secret"), PLAN, DEVICE)


class Adder:
    def __init__(self, afd, host):
        def add_one(_layer, rows):
            return rows.view(torch.float16) + 1

        end, policy = _endpoint(role="ffn", **afd), Policy(True, 0.05, 1024, 1024)
        server = ShardServer(listen(host, 7100), 0, end, add_one, policy, ShardMetrics(), True)
        spawn("shard", server.run)


class Caller(_Timed):
    def __init__(self, afd, host):
        super().__init__()
        connector = CONNECTORS[afd["connector"]]
        end = _endpoint(role="attention", host=host, **afd)
        self._exchange = connector.exchange(end, AttentionMetrics())
        self.step()
        if connector.fits_in_graphs:
            self.record()
        self._exchange.routes.start()
        eventually(lambda: self._exchange.routes.not_ready() is None, 120)

    def run(self):
        self._exchange.begin_step(live=True)
        super().run()

    def step(self):
        for layer in range(LAYERS):
            self._exchange.start(layer, {"hidden": self.values}, None, 0)(self.values)


def measure():
    with contextlib.ExitStack() as stack:

        def start(*args, **kwargs):
            return stack.enter_context(contextlib.closing(Remote(*args, **kwargs)))

        asker, callers = start(BareFlags), {}
        for name, (variant, environment) in PATHS.items():
            arguments = (VARIANTS[variant], new_host())
            start(Adder, *arguments, environment=environment)
            callers[name] = start(Caller, *arguments, environment=environment)
        answerer = start(BareFlags, asker.call("shared"))
        for remote in (answerer, *callers.values()):
            remote.result()
        times = {name: [] for name in ("bare flags", *callers)}
        for _ in range(ROUNDS):
            answerer.begin("run")
            times["bare flags"].append(asker.call("microseconds"))
            for name, caller in callers.items():
                times[name].append(caller.call("microseconds"))
    floor = statistics.median(times["bare flags"])
    medians = {name: statistics.median(seen) for name, seen in times.items()}
    return {name: {"us": us, "of bare flags": us / floor} for name, us in medians.items()}
