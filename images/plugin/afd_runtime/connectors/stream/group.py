"""The `gloo`, `nccl` and `hccl` carrier: rows travel in a torch.distributed group of two.

Each link has its own group, outside torch's registry, so that it can fail or end alone.

Aborting a group makes its kernels end early and report nothing, which can leave garbage at either
end. So rows count only if the link was still open afterwards, at both ends.
"""

import contextlib
import functools
import os
import queue
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch

from afd_runtime.connectors.base import Endpoint
from afd_runtime.connectors.stream.rendezvous import WireStore
from afd_runtime.link.protocol.framing import LinkError, Wire
from afd_runtime.link.protocol.messages import Message, Sent
from afd_runtime.threads import spawn

CHECK_SECONDS = 0.05
_distributed: Any = torch.distributed


@dataclass(frozen=True)
class Backend:
    name: str
    create: Callable[[WireStore, int, Wire, timedelta], Any]
    setup_seconds: float
    abort: Callable[[Any], None] | None = None
    """A device would wait in its kernel for ever. Gloo ends with its peer or its timeout."""


@functools.cache
def _gloo_device(host: str) -> Any:
    """A device has a port and a thread, which links can share."""
    return _distributed.ProcessGroupGloo.create_device(hostname=host)


def _gloo(store: WireStore, rank: int, wire: Wire, timeout: timedelta) -> Any:
    options = _distributed.ProcessGroupGloo._Options()
    options._devices = [_gloo_device(wire.local_host)]
    options._threads = 1
    options._timeout = timeout
    return _distributed.ProcessGroupGloo(store, rank, 2, options)


def _nccl(store: WireStore, rank: int, wire: Wire, timeout: timedelta) -> Any:
    # Each of these lets a failed group end the whole process. vLLM's groups were made earlier.
    for name in ("ASYNC_ERROR_HANDLING", "ENABLE_MONITORING", "DUMP_ON_TIMEOUT", "PROPAGATE_ERROR"):
        os.environ[f"TORCH_NCCL_{name}"] = "0"
    options = _distributed.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return _distributed.ProcessGroupNCCL(store, rank, 2, options)


def _hccl(store: WireStore, rank: int, wire: Wire, timeout: timedelta) -> Any:
    from torch_npu._C._distributed_c10d import ProcessGroupHCCL

    os.environ["HCCL_ASYNC_ERROR_HANDLING"] = "0"
    options = ProcessGroupHCCL.Options()
    options._timeout = timeout
    # Without ranks of its own, it would become the process's global group.
    options.global_ranks_in_group = [0, 1]
    options.group_id = uuid.uuid4().hex
    return ProcessGroupHCCL(store, rank, 2, options)


GLOO = Backend("gloo", _gloo, setup_seconds=5)
NCCL = Backend("nccl", _nccl, setup_seconds=60, abort=lambda group: group.abort())
HCCL = Backend(
    "hccl", _hccl, setup_seconds=120, abort=lambda group: group.abort_hccl_comm("closed")
)

_Job = tuple[Callable[[], None], Future[None]]


class GroupCarrier:
    """A back end's calls cannot be interrupted, so they run in a thread that can be left behind."""

    may_improve = False

    def __init__(self, backend: Backend, wire: Wire, end: Endpoint) -> None:
        self.wire = wire
        self.device = end.device
        self._backend = backend
        self._rank = int(end.config.role == "ffn")
        self._seconds = end.config.options.call_timeout_seconds
        self._group: Any = None
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        try:
            spawn(backend.name, self._work)
        except OSError as error:
            raise LinkError(str(error)) from None
        try:
            self._run(self._join, backend.setup_seconds)
        except LinkError:
            self.close()
            raise

    def send(self, message: Message, rows: torch.Tensor) -> None:
        self.wire.send(message)
        rows = rows.contiguous()
        self._run(lambda: self._move(self._group.send, rows), self._seconds)
        self.wire.send(Sent())

    def receive(self, rows: torch.Tensor) -> None:
        self._run(lambda: self._move(self._group.recv, rows), self._seconds)
        self.wire.receive(Sent)

    def close(self) -> None:
        self.wire.close()  # Before the abort, for `_move` to see.
        self._jobs.put(None)
        group, self._group = self._group, None
        if group is not None and self._backend.abort:
            spawn("abort", self._backend.abort, group)

    def __str__(self) -> str:
        return self._backend.name

    def _join(self) -> None:
        # The group calls the store, but does not keep its Python half alive.
        self._store = WireStore(self.wire)
        timeout = timedelta(seconds=self._seconds)
        self._group = group = self._backend.create(self._store, self._rank, self.wire, timeout)
        # Back ends connect on first use, in each direction.
        greeting = torch.zeros(16, dtype=torch.uint8, device=self.device)
        for operation in (group.recv, group.send) if self._rank else (group.send, group.recv):
            self._move(operation, greeting)
        self._store.finish()

    def _move(self, operation: Any, rows: torch.Tensor) -> None:
        operation([rows], 1 - self._rank, 0).wait()
        self._synchronize()
        if self.wire.closed:
            raise LinkError("the connection was closed")

    def _synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.current_stream(self.device).synchronize()

    def _run(self, job: Callable[[], None], seconds: float) -> None:
        self._synchronize()
        done: Future[None] = Future()
        self._jobs.put((job, done))
        deadline = time.monotonic() + seconds
        while True:
            with contextlib.suppress(TimeoutError):
                return done.result(CHECK_SECONDS)
            if self.wire.hung_up():
                raise LinkError("the connection was closed")
            if time.monotonic() > deadline:
                raise LinkError(f"{self} timed out")

    def _work(self) -> None:
        if self.device.type != "cpu":
            # On a stream of its own, a stalled peer holds up no other work.
            torch.accelerator.set_device_index(self.device)
            torch.accelerator.set_stream(torch.Stream(self.device))
        while item := self._jobs.get():
            job, done = item
            try:
                done.set_result(job())
            except Exception as error:  # Back ends raise all kinds.
                done.set_exception(LinkError(f"{self}: {error}"))
            del item, job, done  # An idle link must not keep its last rows.
        self._group = None
