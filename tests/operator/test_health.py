"""The operator's health needs progress, and not only a live process."""

import time
from types import SimpleNamespace

import pytest

from afd_operator.controller import controller
from afd_operator.kube.kinds import DEPLOYMENT
from afd_operator.manifests.defaults import Images


@pytest.mark.parametrize("leads", [True, False])
def test_a_leader_must_finish_passes_and_any_replica_lists(monkeypatch, leads):
    client = SimpleNamespace(may_write=lambda: leads)
    made = controller.Controller(client, Images({}), controller.Scope([], watches_nodes=False))
    assert "not yet listed" in made.why_unhealthy()
    made.listed.set()
    metadata = {"name": "a", "namespace": "one", "uid": "a", "resourceVersion": "1"}
    made.observe(DEPLOYMENT, "ADDED", {"metadata": metadata})
    assert made.why_unhealthy() is None

    later = time.monotonic() + 3600
    monkeypatch.setattr(controller, "time", SimpleNamespace(monotonic=lambda: later))
    assert "last listed" in made.why_unhealthy()
    made._listed_at = later
    assert ("last finished a pass" in (made.why_unhealthy() or "")) == leads
