"""The calls that wait in a shard, and the pieces of them that make a batch."""

import contextlib
from dataclasses import dataclass, field
from typing import NamedTuple

from afd_runtime.link.protocol.framing import LinkError, Wire
from afd_runtime.link.protocol.messages import Alone


@dataclass(eq=False)
class Client:
    """One microbatch of one attention rank. It has at most one call out."""

    slot: int
    gone: bool = False
    witness: Wire | None = None
    """Its wire, if it has asked for its first call to run alone, until that has been computed."""

    def report_alone(self, *, is_computing: bool) -> None:
        """The shard's loop sends this itself, so that it has left before any crash."""
        if wire := self.witness:
            with contextlib.suppress(LinkError):
                wire.send(Alone(is_computing))
            self.witness = wire if is_computing else None


@dataclass(eq=False)
class Waiting:
    client: Client
    layer: int
    rows: int
    arrived: float
    served: int = field(default=0, init=False)
    passed_over: int = field(default=0, init=False)


class Piece(NamedTuple):
    call: Waiting
    start: int
    stop: int

    @property
    def rows(self) -> int:
        return self.stop - self.start

    @property
    def is_last(self) -> bool:
        return self.stop == self.call.rows


Batch = list[Piece]
"""Pieces of calls for one layer."""
