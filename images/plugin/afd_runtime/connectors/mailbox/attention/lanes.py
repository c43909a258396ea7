"""Lends a box's lanes to links."""

import collections
import contextlib
import time

from afd_runtime.connectors.mailbox.attention.boxes import Boxes
from afd_runtime.connectors.mailbox.format import HOT_SECONDS, LANES
from afd_runtime.connectors.mailbox.paths.table import POSITIONS
from afd_runtime.link.protocol.framing import LinkError, Wire
from afd_runtime.link.protocol.messages import Choice, HandsOff, Wake
from afd_runtime.threads import spawn

LANES_PER_HOST = 2
TEND_SECONDS = 0.001


class Lanes:
    def __init__(self) -> None:
        # Oldest first, so that the last writes of a killed shard have long since landed.
        self.free = collections.deque(range(LANES))
        self._holders: list[str | None] = [None] * LANES

    def take(self, host: str) -> int:
        """One stuck shard, tried again and again, must leave lanes for the others."""
        if not self.free or self._holders.count(host) >= LANES_PER_HOST:
            raise LinkError("its lanes are held by links that have not hung up")
        lane = self.free.popleft()
        self._holders[lane] = host
        return lane

    def give_back(self, lane: int) -> None:
        self._holders[lane] = None
        self.free.append(lane)


class Lease:
    """One link's lane. Only the shard's hang-up frees it: a frozen shard may yet write there."""

    def __init__(self, wire: Wire, boxes: Boxes, box: int, lanes: Lanes) -> None:
        self._wire = wire
        self._wake_after = 0.0
        self.ended: LinkError | None = None
        lane = lanes.take(wire.remote_host)
        try:
            wire.send(boxes.offer(box, lane))
            self.choice = _await_choice(wire, boxes)
            self.path = POSITIONS[self.choice.path]
        except LinkError:
            self.close()
            raise
        finally:
            spawn("lane", self._hold, lane, lanes, boxes)

    def wake(self) -> None:
        now = time.monotonic()
        if now > self._wake_after:
            self._wake_after = now + HOT_SECONDS / 2
            with contextlib.suppress(LinkError):
                self._wire.send(Wake())

    def close(self) -> None:
        self._wire.stop_sending()

    def __str__(self) -> str:
        return f"mailbox over {self.choice}"

    def _hold(self, lane: int, lanes: Lanes, _keep_mapped: Boxes) -> None:
        self._wire.hung_up(None)
        lanes.give_back(lane)
        try:
            self._wire.receive(Wake)  # Its last words may be a refusal.
        except LinkError as error:
            self.ended = error.with_traceback(None)
        self._wire.close()


def _await_choice(wire: Wire, boxes: Boxes) -> Choice:
    deadline = time.monotonic() + wire.timeout
    while not wire.readable(TEND_SECONDS):
        if time.monotonic() > deadline:
            raise LinkError("timed out")
        boxes.tend()
    choice = wire.receive(Choice)
    if choice.on_trial and choice.path in boxes.exports:
        with boxes.exports[choice.path].hands_off():
            wire.send(HandsOff())
            choice = wire.receive(Choice)
    if choice.on_trial or choice.path not in boxes.exports:
        raise LinkError(f"the shard chose {choice.path[:100]}, which was not offered")
    return choice
