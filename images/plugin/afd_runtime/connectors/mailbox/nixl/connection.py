"""One link's transfers between one buffer of the shard's and attention's memory."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from afd_runtime.connectors.mailbox.nixl.agent import Agent, Remote

KEPT_TRANSFERS = 64

Span = tuple[int, int, int]
"""A local address, a remote one and a size."""


class Connection:
    """`read` and `write` take spans, and yield 0 until the transfer is complete."""

    def __init__(self, agent: Agent, metadata: bytes, address: int, size: int) -> None:
        self._agent = agent
        self._metadata = metadata
        self._address, self._size = address, size
        self._remote: Remote | None = None
        self._in_progress = agent.bindings.NIXL_IN_PROG
        self._in_flight: int | None = None
        # Each direction keeps its prepared transfers, since most calls repeat an earlier size.
        self._reads: dict[tuple[Span, ...], int] = {}
        self._writes: dict[tuple[Span, ...], int] = {}
        self.read = functools.partial(self._transfer, agent.bindings.NIXL_READ, self._reads)
        self.write = functools.partial(self._transfer, agent.bindings.NIXL_WRITE, self._writes)

    def open(self) -> None:
        self._agent.register(self._address, self._size)
        self._remote = self._agent.connect(self._metadata)

    def close(self) -> Iterator[int]:
        """NIXL cannot cancel a transfer: UCX would go on to use whatever was freed under it."""
        with contextlib.suppress(Exception):
            if self._in_flight:
                yield from self._complete(self._in_flight, self._agent.nixl.getXferStatus)
        self._release(self._reads)
        self._release(self._writes)
        if self._remote:
            self._agent.let_go(self._remote)
        self._agent.deregister(self._address)

    def _transfer(
        self, operation: Any, prepared: dict[tuple[Span, ...], int], *spans: Span
    ) -> Iterator[int]:
        handle = prepared.get(spans)
        if handle is None:
            if len(prepared) >= KEPT_TRANSFERS:
                self._release(prepared)
            handle = prepared[spans] = self._prepare(operation, spans)
        return self._complete(handle, self._agent.nixl.postXferReq)

    def _prepare(self, operation: Any, spans: tuple[Span, ...]) -> int:
        agent = self._agent
        assert self._remote is not None
        local, remote = (agent.describe([(span[end], span[2]) for span in spans]) for end in (0, 1))
        try:
            return int(agent.nixl.createXferReq(operation, local, remote, self._remote.name))
        except Exception:
            self._fail()
            raise

    def _complete(self, handle: int, begin: Any) -> Iterator[int]:
        try:
            self._in_flight, status = handle, begin(handle)
            while status == self._in_progress:
                yield 0
                status = self._agent.nixl.getXferStatus(handle)
        except Exception:
            self._fail()
            raise
        self._in_flight = None

    def _fail(self) -> None:
        self._in_flight = None
        if self._remote:
            self._remote.failed = True

    def _release(self, prepared: dict[tuple[Span, ...], int]) -> None:
        while prepared:
            with contextlib.suppress(Exception):
                self._agent.nixl.releaseXferReq(prepared.popitem()[1])
