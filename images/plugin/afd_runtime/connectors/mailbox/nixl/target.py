"""Offers attention's memory to NIXL, from a child process that can be replaced.

Over TCP, UCX aborts a process that cannot send its reply to a transfer, as when the shard has just
died. Calls lie in the shared memory, so the child's death costs only new links.

The child runs this module. It imports no torch, to start in a moment and stay small.
"""

import contextlib
import ctypes
import importlib.util
import mmap
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

import msgspec

from afd_runtime.connectors.mailbox.nixl.backend import Backend
from afd_runtime.log import logger

START_SECONDS = 60


class Exposure(msgspec.Struct, frozen=True):
    metadata: bytes
    addresses: list[int]
    """Of each file, in the child."""


class Target:
    def __init__(self, package: str, descriptors: Sequence[int]) -> None:
        self._package = package
        self._descriptors = descriptors
        self._lock = threading.Lock()
        self._closed = False
        self._start()

    def exposure(self) -> Exposure:
        """A dead child breaks its links, and the first new one replaces it here."""
        with self._lock:
            if self._closed:
                raise OSError("NIXL's process has been stopped")
            if (status := self._process.poll()) is not None:
                logger.warning("NIXL's process ended with status %d; starting another", status)
                self._stop()
                self._start()
            return self._exposure

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._stop()

    def _start(self) -> None:
        files = self._descriptors
        command = [sys.executable, "-P", "-m", __name__, self._package, *map(str, files)]
        self._lifeline, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(command, stdin=theirs.fileno(), pass_fds=files)
        self._lifeline.settimeout(START_SECONDS)
        try:
            with self._lifeline.makefile("rb") as answer:
                self._exposure = msgspec.msgpack.decode(answer.read(), type=Exposure)
        except (OSError, msgspec.DecodeError):
            self._stop()
            raise OSError("NIXL's process did not start; the log has its error") from None

    def _stop(self) -> None:
        self._lifeline.close()
        self._process.kill()
        self._process.wait()


def _serve(package: str, *descriptors: str) -> None:
    # It must outlast attention's drain.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    # A core dump would hold up its successor. One that goes to a pipe heeds only the filter.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):
        Path("/proc/self/coredump_filter").write_text("0")
    # UCX's hooks take 0.4 s to install, and watch for memory being unmapped, as none is here.
    os.environ.setdefault("UCX_MEM_MMAP_HOOK_MODE", "none")
    # The package is not run, since it imports NumPy, and may import torch.
    spec = importlib.util.find_spec(package)
    assert spec is not None
    sys.modules[package] = importlib.util.module_from_spec(spec)

    backend = Backend(package, "attention")
    maps = [mmap.mmap(int(descriptor), 0) for descriptor in descriptors]
    addresses = [ctypes.addressof(ctypes.c_char.from_buffer(memory)) for memory in maps]
    for address, memory in zip(addresses, maps, strict=True):
        backend.register(address, len(memory))
    lifeline = socket.socket(fileno=sys.stdin.fileno())
    lifeline.sendall(msgspec.msgpack.encode(Exposure(bytes(backend.nixl.getLocalMD()), addresses)))
    lifeline.shutdown(socket.SHUT_WR)
    lifeline.recv(1)  # Until attention ends, however it does.
    os._exit(0)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
