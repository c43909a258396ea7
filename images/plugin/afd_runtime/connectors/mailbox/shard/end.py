"""A shard's end of the mailbox.

One thread, the shard's loop, polls all boxes and does everything that touches them. Each link also
has a thread, which runs `serve`: it chooses the path, and then only reads Wake messages.

On a NIXL path even a poll that finds nothing is a transfer, of about 4 microseconds. So the loop
goes through all boxes only to look for calls, and in between serves the transfers under way.
"""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from afd_runtime.connectors.base import Endpoint, Work
from afd_runtime.connectors.mailbox.format import BUSY_POLL_SECONDS, answer_bytes, layer_and_rows
from afd_runtime.connectors.mailbox.memory import gpu_of
from afd_runtime.connectors.mailbox.moves import MAX_MOVES, Mover
from afd_runtime.connectors.mailbox.shard.ahead import QueueAhead
from afd_runtime.connectors.mailbox.shard.choice import PathChooser
from afd_runtime.connectors.mailbox.shard.host import HostMover
from afd_runtime.connectors.mailbox.shard.linked_box import LinkedBox
from afd_runtime.connectors.mailbox.shard.tasks import LoopTasks
from afd_runtime.link.protocol.framing import LinkError, ViolationError, Wire
from afd_runtime.link.protocol.messages import Choice, Offer, Wake
from afd_runtime.link.server.batches import Batch, Client, Served, Step, Waiting
from afd_runtime.link.server.guards import check_call
from afd_runtime.log import logger

SWEEP_SECONDS = 0.1
"""How often idle boxes are polled too, in case a call comes with no Wake."""
TASK_SECONDS = 0.001
"""How often an idle shard advances the tasks of links that are opening or closing."""
ANSWER_SECONDS = 30e-6
"""How long the loop drives a batch's NIXL answers before it does anything else. On a fast network
they finish in this time, so attention does not wait for the shard's bookkeeping."""


def _nap() -> None:
    """Sleep between polls on a CPU, where attention needs the cores too."""
    time.sleep(2e-5)


@dataclass(eq=False)
class _MailboxCall(Waiting):
    box: LinkedBox
    word: int


class MailboxShardEnd:
    def __init__(self, end: Endpoint, shard: int, work: Work) -> None:
        self._layers = frozenset(end.plan.layers_of(shard))
        self._row_bytes = end.plan.layout.row_bytes
        self._answer_bytes = answer_bytes(end.plan.layout)
        self._boxes: list[LinkedBox] = []
        self._polled: list[LinkedBox] = []
        self._sweep_at = 0.0
        self._last_polled = 0
        self._arrivals: list[Waiting] = []
        self._new_boxes: queue.SimpleQueue[LinkedBox] = queue.SimpleQueue()
        self._wake = threading.Event()
        self._tasks = LoopTasks(self._wake)
        self._chooser = PathChooser(end, self._tasks)
        self._mover: Mover
        if end.device.type == "cpu":
            self._mover = HostMover(end.plan.layout, work, _nap)
            self._pause: Callable[[], None] = _nap
        else:
            from afd_runtime.connectors.mailbox.shard.device import DeviceMover

            self._mover = DeviceMover(end, shard, work)
            self._pause = os.sched_yield
        self._ahead = QueueAhead(self._mover, self._layers, self._needs_host, self._keep_polling)
        self._queue_ahead, self._gpu = end.config.options.queue_ahead, gpu_of(end.device)

    def serve(self, wire: Wire, client: Client, linked: Callable[[], None]) -> None:
        """Returning hangs up, which tells attention that the lane is free."""
        offer = wire.receive(Offer)
        with contextlib.ExitStack() as cleanup:
            try:
                access, choice = self._chooser.choose(wire, offer, cleanup)
                client.queues_ahead = bool(access.flag) and self._may_queue_ahead(offer)
                linked()
                self._read_wakeups(LinkedBox(wire, client, access, offer.capacity), choice)
            except ViolationError as error:
                wire.refuse(str(error))  # Before the cleanup, which can take long.
                raise

    def _may_queue_ahead(self, offer: Offer) -> bool:
        """Not if the roles take turns on one GPU: the waiting kernel would block the caller's."""
        if self._queue_ahead is None:
            return not offer.card.takes_turns_with(self._gpu)
        return self._queue_ahead

    def _read_wakeups(self, box: LinkedBox, choice: Choice) -> None:
        wire = box.wire
        try:
            wire.send(choice)  # Before the loop has the box, and may send on the wire too.
            self._new_boxes.put(box)
            logger.info("Serving %s by mailbox over %s", wire.remote_host, choice)
            while True:
                box.active_at = time.perf_counter()
                self._wake.set()
                wire.readable(None)
                wire.receive(Wake)
        except LinkError as error:
            if box.error and not isinstance(box.error, ViolationError):
                wire.refuse(str(box.error))  # `serve` does so for a violation.
            raise box.error or error from None
        finally:
            box.client.gone = True

    def close(self) -> None:
        self._tasks.closed = True

    def collect(self, seconds: float) -> list[Waiting]:
        now = time.perf_counter()
        deadline = now + seconds
        while True:
            if self._wake.is_set() or now > self._sweep_at:
                self._sweep(now)
            if self._tasks.pending:
                self._tasks.advance()
            self._poll(self._polled)
            self._poll(box for box in self._polled if box.access.is_fetching)
            if self._arrivals or now >= deadline:
                arrivals, self._arrivals = self._arrivals, []
                return arrivals
            if self._polled:
                self._pause()
            elif self._tasks.pending:
                self._wake.wait(min(deadline - now, TASK_SECONDS))
            else:
                self._wake.wait(min(deadline, self._sweep_at) - now)
            now = time.perf_counter()

    def _sweep(self, now: float) -> None:
        """Poll every box once, and choose those that are polled continuously until next time."""
        self._wake.clear()
        while not self._new_boxes.empty():
            self._boxes.append(self._new_boxes.get())
        self._sweep_at = now + SWEEP_SECONDS
        self._boxes = [box for box in self._boxes if not box.client.gone]
        self._poll(self._boxes)
        self._polled = [box for box in self._boxes if now - box.active_at < BUSY_POLL_SECONDS]

    def _poll_next(self) -> None:
        """Poll one box after another, so that the end of a batch is noticed between any two."""
        if self._polled:
            self._last_polled = (self._last_polled + 1) % len(self._polled)
            self._poll([self._polled[self._last_polled]])

    def _poll(self, boxes: Iterable[LinkedBox]) -> None:
        for box in boxes:
            if box.client.gone:
                continue
            try:
                if word := box.access.poll():
                    layer, rows = layer_and_rows(word)
                    check_call(layer, self._layers, rows, box.capacity)
                    box.active_at = now = time.perf_counter()
                    self._arrivals.append(_MailboxCall(box.client, layer, rows, now, box, word))
            except LinkError as error:
                box.drop(error)

    def run_ahead(self, step: Step) -> Iterator[Served] | None:
        if self._arrivals:  # The scheduler has not seen these, and would serve them a second time.
            return None
        return self._ahead.start(step, {box.client: box for box in self._boxes})

    def _needs_host(self) -> bool:
        """Poll the clients that the device is not serving, and say whether one needs the loop."""
        now = time.perf_counter()
        if self._wake.is_set() or now > self._sweep_at:
            self._sweep(now)
        self._poll(self._polled)
        return bool(self._arrivals or self._tasks.pending)

    def execute(self, batch: Batch) -> None:
        if len(batch) > MAX_MOVES:
            self.execute(batch[:MAX_MOVES])
            self.execute(batch[MAX_MOVES:])
            return
        boxes, moves, answered = [], [], []
        for call, start, stop in batch:
            assert isinstance(call, _MailboxCall)
            access, echo = call.box.access, 0
            boxes.append(call.box)
            if stop == call.rows:
                echo = access.echo
                answered.append(call.box)
            source = access.rows + start * self._row_bytes
            target = access.lane + start * self._answer_bytes
            moves.append((stop - start, source, target, echo, access.flag, call.word))
        for index in self._mover.run(call.layer, moves, self._poll_next):
            boxes[index].drop_for_bad_ids()
        if answered:
            self._send_answers(answered)
        else:  # After a slice of a large call, others' calls should get into the next batch.
            self._poll(self._polled)

    def _keep_polling(self, boxes: list[LinkedBox]) -> None:
        now = time.perf_counter()
        for box in boxes:
            box.active_at = now
            if box not in self._polled:  # A sweep took it off the list while its call waited.
                self._polled.append(box)

    def _send_answers(self, boxes: list[LinkedBox]) -> None:
        for box in boxes:
            if box.client.alone_report_wire:
                box.client.report_alone(is_computing=False)
            box.access.answered()
        self._keep_polling(boxes)
        self._poll(boxes)
        deadline = time.perf_counter() + ANSWER_SECONDS
        while boxes and time.perf_counter() < deadline:
            boxes = [box for box in boxes if box.access.is_answering]
            self._poll(boxes)
