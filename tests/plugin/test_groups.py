"""A group that is aborted ends its transfers as if they had succeeded. Their rows are garbage."""

import queue
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from afd_runtime.connectors.stream import group
from afd_runtime.link.protocol.framing import LinkError, Wire
from afd_runtime.link.protocol.limits import Limits
from afd_runtime.link.protocol.messages import Answer
from support.links import VARIANTS, ToyClient, ToyProcess, endpoint, eventually, sample


@pytest.fixture(autouse=True)
def _transfers_end_before_a_hang_up_is_noticed(monkeypatch):
    monkeypatch.setattr(group, "CHECK_SECONDS", 5)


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


@pytest.mark.parametrize("aborted", ["attention", "ffn"])
def test_rows_are_refused_if_either_end_was_aborted(own, aborted):
    there, back = queue.SimpleQueue(), queue.SimpleQueue()
    groups = {"attention": DeviceGroup(back, there), "ffn": DeviceGroup(there, back)}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        wires = [Wire.connect(listener.getsockname(), 20), Wire(listener.accept()[0], 20)]

    def join(role, wire):
        backend = group.Backend("device", lambda *_: groups[role], 20, lambda g: g.aborted.set())
        return own(group.GroupCarrier(backend, wire, endpoint({"role": role, "host": "127.0.0.1"})))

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


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
def test_an_nccl_shard_that_dies_while_it_answers_is_replaced(own, monkeypatch):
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
