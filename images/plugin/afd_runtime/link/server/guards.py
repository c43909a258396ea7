"""The checks that every connector makes on a call, before it allocates or computes."""

import contextlib
import threading
from collections.abc import Container, Iterator

from afd_runtime.link.protocol.framing import ViolationError


def check_call(layer: int, layers: Container[int], rows: int, max_rows: int) -> None:
    if layer not in layers:
        raise ViolationError("layer", f"this shard has no part of layer {layer}")
    if not 1 <= rows <= max_rows:
        raise ViolationError("rows", f"{rows} rows; a call has 1 to {max_rows}")


class Budget:
    """The bytes that all clients together may make a shard hold."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._used = 0
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def reserved(self, size: int, what: str) -> Iterator[None]:
        with self._lock:
            if self._used + size > self._limit:
                reason = f"the shard would hold more than {self._limit} bytes of {what}"
                raise ViolationError("queue", reason)
            self._used += size
        try:
            yield
        finally:
            with self._lock:
                self._used -= size
