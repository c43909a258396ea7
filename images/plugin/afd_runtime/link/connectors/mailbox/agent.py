"""A process's NIXL agent: RDMA where there is any, else shared memory or TCP.

It moves host memory only, which the kernels at both ends read and write in place. To serve device
memory without GPUDirect, NIXL's thread on attention would call CUDA, and that can block behind the
very graph that waits for it.
"""

import contextlib
import importlib
import os
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from afd_runtime.config import AFDConfig, ConfigError
from afd_runtime.link.connectors.mailbox.memory import HostMemory
from afd_runtime.log import logger

PACKAGES = ("nixl_cu13", "nixl_cu12")
KEPT_REMOTES = 256
"""Unused connections are kept, since UCX loses a descriptor at both ends of each that it closes."""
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


def start_agent(config: AFDConfig) -> "Agent | None":
    transport = config.options.transport
    if transport == "ipc":
        return None
    for package in PACKAGES:
        with contextlib.suppress(ModuleNotFoundError):
            # The bindings themselves, since NIXL's Python class makes its thread spin when idle.
            return Agent(importlib.import_module(f"{package}._bindings"), config.role)
    missing = "NIXL is not installed (pip install nixl-cu13)"
    if transport == "nixl":
        raise ConfigError(f"afd.connector_extra_config.transport is nixl, but {missing}")
    logger.warning("%s, so the mailbox can link only within this machine", missing)
    return None


@contextlib.contextmanager
def _hiding_variables(names: Iterable[str]) -> Iterator[None]:
    """They come back for other users of UCX in this process, such as a KV connector."""
    hidden = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)


@dataclass
class Remote:
    name: bytes
    users: int = 0
    failed: bool = False


class Agent:
    def __init__(self, bindings: Any, role: str) -> None:
        self.bindings = bindings
        settings = bindings.nixlAgentConfig()
        # The shard starts every transfer. Attention's thread sleeps until one needs it.
        settings.useProgThread = role == "attention"
        settings.pthrDelay = 10**6
        self.nixl = bindings.nixlAgent(f"afd-{role}-{secrets.token_hex(8)}", settings)
        unset = {key: to for key, to in _UCX_DEFAULTS.items() if f"UCX_{key}" not in os.environ}
        ucx = (f"{key}={to}" for key, to in (unset | _UCX_SEGMENTS).items())
        with _hiding_variables(f"UCX_{key}" for key in _UCX_SEGMENTS):
            self.nixl.createBackend("UCX", {"engine_config": ",".join(ucx)})
        self._remotes: dict[bytes, Remote] = {}
        self._registered: dict[HostMemory, Any] = {}

    def register(self, memory: HostMemory) -> None:
        region = [(memory.host_address, memory.size, 0, "")]
        self._registered[memory] = self.bindings.nixlRegDList(self.bindings.DRAM_SEG, region)
        self.nixl.registerMem(self._registered[memory], [])

    def deregister(self, memory: HostMemory) -> None:
        if memory in self._registered:
            self.nixl.deregisterMem(self._registered.pop(memory), [])

    def metadata(self) -> bytes:
        return bytes(self.nixl.getLocalMD())

    def connect(self, metadata: bytes) -> Remote:
        remote = self._remotes.pop(metadata, None) or Remote(self.nixl.loadRemoteMD(metadata))
        self._remotes[metadata] = remote
        remote.users += 1
        return remote

    def let_go(self, remote: Remote) -> None:
        """The user has no transfer in flight."""
        remote.users -= 1
        unused = [(key, other) for key, other in self._remotes.items() if not other.users]
        for age, (metadata, other) in enumerate(reversed(unused)):
            if other.failed or age >= KEPT_REMOTES:
                del self._remotes[metadata]
                with contextlib.suppress(Exception):  # NIXL drops a dead peer by itself.
                    self.nixl.invalidateRemoteMD(other.name)
