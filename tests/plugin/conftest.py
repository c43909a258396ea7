import contextlib
import functools

import pytest


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    from support.checkpoints import write_checkpoint

    @functools.cache
    def make(family, **overrides):
        return write_checkpoint(family, tmp_path_factory.mktemp(family), **overrides)

    return make


_NIXL = [
    pytest.param(f"mailbox-{name}", marks=pytest.mark.slow) for name in ("nixl-device", "nixl")
]


@pytest.fixture(params=["tcp", "gloo", "mailbox-ipc", *_NIXL])
def afd(request):
    """The configuration of each connector that runs on a CPU."""
    from support.links import ON_CPU, VARIANTS

    assert request.param in ON_CPU and len(ON_CPU) == 5, "a connector has come or gone"
    return VARIANTS[request.param] | {"failover_seconds": 30}


@pytest.fixture
def own():
    """Closes what a test hands to it, last first."""
    with contextlib.ExitStack() as stack:
        yield lambda thing: stack.enter_context(contextlib.closing(thing))
