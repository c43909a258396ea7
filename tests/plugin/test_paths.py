"""Which path a mailbox link takes, and that it says so.

On a CPU, `nixlDevice` moves host memory. Between processes of one machine UCX does that without the
other end's help, as it does over RDMA, and over TCP it cannot.
"""

import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from nixl_cu13 import _bindings

from afd_runtime.config import ConfigError
from afd_runtime.connectors.mailbox import format, memory
from afd_runtime.connectors.mailbox.nixl import backend
from afd_runtime.connectors.mailbox.paths import nixl_device, staged
from afd_runtime.connectors.mailbox.paths.table import PATHS
from afd_runtime.link.client import routes
from afd_runtime.status import Health, serve_status
from support.children import new_host
from support.http_client import request
from support.links import AUTO, ONLY_TCP, VARIANTS, Hold, ToyClient, ToyShard, sample, with_options
from support.polling import eventually

IPC, DEVICE, HOST = (VARIANTS[f"mailbox-{path.transport}"] for path in PATHS)


@pytest.fixture
def other_pod(monkeypatch):
    """Attention's process cannot be seen from the shard."""
    opened = memory.HostMemory.open
    monkeypatch.setattr(memory.HostMemory, "open", lambda name, *args: opened(name + b"x", *args))


@pytest.fixture
def only_tcp(monkeypatch):
    monkeypatch.setenv("UCX_TLS", ONLY_TCP["UCX_TLS"])


def path_of(client):
    (link,) = client.connector.paths()
    client.step()
    marked = [
        path.name
        for path in PATHS
        if sample(client.metrics, "attention_link_path", shard="0", path=path.name)
    ]
    assert marked == [link.path]
    return link.path, link.why


def linked_pair(own, afd=AUTO):
    return own(ToyClient(afd, own(ToyShard(afd)).host)).linked()


def test_a_box_has_words_for_every_path():
    assert len(PATHS) == format.MAX_PATHS
    assert format.FLAG < format.POSTED and format.POSTED.bit_count() == 1
    assert format.BATCH_ROWS < format.CONTROL_WORDS


def test_processes_that_see_each_other_link_directly(own):
    assert path_of(linked_pair(own)) == ("direct", "")


def test_other_pods_use_device_memory_where_the_probe_passes(own, other_pod):
    why = "not direct: attention's process is not visible from here"
    assert path_of(linked_pair(own)) == ("nixlDevice", why)


def test_over_tcp_the_link_falls_back_to_host_memory_and_says_why(own, other_pod, only_tcp):
    path, why = path_of(linked_pair(own))
    assert path == "nixlHost"
    assert "not nixlDevice: UCX cannot read attention's device memory by itself" in why


def test_the_probe_does_not_rely_on_ucx_to_refuse(own, other_pod, only_tcp, monkeypatch):
    """Older releases of UCX lack this setting, and newer ones have other ways to use the CPU."""
    monkeypatch.setenv("UCX_PROTO_EMULATION_ENABLE", "y")
    shard = own(ToyShard(with_options(AUTO, link_timeout_seconds=2)))
    client = own(ToyClient(AUTO, shard.host)).linked()
    path, why = path_of(client)
    assert path == "nixlHost"
    assert "not nixlDevice: attention's CPU would have to serve each transfer" in why
    client.close()
    # The transfer that was stuck has ended since, or the lane would still be held.
    eventually(lambda: len(client.connector._lanes[0].free) == format.LANES)


def test_over_tcp_a_link_that_must_use_device_memory_is_refused(own, only_tcp):
    client = own(ToyClient(DEVICE, own(ToyShard(AUTO)).host))
    eventually(lambda: "it needs GPUDirect RDMA" in client.routes.not_ready())
    assert "not nixlHost: transport is nixl-device on attention" in client.routes.not_ready()
    assert client.connector.paths() == []


def test_a_rank_that_keeps_linking_is_seldom_probed_since_each_failure_leaks(
    own, other_pod, only_tcp
):
    shard = own(ToyShard(AUTO))
    client = own(ToyClient(AUTO, shard.host)).linked()
    route, descriptors = client.routes[0], []
    assert not route.link.channels[0].may_improve
    for _ in range(15):
        route._try(route.link.peer)
        eventually(lambda: shard.links == 1)
        descriptors.append(psutil.Process().num_fds())
    assert path_of(client)[0] == "nixlHost"
    assert min(descriptors[-3:]) <= max(descriptors[:3]) + 6


def test_a_link_that_fell_back_for_lack_of_time_gets_device_memory_later(
    own, other_pod, monkeypatch
):
    """A rank pauses UCX for one shard's probe, which holds up another shard's connection."""
    monkeypatch.setattr(routes, "IMPROVE_SECONDS", 0.2)
    monkeypatch.setattr(nixl_device, "FIRST_RETRY_SECONDS", 0.1)
    host = new_host()
    client = own(ToyClient(AUTO, host))
    with client.connector._boxes.exports["nixlDevice"].paused():
        own(ToyShard(with_options(AUTO, link_timeout_seconds=1.5), host=host))
        assert path_of(client.linked())[0] == "nixlHost"
    eventually(
        lambda: client.step() or client.connector.paths()[0].path == "nixlDevice", interval=0.005
    )


def test_a_busy_shard_falls_back_too_when_the_probe_hangs(own, other_pod, only_tcp, monkeypatch):
    monkeypatch.setenv("UCX_PROTO_EMULATION_ENABLE", "y")
    shard = own(
        ToyShard(with_options(AUTO, link_timeout_seconds=3), before=lambda *_: time.sleep(0.04))
    )
    busy = own(ToyClient(HOST, shard.host)).linked()
    client = own(ToyClient(AUTO, shard.host))
    eventually(lambda: busy.call() or client.host(), interval=0.005)
    assert path_of(client)[0] == "nixlHost"


def test_with_no_path_in_common_attention_is_told_why(own):
    client = own(ToyClient(HOST, own(ToyShard(IPC)).host))
    eventually(lambda: "not direct: transport is nixl on attention" in client.routes.not_ready())
    assert "not nixlHost: transport is ipc on the FFN" in client.routes.not_ready()


def test_without_nixl_only_asking_for_it_is_an_error(own, monkeypatch):
    monkeypatch.setattr(backend, "PACKAGES", ("no_such_package",))
    assert path_of(linked_pair(own))[0] == "direct"
    for afd in (DEVICE, HOST):
        with pytest.raises(ConfigError, match="NIXL is not installed"):
            ToyClient(afd, new_host())


@pytest.mark.parametrize("afd", [DEVICE, HOST], ids=["nixlDevice", "nixlHost"])
def test_a_batchs_answers_are_all_posted_before_any_is_waited_for(own, afd, monkeypatch):
    real, writing, finish = _bindings.nixlAgent, set(), False

    class Slow:
        """Keeps every write of rows in progress until told otherwise."""

        def __init__(self, *args):
            self._real, self._writes = real(*args), set()

        def __getattr__(self, name):
            return getattr(self._real, name)

        def createXferReq(self, operation, local, *args):
            handle = self._real.createXferReq(operation, local, *args)
            if operation == _bindings.NIXL_WRITE and local[0][1] == 7 * answer_bytes:
                self._writes.add(handle)
            return handle

        def postXferReq(self, handle):
            if handle in self._writes:
                writing.add(handle)
            return self._held(handle, self._real.postXferReq(handle))

        def getXferStatus(self, handle):
            return self._held(handle, self._real.getXferStatus(handle))

        def _held(self, handle, status):
            return _bindings.NIXL_IN_PROG if handle in writing and not finish else status

    monkeypatch.setattr(_bindings, "nixlAgent", Slow)
    stuck = own(Hold())
    shard = own(ToyShard(afd, before=stuck))
    answer_bytes = format.answer_bytes(shard.end.plan.layout)
    first, *others = (own(ToyClient(afd, shard.host, seed)).linked() for seed in range(4))
    checks = [first.start(4, 1)]
    assert stuck.entered.wait(20)
    checks += [client.start(0, 7) for client in others]
    stuck.released.set()
    eventually(lambda: len(writing) == len(others))
    finish = True
    with ThreadPoolExecutor(len(checks)) as pool:
        list(pool.map(lambda check: check(), checks))


def test_an_answer_does_not_wait_for_polls_of_idle_links(own, monkeypatch):
    events = []

    def recorded(method):
        return lambda access: events.append((method.__name__, access)) or method(access)

    for method in (staged.StagedAccess.poll, staged.StagedAccess.answered):
        monkeypatch.setattr(staged.StagedAccess, method.__name__, recorded(method))
    monkeypatch.setattr("afd_runtime.connectors.mailbox.shard.end.BUSY_POLL_SECONDS", 60)
    shard = own(ToyShard(HOST))
    idle, busy = (own(ToyClient(HOST, shard.host, seed)).linked() for seed in range(2))
    idle.step()
    events.clear()
    busy.step()
    seen = list(events)
    assert len({access for _, access in seen}) == 2
    after_answers = [pair for pair in itertools.pairwise(seen) if pair[0][0] == "answered"]
    assert after_answers
    assert all(following == ("poll", access) for (_, access), following in after_answers)


def test_the_status_port_lists_each_links_path(own, other_pod):
    host = new_host()
    client = linked_pair(own, AUTO | {"bind_host": host})
    serve_status(client.end.config, 1, 3, Health, client.metrics.registry, client.connector.paths)
    status, text = request(f"http://{host}:7099", "/paths")
    why = "not direct: attention's process is not visible from here"
    link = {"rank": 3, "shard": 0, "path": "nixlDevice", "why": why}
    assert (status, json.loads(text)) == (200, {"links": [link]})
