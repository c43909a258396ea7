"""Today's operator meets the objects that the first release stored. data/released has them."""

import json
from pathlib import Path

import pytest

from afd_operator.kube import kinds
from support.operated import LABEL, NAMESPACE, Deployment

RECORDED = {
    path.stem: [json.loads(line) for line in path.read_text().splitlines()]
    for path in sorted(Path(__file__).with_name("data").glob("released/*.jsonl"))
}
_PLURALS = {kind.name: kind.plural for kind in (*kinds.REQUIRED, kinds.SECRET)}
_FOLDERS = _PLURALS | {"AFDDeployment": "serving.afd.dev/afddeployments"}
_FOLDERS["Service"] = "services/specs"


@pytest.fixture(scope="module")
def upgraded(api, operator):
    """The hashes cover the resource's UID, so the objects go straight into etcd.

    json.dumps gives a revision's data the very bytes that the release sent.
    """
    operator.kill()
    try:
        for each in (each for objects in RECORDED.values() for each in objects):
            key = f"/registry/{_FOLDERS[each['kind']]}/{NAMESPACE}/{each['metadata']['name']}"
            api.put_in_etcd(key, json.dumps(each))
    finally:
        operator.start(image="example.com/cuda:2")
    yield {name: Deployment(api, name) for name in RECORDED}
    Deployment(api, "").clear_namespace()
    operator.kill()
    operator.start()
    assert "Traceback" not in operator.log.read_text()


def recorded(name, kind):
    return {each["metadata"]["name"]: each for each in RECORDED[name] if each["kind"] == kind}


def uids(objects):
    return {each["metadata"]["uid"] for each in objects}


def label(pod, key):
    return pod["metadata"]["labels"][LABEL + key]


def wait_for_a_pass(deployment):
    """This edit replaces nothing, and the status shows when the operator has seen it."""
    deployment.edit(rollout={"progressDeadlineSeconds": 1234})
    deployment.condition("Ready", "Paused" if deployment.name == "paused" else "AsDeclared")


def what_runs(pod):
    """All but the names that are new for each group."""
    engine = json.dumps(pod["spec"]["containers"]).replace(label(pod, "group"), "GROUP")
    return label(pod, "role"), label(pod, "pod-index"), label(pod, "revision"), json.loads(engine)


@pytest.mark.parametrize("name", ["plain", "short-flags", "several-pods", "upstream", "paused"])
def test_no_pod_restarts_and_a_lost_one_comes_from_its_stored_revision(upgraded, name):
    deployment, before = upgraded[name], recorded(name, "Pod")
    wait_for_a_pass(deployment)
    assert uids(deployment.owned("pods")) == uids(before.values())
    revisions = recorded(name, "ControllerRevision").values()
    assert uids(deployment.owned("controllerrevisions")) == uids(revisions)

    counts = [len(deployment.pods(role)) for role in ("attention", "ffn")]
    for role in ("ffn", "attention"):
        deployment.on_pod("DELETE", lost := min(deployment.pods(role)))
        deployment.set_status(pods := deployment.expect(*counts, without={lost}))
    after, expected = ([*map(what_runs, each.values())] for each in (pods, before))
    assert sorted(after, key=lambda each: each[:2]) == sorted(expected, key=lambda each: each[:2])


def test_a_later_edit_of_one_role_leaves_the_other_alone(upgraded):
    deployment = upgraded["short-flags"]
    [server], sets = deployment.pods("attention").values(), deployment.pods("ffn")
    deployment.edit(attention={"env": [{"name": "A", "value": "1"}]})
    servers = deployment.expect(2, 1).keys() - sets.keys()
    assert {label(deployment.pods()[name], "link") for name in servers} == {label(server, "link")}


def test_a_released_resource_can_be_orphaned(upgraded):
    deployment = upgraded["plain"]
    pods = deployment.pods()
    deployment.kubectl("delete", "afd", "plain", "--cascade=orphan", "--timeout=20s")
    assert uids(deployment.pods().values()) == uids(pods.values())
    left = deployment.owned("controllerrevisions")
    assert {each["metadata"]["name"]: each["data"] for each in left} == {
        name: each["data"] for name, each in recorded("plain", "ControllerRevision").items()
    }
    everything = "pods,controllerrevisions,services,pdb,networkpolicies,secrets"
    assert not any("ownerReferences" in each["metadata"] for each in deployment.owned(everything))
    deployment.kubectl("delete", everything, f"--selector={LABEL}deployment=plain")
