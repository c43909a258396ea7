"""A shard's listening socket: it admits attention ranks, counts them and answers heartbeats."""

import contextlib
import math
import socket
import threading
import time
from collections.abc import Callable, Iterator

from afd_runtime.link.protocol.framing import LinkError, ViolationError, Wire
from afd_runtime.link.protocol.handshake import Identity, MismatchError, Visitor, examine
from afd_runtime.link.protocol.limits import MAX_HANDSHAKE_BYTES, Limits
from afd_runtime.link.protocol.messages import Attach, Ping, Status
from afd_runtime.log import logger
from afd_runtime.metrics import ShardMetrics
from afd_runtime.threads import spawn

LOG_REFUSALS_SECONDS = 10
# Each is a few times as long as attention takes to dial again.
_FIRST_VISITS_SECONDS = 1
_MISMATCH_SECONDS = 15


class Listener:
    """Each connection has a thread, so that no peer can hold up another."""

    def __init__(
        self,
        listening: socket.socket,
        shard: int,
        identity: Identity,
        limits: Limits,
        serve_calls: Callable[[Wire, int], None],
        hung: Callable[[], bool],
        metrics: ShardMetrics,
    ) -> None:
        self._socket = listening
        self._shard = shard
        self._identity = identity
        self._limits = limits
        self._serve_calls = serve_calls
        self._hung = hung
        self._metrics = metrics
        self._strangers = threading.BoundedSemaphore(limits.strangers)
        self._lock = threading.Lock()
        self._wires: set[Wire] = set()
        self._members: dict[int | None, int] = {}
        self._logged_at: dict[str, float] = {}
        self._opened_at = math.inf
        self._mismatch = -math.inf, ""
        self._closed = False
        self.draining = False
        metrics.links.set_function(lambda: self.links)

    @property
    def links(self) -> int:
        return self._members.get(0, 0)

    def not_ready(self) -> str | None:
        """A shard that fits none of the servers must not be taken for an old set's successor."""
        if self.draining:
            return "the shard is draining"
        if any(self._members.get(kind) for kind in (None, 0)):
            return None
        refused_at, difference = self._mismatch
        if time.monotonic() < refused_at + _MISMATCH_SECONDS:
            return f"handshake refused: {difference}"
        is_new = time.monotonic() < self._opened_at + _FIRST_VISITS_SECONDS
        return "the shard has only just opened" if is_new else None

    def open(self) -> None:
        self._opened_at = time.monotonic()
        spawn("listener", self._accept_forever)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for wire in self._wires:
                wire.close()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _accept_forever(self) -> None:
        with self._socket:
            while not self._closed:
                try:
                    wire = Wire(self._socket.accept()[0], self._limits.handshake_seconds)
                except LinkError:
                    continue
                except OSError:
                    time.sleep(0.05)  # Closed, or out of descriptors for now.
                    continue
                if self._strangers.acquire(blocking=False):
                    spawn("link", self._serve, wire)
                else:
                    self._metrics.refusals.labels("strangers").inc()
                    wire.close()
                del wire

    def _serve(self, wire: Wire) -> None:
        try:
            try:
                visitor = examine(wire, self._identity)
            finally:
                self._strangers.release()
            wire.set_timeout(self._limits.stall_seconds)
            self._admit(wire, visitor)
        except ViolationError as violation:
            self._note(wire, violation)
            wire.refuse(str(violation))
        except LinkError:
            pass  # Clients come and go.
        finally:
            wire.close()

    def _admit(self, wire: Wire, visitor: Visitor) -> None:
        attach = visitor.hello.attach
        self._check_not_hung()
        with self._membership(wire, attach) as admitted:
            wire.send(visitor.welcome(self._shard, self._status(), declined=not admitted))
            if attach is None:
                self._answer_heartbeats(wire)
            elif admitted:
                self._serve_calls(wire, attach.slot)

    @contextlib.contextmanager
    def _membership(self, wire: Wire, attach: Attach | None) -> Iterator[bool]:
        kind = attach.slot if attach else None
        with self._lock:
            if self._closed:
                raise LinkError("the shard has stopped")
            count = self._members.get(kind, 0)
            if count >= self._limits.clients:
                raise ViolationError("clients", f"the shard has {count} clients, its limit")
            admitted = attach is None or attach.slot > 0 or count <= attach.links_seen
            self._members[kind] = count + admitted
            self._wires.add(wire)
        try:
            yield admitted
        finally:
            with self._lock:
                self._members[kind] -= admitted
                self._wires.remove(wire)

    def _answer_heartbeats(self, wire: Wire) -> None:
        while True:
            wire.receive(Ping, MAX_HANDSHAKE_BYTES)
            self._check_not_hung()
            wire.send(self._status())

    def _check_not_hung(self) -> None:
        if self._hung():
            raise ViolationError("hung", "the shard is stuck in a batch")

    def _status(self) -> Status:
        return Status(self.links, self.draining)

    def _note(self, wire: Wire, violation: ViolationError) -> None:
        self._metrics.refusals.labels(violation.cause).inc()
        now = time.monotonic()
        if isinstance(violation, MismatchError):
            self._mismatch = now, str(violation)
        if (
            now
            >= self._logged_at.get(violation.cause, -LOG_REFUSALS_SECONDS) + LOG_REFUSALS_SECONDS
        ):
            self._logged_at[violation.cause] = now
            logger.warning("Refused %s: %s", wire.remote_host, violation)
