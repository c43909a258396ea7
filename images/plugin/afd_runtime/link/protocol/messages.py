"""Everything that is said on a link, as msgpack. Rows follow their message as raw bytes."""

from typing import Annotated, Literal

import msgspec

PROTOCOL_VERSION = 1

Natural = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]
Nonce = Annotated[bytes, msgspec.Meta(min_length=16, max_length=16)]


class Message(msgspec.Struct, frozen=True, tag=True):
    pass


class Challenge(Message, frozen=True):
    """A shard's first words. Its form never changes, so any two versions can tell why they part."""

    version: int
    nonce: Nonce


class Attach(msgspec.Struct, frozen=True):
    """Asks for a connection that carries the calls of one microbatch."""

    slot: Annotated[int, msgspec.Meta(ge=0, le=1)]
    links_seen: Natural
    """The shard declines if it has gained links since, so that clients do not herd."""


class Hello(Message, frozen=True):
    version: int
    nonce: Nonce
    proof: bytes
    name: str
    fingerprint: dict[str, str]
    attach: Attach | None = None
    """None asks for a connection that carries only heartbeats."""


class Status(Message, frozen=True):
    links: Natural
    draining: bool


class Welcome(Message, frozen=True):
    proof: bytes
    name: str
    shard: Natural
    status: Status
    declined: bool = False


class Refusal(Message, frozen=True):
    reason: str


class Ping(Message, frozen=True):
    pass


class Call(Message, frozen=True):
    sequence: Natural
    layer: Natural
    rows: Natural


class Answer(Message, frozen=True):
    sequence: Natural
    rows: Natural


class Sent(Message, frozen=True):
    """Follows rows that went by a group: their sender was not aborted."""


class Entry(Message, frozen=True):
    """A key and value of a torch.distributed rendezvous."""

    key: str
    value: bytes


class Offer(Message, frozen=True):
    """One of attention's mailboxes, a lane in it, and the ways to reach them."""

    boxes: Natural
    capacity: Natural
    box: Natural
    lane: Natural
    control_handle: bytes
    near_handle: bytes
    control_address: Natural
    far_address: Natural
    nixl_metadata: bytes


class Choice(Message, frozen=True):
    transport: Literal["ipc", "nixl"]
    why_not_ipc: str = ""

    def __str__(self) -> str:
        return "IPC" if self.transport == "ipc" else f"NIXL (not IPC: {self.why_not_ipc})"


class Wake(Message, frozen=True):
    """Calls are coming to the mailbox."""
