"""A shard's end. One thread, the shard's loop, watches all boxes and does all that touches them."""

import functools
import os
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from afd_runtime.connectors.base import Endpoint, Work
from afd_runtime.connectors.mailbox.format import (
    HOT_SECONDS,
    LANES,
    MAX_ROWS,
    Geometry,
    layer_and_rows,
)
from afd_runtime.connectors.mailbox.nixl.access import NixlAccess
from afd_runtime.connectors.mailbox.nixl.agent import Agent
from afd_runtime.connectors.mailbox.nixl.backend import nixl_package
from afd_runtime.connectors.mailbox.paths.direct import Access, DirectAccess
from afd_runtime.connectors.mailbox.shard.host import HostMover
from afd_runtime.connectors.mailbox.shard.moves import MAX_MOVES, Move
from afd_runtime.link.protocol.framing import LinkError, ViolationError, Wire
from afd_runtime.link.protocol.messages import Choice, Offer, Wake
from afd_runtime.link.server.batches import Batch, Client, Waiting
from afd_runtime.link.server.guards import Budget, check_call
from afd_runtime.log import logger

SWEEP_SECONDS = 0.1
"""How often quiet boxes are looked at too, in case a call comes with no wake-up."""
TRANSIT_SECONDS = 0.005
_UNREACHABLE = "the shard is busy, or NIXL cannot reach attention; see UCX_NET_DEVICES"


class Mover(Protocol):
    def run(self, layer: int, moves: list[Move], meanwhile: Callable[[], None]) -> list[int]:
        """Gather, compute, scatter and signal. Returns the indices of moves with bad ids."""


@dataclass(eq=False)
class _Member:
    wire: Wire
    client: Client
    access: Access
    capacity: int
    active: float = 0
    error: LinkError | None = None
    attached: threading.Event = field(default_factory=threading.Event)
    detached: threading.Event = field(default_factory=threading.Event)


@dataclass(eq=False)
class _MailboxCall(Waiting):
    member: _Member
    word: int


class MailboxIntake:
    def __init__(self, end: Endpoint, shard: int, work: Work) -> None:
        self._end = end
        self._layers = frozenset(end.plan.layers_of(shard))
        self._row_bytes, self._answer_bytes = end.plan.layout.row_bytes, end.plan.layout.hidden.size
        package = nixl_package(end.config)
        self._agent = Agent(package) if package else None
        self._budget = Budget(end.limits.queued_bytes)
        self._members: list[_Member] = []
        self._hot: list[_Member] = []
        self._sweep_at = 0.0
        self._arrivals: list[Waiting] = []
        self._newcomers: queue.SimpleQueue[_Member] = queue.SimpleQueue()
        self._stirred = threading.Event()
        self._closed = False
        self._mover: Mover
        if end.device.type == "cpu":
            self._mover = HostMover(end.plan.layout, work)
            # Here attention needs the cores too.
            self._pause: Callable[[], None] = functools.partial(time.sleep, 2e-5)
        else:
            from afd_runtime.connectors.mailbox.shard.device import DeviceMover

            self._mover = DeviceMover(end, sorted(self._layers), work)
            self._pause = os.sched_yield

    def serve(self, wire: Wire, slot: int) -> None:
        offer = wire.receive(Offer)
        layout, config = self._end.plan.layout, self._end.config
        if not (
            offer.box < offer.boxes <= 2 * config.shards
            and 1 <= offer.capacity <= MAX_ROWS
            and offer.lane < LANES
        ):
            raise ViolationError("malformed", "the offered box is out of range")
        geometry = Geometry(layout, offer.boxes, offer.capacity)
        try:
            if config.options.transport == "nixl":
                raise OSError("transport is nixl")
            direct = DirectAccess(offer, geometry, self._end.device)
        except OSError as error:
            if self._agent is None or not offer.nixl_metadata:
                reason = f"IPC failed ({error}), and NIXL is off or missing on one side"
                raise ViolationError("transport", reason) from None
            choice = Choice("nixl", str(error))
        else:
            self._host(_Member(wire, Client(slot), direct, offer.capacity), Choice("ipc"))
            return
        with self._budget.reserved(NixlAccess.size(geometry), "NIXL buffers; lower mailbox_rows"):
            staged = NixlAccess(self._agent, offer, geometry, self._end.device)
            self._host(_Member(wire, Client(slot), staged, offer.capacity), choice)

    def _host(self, member: _Member, choice: Choice) -> None:
        """Returning hangs up, which tells attention that the lane is free."""
        wire = member.wire
        try:
            self._newcomers.put(member)
            self._stirred.set()
            if not member.attached.wait(self._end.config.options.link_timeout_seconds / 2):
                raise ViolationError("transport", _UNREACHABLE)
            if member.error:
                raise member.error
            wire.send(choice)
            logger.info("Serving %s by mailbox over %s", wire.remote_host, choice)
            while True:
                member.active = time.perf_counter()
                self._stirred.set()
                wire.readable(None)
                wire.receive(Wake)
        except LinkError as error:
            if member.error or isinstance(error, ViolationError):
                wire.refuse(str(member.error or error))  # Now, since leaving can take long.
            raise member.error or error from None
        finally:
            member.client.gone = True
            self._stirred.set()
            while not (member.detached.wait(0.05) or self._closed):
                pass
            member.access.close()

    def close(self) -> None:
        self._closed = True

    def collect(self, seconds: float) -> list[Waiting]:
        now = time.perf_counter()
        deadline = now + seconds
        while True:
            if self._stirred.is_set() or now > self._sweep_at:
                self._sweep(now)
            self._poll_hot()
            if self._arrivals or now >= deadline:
                arrivals, self._arrivals = self._arrivals, []
                return arrivals
            if self._hot:
                self._pause()
            else:
                self._stirred.wait(min(deadline, self._sweep_at) - now)
            now = time.perf_counter()

    def _sweep(self, now: float) -> None:
        self._stirred.clear()
        while not self._newcomers.empty():
            self._members.append(self._newcomers.get())
        for member in self._members:
            self._come_or_go(member)
        self._members = [member for member in self._members if not member.detached.is_set()]
        settled = [m for m in self._members if m.attached.is_set() and not m.client.gone]
        in_transit = len(settled) < len(self._members)
        self._sweep_at = now + (TRANSIT_SECONDS if in_transit else SWEEP_SECONDS)
        self._hot = settled
        self._poll_hot()
        self._hot = [member for member in settled if now - member.active < HOT_SECONDS]

    def _come_or_go(self, member: _Member) -> None:
        try:
            if member.client.gone:
                if member.access.detach():
                    member.detached.set()
            elif not member.attached.is_set() and member.access.attach():
                member.attached.set()
        except LinkError as error:
            self._expel(member, error)
            member.attached.set()

    def _poll_hot(self) -> None:
        for member in self._hot:
            if member.client.gone:
                continue
            try:
                if word := member.access.poll():
                    layer, rows = layer_and_rows(word)
                    check_call(layer, self._layers, rows, member.capacity)
                    member.active = now = time.perf_counter()
                    self._arrivals.append(
                        _MailboxCall(member.client, layer, rows, now, member, word)
                    )
            except LinkError as error:
                self._expel(member, error)

    def _expel(self, member: _Member, error: LinkError) -> None:
        member.error = error.with_traceback(None)
        member.client.gone = True
        member.wire.stop_receiving()

    def execute(self, batch: Batch) -> None:
        for first in range(0, len(batch), MAX_MOVES):
            self._execute(batch[first : first + MAX_MOVES])

    def _execute(self, batch: Batch) -> None:
        calls, moves = [], []
        for call, start, stop in batch:
            assert isinstance(call, _MailboxCall)
            access = call.member.access
            source, target = start * self._row_bytes, start * self._answer_bytes
            echo = access.echo if stop == call.rows else 0
            calls.append(call)
            moves.append(
                (
                    stop - start,
                    access.rows + source,
                    access.lane + target,
                    echo,
                    access.flag,
                    call.word,
                )
            )
        for index in self._mover.run(calls[0].layer, moves, self._poll_hot):
            self._expel(calls[index].member, ViolationError("ids", "an id is outside its table"))
        for call, piece in zip(calls, batch, strict=True):
            if piece.is_last:
                call.member.access.answered(call.word)
                call.member.active = time.perf_counter()
                if call.member not in self._hot:  # It cooled while its call waited.
                    self._hot.append(call.member)
        self._poll_hot()  # Sends the answers on their way.
