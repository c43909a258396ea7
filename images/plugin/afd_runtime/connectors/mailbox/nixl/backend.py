"""NIXL as both ends set it up: RDMA where there is any, else shared memory or TCP.

It moves host memory only, which the kernels at both ends read and write in place. To serve device
memory without GPUDirect, NIXL's thread on attention would call CUDA, and that can block behind the
very graph that waits for it.
"""

import contextlib
import importlib.util
import os
import secrets
from collections.abc import Iterable, Iterator
from typing import Any

from afd_runtime.config import AFDConfig, ConfigError
from afd_runtime.log import logger

PACKAGES = ("nixl_cu13", "nixl_cu12")
# UCX's variables win over these.
_UCX_DEFAULTS = {
    "TLS": "^cuda",
    # A blocking connect to an address that drops packets would stop the shard's loop.
    "TCP_CONN_NB": "y",
    # Writes then travel in whole segments too, which halves their time.
    "TCP_PUT_ENABLE": "n",
}
# UCX's own 8 KiB triples a read's time. These are part of the protocol and no variable changes
# them, since a segment larger than the receiver's corrupts its heap.
_UCX_SEGMENTS = {"TCP_TX_SEG_SIZE": "256k", "TCP_RX_SEG_SIZE": "256k"}


def nixl_package(config: AFDConfig) -> str | None:
    """None if the mailbox is to do without."""
    transport = config.options.transport
    if transport == "ipc":
        return None
    if package := next(filter(importlib.util.find_spec, PACKAGES), None):
        return package
    missing = "NIXL is not installed (pip install nixl-cu13)"
    if transport == "nixl":
        raise ConfigError(f"afd.connector_extra_config.transport is nixl, but {missing}")
    logger.warning("%s, so the mailbox can link only within this machine", missing)
    return None


class Backend:
    def __init__(self, package: str, role: str) -> None:
        # The bindings themselves, since NIXL's Python class makes its thread spin when idle.
        self.bindings: Any = importlib.import_module(f"{package}._bindings")
        settings = self.bindings.nixlAgentConfig()
        # The shard starts every transfer. Attention's thread sleeps until one needs it.
        settings.useProgThread = role == "attention"
        settings.pthrDelay = 10**6
        self.nixl = self.bindings.nixlAgent(f"afd-{role}-{secrets.token_hex(8)}", settings)
        ucx = (f"{key}={to}" for key, to in (_UCX_DEFAULTS | _UCX_SEGMENTS).items())
        with _hiding_variables(f"UCX_{key}" for key in _UCX_SEGMENTS):
            self.nixl.createBackend("UCX", {"engine_config": ",".join(ucx)})
        self._registered: dict[int, Any] = {}

    def register(self, address: int, size: int) -> None:
        region = [(address, size, 0, "")]
        self._registered[address] = self.bindings.nixlRegDList(self.bindings.DRAM_SEG, region)
        self.nixl.registerMem(self._registered[address], [])

    def deregister(self, address: int) -> None:
        if address in self._registered:
            self.nixl.deregisterMem(self._registered.pop(address), [])


@contextlib.contextmanager
def _hiding_variables(names: Iterable[str]) -> Iterator[None]:
    """They come back for other users of UCX in this process."""
    hidden = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)
