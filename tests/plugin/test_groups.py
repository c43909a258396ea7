"""What is special to the connectors that use torch.distributed: lost peers, and one order."""

import contextlib
import queue
import signal
import socket
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from afd_runtime.connectors.stream import group
from afd_runtime.connectors.stream.backends import Backend
from afd_runtime.connectors.stream.device_lock import DeviceLock
from afd_runtime.link.client import preference, routes
from afd_runtime.link.protocol.framing import LinkError, Wire
from afd_runtime.link.protocol.limits import Limits
from afd_runtime.link.protocol.messages import Answer, Call, Ready
from support.children import new_host
from support.collectives import Devices, Exited, Group
from support.links import (
    VARIANTS,
    Hold,
    ToyClient,
    ToyProcess,
    ToyShard,
    endpoint,
    eventually,
    limited,
    sample,
    with_options,
)


@pytest.fixture
def hang_ups_are_noticed_late(monkeypatch):
    """A transfer that is aborted then ends first, as if it had succeeded."""
    monkeypatch.setattr(group, "CHECK_SECONDS", 5)


@pytest.fixture
def devices(own, monkeypatch):
    monkeypatch.setattr(group, "GRACE_SECONDS", 0.5)
    return own(Devices())


class DeviceGroup:
    """Stands in for NCCL, which needs a GPU."""

    def __init__(self, inbox, outbox):
        self.inbox, self.outbox = inbox, outbox
        self.stalls = False
        self.stalled, self.aborted = threading.Event(), threading.Event()

    def send(self, tensors, *_):
        self.outbox.put(torch.zeros_like(tensors[0]) if self._cut_short() else tensors[0])
        return self

    def recv(self, tensors, *_):
        if not self._cut_short():
            tensors[0].copy_(self.inbox.get(timeout=20))
        return self

    def wait(self):
        pass

    def _cut_short(self):
        if self.stalls:
            self.stalled.set()
            self.aborted.wait(20)
        return self.stalls


def two_groups():
    there, back = queue.SimpleQueue(), queue.SimpleQueue()
    return {"attention": DeviceGroup(back, there), "ffn": DeviceGroup(there, back)}


def two_wires():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return Wire.connect(listener.getsockname(), 20), Wire(listener.accept()[0], 20)


@pytest.mark.parametrize("aborted", ["attention", "ffn"])
def test_rows_are_refused_if_either_end_was_aborted(own, aborted, hang_ups_are_noticed_late):
    groups, wires = two_groups(), two_wires()

    def join(role, wire):
        backend = Backend("device", lambda *_: groups[role], 20, abort=lambda g: g.aborted.set())
        end = endpoint({"role": role, "host": "127.0.0.1"})
        return own(group.GroupCarrier(backend, wire, end, DeviceLock()))

    with ThreadPoolExecutor(2) as pool:
        ends = dict(zip(groups, pool.map(join, groups, wires), strict=True))
        groups[aborted].stalls = True
        sent = pool.submit(ends["ffn"].send, Answer(1, 3), torch.ones(3))
        ends["attention"].wire.receive(Answer)
        received = pool.submit(ends["attention"].receive, torch.zeros(3))
        assert groups[aborted].stalled.wait(20)
        if aborted == "attention":
            sent.result(20)
        ends[aborted].close()
        with pytest.raises(LinkError):
            received.result(20)


def test_a_communicator_that_is_made_after_its_link_closed_is_aborted(own):
    wire, peer = map(own, two_wires())
    aborts, is_made = queue.SimpleQueue(), threading.Event()

    def first_send(*_):
        """As in NCCL, the first operation makes the communicator. The peer is lost meanwhile."""
        peer.close()
        is_made.wait(20)
        return mock.Mock()

    slow = mock.Mock(send=first_send)
    backend = Backend("device", lambda *_: slow, 20, abort=lambda _: aborts.put(is_made.is_set()))
    end = endpoint({"role": "attention", "host": "127.0.0.1"})
    with pytest.raises(LinkError, match="closed"):
        group.GroupCarrier(backend, wire, end, DeviceLock())
    assert aborts.get(timeout=20) is False
    is_made.set()
    assert aborts.get(timeout=20) is True


def test_attention_destroys_a_group_only_after_the_models_queued_collectives(own, monkeypatch):
    events = []
    accelerator = mock.Mock(synchronize=lambda _: events.append("the device is idle"))
    monkeypatch.setattr(torch, "accelerator", accelerator)
    monkeypatch.setattr(torch, "Stream", mock.Mock())
    groups = two_groups()

    def join(role, wire):
        def destroy(_):
            events.append(f"{role} destroys")

        backend = Backend("device", lambda *_: groups[role], 20, destroy=destroy)
        end = endpoint({"role": role, "host": "127.0.0.1"}, device="meta")
        return own(group.GroupCarrier(backend, wire, end, DeviceLock()))

    with ThreadPoolExecutor(2) as pool:
        attention, _ = pool.map(join, groups, two_wires())
    events.clear()
    attention.close()
    eventually(lambda: "attention destroys" in events)
    assert events == ["the device is idle", "attention destroys"]


def two_sets(own, connector, **options):
    afd = with_options(VARIANTS[connector], **options) | {"failover_seconds": 30}
    shards = {shard.host: shard for shard in (own(ToyShard(afd)) for _ in "ab")}
    client = own(ToyClient(afd, list(shards))).linked()
    # A rank moves once to try a shard that nobody has used. This takes that reason away.
    eventually(lambda: client.step() or all(p.status.use == "calls" for p in live_peers(client)))
    return client, shards


def live_peers(client):
    return eventually(lambda: len(peers := client.routes._peers.live(0)) == 2 and peers)


def stall_in_its_next_transfer(own, devices, end):
    """The end will stop just after it has agreed to a transfer, until the hold is closed."""
    hold = own(Hold())
    devices.before_transfer = lambda group: group.end is end and hold()
    return hold


@pytest.mark.slow
@pytest.mark.parametrize("connector", ["nccl", "hccl"])
def test_a_shard_that_is_lost_between_transfers_is_replaced(own, devices, connector):
    client, shards = two_sets(own, connector)
    victim = shards[client.host()]
    finish = client.start(0, 3)
    victim.server._listener.close()
    finish()
    assert client.host() != victim.host
    assert devices.exits == []


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.slow
@pytest.mark.parametrize("connector", ["nccl", "hccl"])
def test_a_shard_lost_in_a_transfer_is_replaced_or_attention_exits(own, devices, connector):
    client, shards = two_sets(own, connector, link_timeout_seconds=1)
    stall_in_its_next_transfer(own, devices, shards[client.host()].end)
    with pytest.raises(Exited) if connector == "hccl" else contextlib.nullcontext():
        client.call()
    assert bool(devices.exits) == (connector == "hccl")


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.slow
@pytest.mark.parametrize("connector", ["nccl", "hccl"])
def test_a_rank_lost_in_a_transfer_frees_the_shard_or_the_shard_exits(own, devices, connector):
    afd = with_options(VARIANTS[connector], link_timeout_seconds=1)
    shard = own(ToyShard(afd))
    lost, other = (own(ToyClient(afd, shard.host)).linked() for _ in "ab")
    carrier = lost.routes[0].link.channels[0]
    carrier.wire.send(Call(1, 0, 3))
    carrier.wire.send(Ready())
    carrier.wire.receive(Ready)
    if connector == "hccl":
        eventually(lambda: devices.exits)
    else:
        other.step()
        assert devices.exits == []


def test_leaving_a_shard_in_a_transfer_ends_neither_process(own, devices, monkeypatch):
    monkeypatch.setattr(group, "GRACE_SECONDS", 20)
    afd = VARIANTS["hccl"]
    client = own(ToyClient(afd, own(ToyShard(afd)).host)).linked()
    carrier = client.routes[0].link.channels[0]
    hold = stall_in_its_next_transfer(own, devices, client.end)
    with ThreadPoolExecutor(2) as pool:
        calling = pool.submit(client.call)
        assert hold.entered.wait(20)
        closing = pool.submit(carrier.close)
        assert not carrier.wire.hung_up(0.2)
        hold.close()
        closing.result(20)
        calling.result(20)
    assert devices.exits == []


def test_a_drain_that_runs_out_lets_the_running_transfer_end(own, devices):
    afd = with_options(VARIANTS["hccl"], link_timeout_seconds=20)
    shard = own(ToyShard(afd))
    client = own(ToyClient(afd, shard.host)).linked()
    hold = stall_in_its_next_transfer(own, devices, shard.end)
    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(client.start, 0, 3)
        assert hold.entered.wait(20)
        shard.server.drain(0)
        shard.thread.join(0.5)
        assert shard.thread.is_alive()
        hold.close()
        eventually(lambda: not shard.thread.is_alive())
        own(ToyShard(afd, host=shard.host))
        sending.result(20)()
    assert devices.exits == []


@contextlib.contextmanager
def blocked_ports(monkeypatch):
    """Yields the ends that try to make a communicator meanwhile. Each fails after a while."""
    attempts = []

    def fail_slowly(group):
        attempts.append(group.end)
        time.sleep(0.3)
        raise RuntimeError("a port is blocked")

    monkeypatch.setattr(routes, "REBALANCE_SECONDS", (0, 0))
    monkeypatch.setattr(routes, "BACKOFF_SECONDS", 0)
    monkeypatch.setattr(routes, "COSTLY_BACKOFF_FACTOR", 10**6)
    with monkeypatch.context() as patch:
        patch.setattr(Group, "_create_communicator", fail_slowly)
        yield attempts


@pytest.mark.slow
@pytest.mark.parametrize("has_another", [False, True])
def test_a_set_that_cannot_be_linked_is_the_last_resort(own, devices, monkeypatch, has_another):
    afd, hosts = VARIANTS["nccl"] | {"failover_seconds": 30}, [new_host() for _ in range(3)]
    old = own(ToyShard(afd, host=hosts[0]))
    client = own(ToyClient(afd, hosts)).linked()
    client.step()
    with blocked_ports(monkeypatch) as attempts:
        own(ToyShard(afd, host=hosts[1]))
        eventually(lambda: client.step() or client.routes[0].last_error)
        time.sleep(1)
        assert sum(end is client.end for end in attempts) == 1
    # From here on the rank moves only if it must, and then to the first shard that it may choose.
    monkeypatch.setattr(preference, "rebalance_target", lambda *_: None)
    monkeypatch.setattr(preference, "failover_target", lambda peers, _: peers[0])
    if has_another:
        own(ToyShard(afd, host=hosts[2]))
        eventually(lambda: len(client.routes._peers.live(0)) == 3)
    old.server.drain(600)
    eventually(lambda: client.step() or client.host() not in (hosts[0], None))
    assert client.host() == hosts[2 if has_another else 1]


@pytest.mark.slow
def test_a_rank_that_cannot_link_does_not_keep_stalling_a_shard(own, devices, monkeypatch):
    shard = own(ToyShard(VARIANTS["nccl"]))
    with blocked_ports(monkeypatch) as attempts:
        client = own(ToyClient(VARIANTS["nccl"], shard.host))
        eventually(lambda: client.routes[0].last_error)
        time.sleep(1)
        assert sum(end is client.end for end in attempts) == 1


@pytest.mark.slow
def test_a_shard_that_freezes_while_it_is_linked_does_not_keep_the_device(own, devices):
    afd = with_options(VARIANTS["nccl"], link_timeout_seconds=1, call_timeout_seconds=600)
    hosts, freeze = [new_host(), new_host()], own(Hold())
    own(ToyShard(afd, host=hosts[0]))
    client = own(ToyClient(afd, hosts)).linked()
    client.step()
    listener = own(ToyShard(afd, host=hosts[1])).server._listener
    listener._serve_calls = lambda *_: freeze()
    listener._hung = lambda: freeze.entered.is_set() and freeze()
    assert freeze.entered.wait(20)
    eventually(lambda: "heartbeats have stopped" in client.routes[0].last_error)
    client.step()


@pytest.mark.slow
@pytest.mark.parametrize("busy", ["attention", "ffn"])
def test_a_link_outlasts_the_making_of_another_at_either_end(own, devices, busy):
    afd = with_options(VARIANTS["hccl"], call_timeout_seconds=1)
    shard = own(ToyShard(afd, limits=limited(stall_seconds=1)))
    client = own(ToyClient(afd, shard.host)).linked()
    link = client.routes[0].link
    with ThreadPoolExecutor(1) as pool:
        rest = client.start(0, 3) if busy == "attention" else client.call
        end = client.connector if busy == "attention" else shard.server._connector
        with end._device_lock.held():
            finishing = pool.submit(rest)
            time.sleep(1.5)
        finishing.result(20)
    assert not link.broken


def test_no_link_is_made_beside_the_models_own_collectives(own, devices):
    afd, hosts = VARIANTS["hccl"] | {"failover_seconds": 30}, [new_host(), new_host()]
    old = own(ToyShard(afd, host=hosts[0]))
    client = own(ToyClient(afd, hosts)).linked()
    own(ToyShard(afd, host=hosts[1]))
    old.server.drain(600)
    # The whole move falls within one step, so it must take place during that step's calls.
    with client.connector.running_model():

        def layer():
            with devices.running(client.end, "an all-reduce", seconds=0.2):
                pass
            client.call()
            return client.host() == hosts[1]

        eventually(layer)


@pytest.mark.model
@pytest.mark.parametrize("step", ["execute_model", "sample_tokens", "execute_dummy_batch"])
def test_the_worker_locks_its_device_wherever_vllm_runs_a_model(own, devices, step):
    from vllm.v1.worker.gpu_worker import Worker

    from afd_runtime.attention.worker import AttentionWorker

    assert callable(getattr(Worker, step))
    connector = own(ToyClient(VARIANTS["hccl"], new_host())).connector
    lock, was_locked = connector._device_lock.held(), []
    base = type("Worker", (), {step: lambda *_: was_locked.append(lock.locked())})
    worker = object.__new__(type("Extended", (AttentionWorker, base), {}))
    worker.afd_connector = connector
    worker.afd_serving, worker.afd_waits_before_drafting = True, False
    batch = types.SimpleNamespace(total_num_scheduled_tokens=1)
    getattr(worker, step)(*([] if step == "execute_dummy_batch" else [batch]))
    assert (was_locked, lock.locked()) == ([True], False)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
def test_an_nccl_shard_that_dies_while_it_answers_is_replaced(
    own, monkeypatch, hang_ups_are_noticed_late
):
    afd, receive = VARIANTS["nccl"], group.GroupCarrier.receive
    shards = {shard.host: shard for shard in (own(ToyProcess(afd, device="cuda")) for _ in "ab")}
    client = own(ToyClient(afd, list(shards), device="cuda")).linked(120)
    eventually(lambda: sample(client.metrics, "attention_link_candidates", shard="0") == 2, 120)
    victim = shards[client.host()].process

    def receive_from_the_dying(carrier, rows):
        victim.kill()
        receive(carrier, rows)

    monkeypatch.setattr(group.GroupCarrier, "receive", receive_from_the_dying)
    client.call(rows=Limits().call_rows)  # So many that they are still on their way.
    assert victim.wait(20) == -signal.SIGKILL
    client.step()
