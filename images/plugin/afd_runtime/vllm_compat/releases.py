"""The releases of vLLM that the runtime supports."""

import functools

from afd_runtime.config import ConfigError

SUPPORTED = ("0.30", "0.35")


@functools.cache
def installed() -> str:
    """The major and minor version, such as "0.30". Any other than a supported one is refused."""
    import vllm

    release = ".".join(vllm.__version__.split(".")[:2])
    if release not in SUPPORTED:
        raise ConfigError(
            f"vLLM {vllm.__version__} is not supported; use an image with vLLM "
            f"{' or '.join(SUPPORTED)}"
        )
    return release
