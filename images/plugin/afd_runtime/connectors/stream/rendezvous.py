"""A torch.distributed store for two ranks, carried by their link, so it needs no port or trust."""

from collections.abc import Sequence
from datetime import timedelta

from torch._C._distributed_c10d import Store

from afd_runtime.link.protocol.framing import ViolationError, Wire
from afd_runtime.link.protocol.limits import MAX_HANDSHAKE_BYTES
from afd_runtime.link.protocol.messages import Entry

MAX_ENTRIES = 64
_END = ""


class WireStore(Store):
    def __init__(self, wire: Wire) -> None:
        super().__init__()
        self._wire: Wire | None = wire
        self._entries: dict[str, bytes] = {}
        self._received = 0

    def finish(self) -> None:
        """Give the wire back. Back ends may go on using the store, and then talk to themselves."""
        assert self._wire is not None
        self._wire.send(Entry(_END, b""))
        self.wait([_END])
        self._wire = None

    def set(self, key: str, value: str | bytes) -> None:
        self._entries[key] = value.encode() if isinstance(value, str) else bytes(value)
        if self._wire is not None:
            self._wire.send(Entry(key, self._entries[key]))

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._entries[key]

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        while not self.check(keys):
            if self._wire is None or _END in self._entries or self._received >= MAX_ENTRIES:
                raise ViolationError("rendezvous", f"the peer did not set {', '.join(keys)}")
            entry = self._wire.receive(Entry, MAX_HANDSHAKE_BYTES)
            self._entries[entry.key] = entry.value
            self._received += 1

    def check(self, keys: Sequence[str]) -> bool:
        return all(key in self._entries for key in keys)

    def clone(self) -> "WireStore":
        return self
