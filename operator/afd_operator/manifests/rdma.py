"""What `engine.rdma` adds to a pod."""

from afd_operator.api import names
from afd_operator.api.merge import merge_pod
from afd_operator.api.names import Json
from afd_operator.api.spec import Spec

# A NIC can reach only pinned pages, and without this a process may pin just a few megabytes.
_PIN_MEMORY = "IPC_LOCK"


def with_rdma(template: Json, spec: Spec) -> Json:
    """It comes after the user's settings, so their count of devices and capabilities stay."""
    if not (rdma := spec.engine.rdma):
        return template
    engine = template["spec"]["containers"][0]
    resources = engine.get("resources", {})
    asked = resources.get("requests", {}) | resources.get("limits", {})
    count = {rdma.resource_name: asked.get(rdma.resource_name, "1")}
    kept = [each for each in _added_capabilities(engine) if each != _PIN_MEMORY]
    settings = {
        "name": names.ENGINE_CONTAINER,
        "resources": {"requests": count, "limits": count},
        "securityContext": {"capabilities": {"add": [*kept, _PIN_MEMORY]}},
    }
    # The pod itself says what was expected of it, so that an update judges old pods by old specs.
    expected = {} if spec.connector.options.transport == "nixl" else {names.RDMA_ANNOTATION: "true"}
    return merge_pod(
        template, {"metadata": {"annotations": expected}, "spec": {"containers": [settings]}}
    )


def _added_capabilities(container: Json) -> list[object]:
    match container:
        case {"securityContext": {"capabilities": {"add": [*added]}}}:
            return added
    return []
