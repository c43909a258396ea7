"""Gives each role its own variables, though a container has only one set of them.

AFD_ATTENTION_ENV_NAME reaches attention as NAME, and AFD_FFN_ENV_NAME reaches the shards as NAME.
Every other variable reaches both.
"""

from collections.abc import Mapping

PREFIXES = {"attention": "AFD_ATTENTION_ENV_", "ffn": "AFD_FFN_ENV_"}


def role_environment(role: str, container: Mapping[str, str]) -> dict[str, str]:
    prefix, prefixes = PREFIXES[role], tuple(PREFIXES.values())
    shared = {name: value for name, value in container.items() if not name.startswith(prefixes)}
    own = {
        name.removeprefix(prefix): value
        for name, value in container.items()
        if name.startswith(prefix)
    }
    # A role writes to a pipe, and Python would hold its lines back until the buffer is full.
    return {"PYTHONUNBUFFERED": "1"} | shared | own
