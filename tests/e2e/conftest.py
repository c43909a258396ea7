import contextlib
import secrets

import pytest

pytest.register_assert_rewrite("e2e.granite")


@pytest.fixture(scope="module")
def namespace(cluster):
    name = f"test-{secrets.token_hex(3)}"
    cluster.kubectl("create", "namespace", name)
    yield name
    # Engines would otherwise use the cores for their whole grace period.
    cluster.kubectl("delete", "afddeployments", "--all", "-n", name)
    cluster.kubectl("delete", "pods", "--all", "-n", name, "--grace-period=1", "--wait=false")
    cluster.kubectl("delete", "namespace", name, "--wait=false")


@pytest.fixture(scope="module")
def serve(cluster, namespace):
    """Returns a `Served` that is Ready. It lasts until its `close()`, or the module's end."""
    from e2e.served import Served

    with contextlib.ExitStack() as stack:

        def start(name, spec=None, family="qwen3_moe", wait=True):
            served = Served(cluster, namespace, name, family, spec or {})
            stack.callback(served.close)
            if wait:
                served.wait_until_ready()
            return served

        yield start
