"""The calls that wait in a shard, and the pieces of them that make a batch."""

from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(eq=False)
class Client:
    """One microbatch of one attention rank. It has at most one call out."""

    slot: int
    gone: bool = False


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
