"""Reaches a box through NIXL, by way of a copy in the shard's own host memory."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from afd_runtime.connectors.mailbox import format
from afd_runtime.connectors.mailbox.memory import HostMemory
from afd_runtime.connectors.mailbox.nixl.agent import Agent, Remote
from afd_runtime.link.protocol.framing import LinkError
from afd_runtime.link.protocol.messages import Offer

KEPT_TRANSFERS = 64
# A shard's staging memory: the word that it has read, the value of a raised flag, rows, lane.
_WORD, _ONE, _ROWS = 0, 8, 4096

Span = tuple[int, int, int]
"""A local address, a remote one and a size."""


class NixlAccess:
    echo = flag = 0

    def __init__(
        self, agent: Agent, offer: Offer, geometry: format.Geometry, device: torch.device
    ) -> None:
        self._agent = agent
        self._offer = offer
        self._geometry = geometry
        self._staging = HostMemory(self.size(geometry), device)
        self._words = self._staging.bytes[:_ROWS].cast("q")
        self._words[_ONE // 8] = 1
        self.rows = self._staging.address + _ROWS
        self.lane = self.rows + geometry.call_bytes
        self._remote: Remote | None = None
        self._in_progress = agent.bindings.NIXL_IN_PROG
        self._in_flight: int | None = None
        self._transfers: dict[tuple[Any, tuple[Span, ...]], int] = {}
        self._reached = self._computing = False
        self._steps = self._serve()

    @staticmethod
    def size(geometry: format.Geometry) -> int:
        return _ROWS + geometry.call_bytes + geometry.lane_bytes

    def attach(self) -> bool:
        self.poll()
        return self._reached

    def poll(self) -> int:
        try:
            return next(self._steps)
        except Exception as error:  # NIXL's errors have no common base.
            self._fail()
            raise LinkError(f"NIXL: {error}") from None

    def answered(self, word: int) -> None:
        self._computing = False

    def detach(self) -> bool:
        """NIXL cannot cancel a transfer: UCX would go on to use whatever was freed under it."""
        nixl, self._steps = self._agent.nixl, iter(())
        try:
            if self._in_flight and nixl.getXferStatus(self._in_flight) == self._in_progress:
                return False
        except Exception:
            self._fail()
        self._release_transfers()
        if self._remote:
            self._agent.let_go(self._remote)
        self._agent.deregister(self._staging.host_address)
        return True

    def _fail(self) -> None:
        self._in_flight = None
        if self._remote:
            self._remote.failed = True

    def close(self) -> None:
        self._staging.close()

    def _serve(self) -> Iterator[int]:
        """Yields 0 wherever it would have to wait."""
        offer, geometry, bindings = self._offer, self._geometry, self._agent.bindings
        local, layout = self._staging.host_address, geometry.layout
        read = functools.partial(self._transfer, bindings.NIXL_READ)
        write = functools.partial(self._transfer, bindings.NIXL_WRITE)
        posted, echo, flag = (
            offer.control_address + format.control_offset(offer.box, word)
            for word in (
                format.POSTED + format.FAR,
                format.echo_word(format.FAR, offer.lane),
                format.FLAG,
            )
        )
        rows = offer.far_address + geometry.call_offset(offer.box)
        lane = offer.far_address + geometry.lane_offset(offer.box, offer.lane)
        self._agent.register(local, self._staging.size)
        self._remote = self._agent.connect(offer.nixl_metadata)
        yield from read((local + _WORD, posted, 8))
        self._reached, taken = True, 0
        yield 0
        while True:
            yield from read((local + _WORD, posted, 8))
            if self._words[_WORD] in (0, taken):
                yield 0
                continue
            taken = self._words[_WORD]
            count = format.layer_and_rows(taken)[1]
            if 1 <= count <= geometry.capacity:  # Else the intake refuses the word.
                yield from read((local + _ROWS, rows, count * layout.row_bytes))
            self._computing = True
            yield taken
            while self._computing:
                yield 0
            yield from write(
                (local + _ROWS + geometry.call_bytes, lane, count * layout.hidden.size)
            )
            # Only now: the parts of one transfer land in any order.
            yield from write((local + _WORD, echo, 8), (local + _ONE, flag, 8))

    def _transfer(self, operation: Any, *spans: Span) -> Iterator[int]:
        nixl, bindings = self._agent.nixl, self._agent.bindings
        handle = self._transfers.get((operation, spans))
        if handle is None:
            if len(self._transfers) >= KEPT_TRANSFERS:
                self._release_transfers()
            local, remote = (
                bindings.nixlXferDList(bindings.DRAM_SEG, [(s[end], s[2], 0) for s in spans])
                for end in (0, 1)
            )
            assert self._remote is not None
            handle = nixl.createXferReq(operation, local, remote, self._remote.name)
            self._transfers[operation, spans] = handle
        self._in_flight, status = handle, nixl.postXferReq(handle)
        while status == self._in_progress:
            yield 0
            status = nixl.getXferStatus(handle)
        self._in_flight = None

    def _release_transfers(self) -> None:
        while self._transfers:
            with contextlib.suppress(Exception):
                self._agent.nixl.releaseXferReq(self._transfers.popitem()[1])
