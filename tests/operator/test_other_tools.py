"""What Helm 4 and the garbage collector make of a resource and its objects."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from afd_sandbox import programs
from afd_sandbox.errors import SandboxError
from afd_sandbox.processes import run
from support.operated import LABEL, NAMESPACE, UNSCHEDULED, document


@pytest.fixture
def helm_install(api, deployment, tmp_path):
    """Installs a chart whose only object is a resource, and waits for that."""
    helm, name = programs.helm_4(), deployment.name
    (tmp_path / "templates").mkdir()
    (tmp_path / "Chart.yaml").write_text("{apiVersion: v2, name: model, version: 1.0.0}")
    (tmp_path / "templates/model.yaml").write_text(json.dumps(document(name, engine=UNSCHEDULED)))
    return lambda *flags: run([helm, "install", name, tmp_path, "--wait", *flags], api.env)


def test_helm_4_waits_for_a_resource_that_no_operator_has_seen(api, deployment, helm_install):
    try:
        with pytest.raises(SandboxError, match="InProgress"):
            helm_install("--namespace=default", "--timeout=2s")
    finally:
        api.kubectl("delete", "afd", deployment.name, "--namespace=default")


def test_helm_4_returns_once_the_resource_is_ready(deployment, helm_install):
    with ThreadPoolExecutor() as pool:
        installing = pool.submit(helm_install, f"--namespace={NAMESPACE}", "--timeout=60s")
        pods = deployment.expect(1, 1)
        deployment.condition("Ready", "Starting")
        with pytest.raises(TimeoutError):
            installing.result(1)
        deployment.set_status(pods)
        assert "STATUS: deployed" in installing.result()


def test_orphaning_finishes_whatever_a_revision_holds(deployment):
    text = '<a> & \u2028\u2029 é 😀 \x7f \b \f \x01 \\ " / {{}}'
    # A pod would refuse these numbers, but a revision holds them all the same.
    numbers = [0.5, 1e-5, 1.5e-7, 1e20, 1.5e21, 2**63 - 1]
    engine = UNSCHEDULED | {"env": [{"name": "A", "value": text}]}
    odd = {"podTemplate": {"spec": {"overhead": {"Z": numbers, "é": None, "a": {}}}}}
    deployment.apply(engine=engine, ffn=odd)
    deployment.condition("Ready", "CreateRefused")
    before = {each["metadata"]["uid"] for each in deployment.owned("controllerrevisions")}
    assert len(before) == 2

    deployment.kubectl("delete", "afd", deployment.name, "--cascade=orphan", "--timeout=20s")
    left = deployment.owned("controllerrevisions")
    assert {each["metadata"]["uid"] for each in left} == before
    assert not any("ownerReferences" in each["metadata"] for each in left)
    everything = "controllerrevisions,services,pdb,networkpolicies,secrets"
    deployment.kubectl("delete", everything, f"--selector={LABEL}deployment={deployment.name}")
