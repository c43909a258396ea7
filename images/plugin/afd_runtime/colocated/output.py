"""The container's log, in which each line says whose it is."""

import contextlib
import sys
import threading

SUPERVISOR = "supervisor"

_lock = threading.Lock()


def labelled(author: str, line: str) -> str:
    return f"[{author}] {line}"


def write(text: str) -> None:
    # If the log's reader is gone, the roles' pipes must still be emptied, or the roles would block.
    with _lock, contextlib.suppress(OSError):
        sys.stdout.buffer.write(f"{text}\n".encode(errors="replace"))
        sys.stdout.buffer.flush()


def say(line: str) -> None:
    write(labelled(SUPERVISOR, line))
