"""One row for each path, the fastest first. A link takes the first that works at both ends."""

from collections.abc import Callable
from typing import TypeVar

from afd_runtime.config import ConfigError, Options
from afd_runtime.connectors.mailbox.paths import direct, nixl_device, nixl_host
from afd_runtime.connectors.mailbox.paths.base import Path
from afd_runtime.log import logger

# A path's position is part of the protocol: it numbers that path's words in a box.
PATHS = (
    Path("direct", "ipc", direct.DirectExport, direct.opener),
    Path(
        "nixlDevice",
        "nixl-device",
        nixl_device.DeviceExport,
        nixl_device.opener,
        checks_rows=True,
        is_probed=True,
    ),
    Path("nixlHost", "nixl", nixl_host.HostExport, nixl_host.opener, checks_rows=True),
)
POSITIONS = {path.name: position for position, path in enumerate(PATHS)}

End = TypeVar("End")


def set_up(
    options: Options, role: str, make: Callable[[Path], End]
) -> tuple[dict[str, End], dict[str, str]]:
    """By name: this process's end of each path that it can use, and why it has no other."""
    ends, lacking = {}, {}
    for path in PATHS:
        if options.transport not in ("auto", path.transport):
            lacking[path.name] = f"transport is {options.transport} on {role}"
            continue
        try:
            ends[path.name] = make(path)
        except OSError as error:
            if options.transport != "auto":
                key = "afd.connector_extra_config.transport"
                raise ConfigError(f"{key} is {options.transport}, but {error}") from None
            logger.warning("No link can take the path %s: %s", path.name, error)
            lacking[path.name] = f"on {role}, {error}"
    return ends, lacking
