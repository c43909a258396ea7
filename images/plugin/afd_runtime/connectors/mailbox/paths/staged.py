"""A shard's end of both NIXL paths: it copies each call into a buffer of its own, and back."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch

from afd_runtime.connectors.mailbox import format
from afd_runtime.connectors.mailbox.memory import HostMemory, Memory
from afd_runtime.connectors.mailbox.nixl.agent import Agent
from afd_runtime.connectors.mailbox.nixl.backend import nixl_errors
from afd_runtime.connectors.mailbox.nixl.connection import Connection
from afd_runtime.connectors.mailbox.paths.base import Access, OfferedBox, ShardResources, Steps
from afd_runtime.link.protocol.framing import LinkError


class Agents(NamedTuple):
    words: Agent
    rows: Agent


class StagedAccess(Access):
    """No method waits for a transfer, so those of a batch's clients are all in flight together."""

    def __init__(
        self,
        resources: ShardResources,
        agents: Agents,
        allocate: Callable[[int, torch.device], Memory],
        box: OfferedBox,
    ) -> None:
        self._geometry = geometry = box.geometry
        region = box.region
        self._connect_seconds = resources.connect_seconds
        # The answer overwrites the call. The call lies at the buffer's end, so that the answer to
        # one slice of it never reaches the rows of the next.
        size = max(geometry.call_bytes, geometry.lane_bytes)
        self._call_offset = size - geometry.call_bytes
        with contextlib.ExitStack() as held:
            held.enter_context(resources.budget.reserved(size, "NIXL buffers; lower mailbox_rows"))
            self._staging = held.enter_context(contextlib.closing(allocate(size, resources.device)))
            self._held = held.pop_all()
        self.lane = self._staging.address
        self.rows = self.lane + self._call_offset
        self._rows = Connection(agents.rows, region.rows.handle, self._staging.nixl_address, size)
        self._call = region.rows.address + box.call
        self._lane = region.rows.address + box.lane

        # Local ends of word transfers: the posted word, which is also the echo, and a 1 for FLAG.
        self._local = HostMemory(16, torch.device("cpu"))
        self._values = self._local.bytes.cast("q")
        self._values[1] = 1
        word = self._local.address
        self._words = Connection(agents.words, region.words.handle, word, 16)
        posted, echo, flag = (region.words.address + at for at in (box.posted, box.echo, box.flag))
        self._posted = word, posted, 8
        self._echo, self._flag = (word, echo, 8), (word + 8, flag, 8)
        self._computing = False
        self._steps = self._serve()

    def connect(self) -> Steps:
        with nixl_errors("NIXL cannot reach attention; see UCX_NET_DEVICES"):
            self._words.open()
            yield from self._in_time(self._words.read(self._posted))
        with nixl_errors("NIXL cannot use the memory for the rows"):
            self._rows.open()

    def poll(self) -> int:
        try:
            return next(self._steps)
        except Exception as error:  # NIXL's errors have no common base.
            raise LinkError(f"NIXL: {error}") from None

    def answered(self) -> None:
        self._computing, self.is_answering = False, True

    def disconnect(self) -> Steps:
        self._steps = iter(())
        yield from self._rows.close()
        yield from self._words.close()

    def close(self) -> None:
        self._held.close()

    def _in_time(self, transfer: Iterable[int]) -> Steps:
        deadline = time.monotonic() + self._connect_seconds
        for _ in transfer:
            if time.monotonic() > deadline:
                raise TimeoutError("timed out")
            yield 0

    def _serve(self) -> Iterator[int]:
        """Yields a call's word when its rows have arrived, and 0 wherever it would have to wait."""
        geometry, local, taken = self._geometry, self._staging.nixl_address, 0
        row_bytes, answer_bytes = geometry.layout.row_bytes, format.answer_bytes(geometry.layout)
        while True:
            yield from self._words.read(self._posted)
            if self._values[0] == taken or not format.has_rows(self._values[0]):
                yield 0
                continue
            taken = self._values[0]
            count = format.layer_and_rows(taken)[1]
            if count <= geometry.capacity:  # The shard's end refuses a larger call.
                self.is_fetching = True
                yield from self._rows.read(
                    (local + self._call_offset, self._call, count * row_bytes)
                )
            self._computing, self.is_fetching = True, False
            yield taken
            while self._computing:
                yield 0
            answer = self._rows.write((local, self._lane, count * answer_bytes))
            yield from self._words.write(self._flag)
            yield from answer
            # The echo follows the completed write. The rows may not have landed yet, but now they
            # will even if this shard dies, so attention cannot wait for their check values in vain.
            yield from self._words.write(self._echo)
            self.is_answering = False
            yield 0  # No call can be there yet, so the other links' answers go first.
