"""The NetworkPolicy that keeps strangers off the ports through which the pods work together."""

from afd_operator.api import names
from afd_operator.api.names import Json
from afd_operator.api.resource import Metadata
from afd_operator.manifests.metadata import child_metadata, child_name


def network_policy(owner: Metadata, *, colocated: bool) -> Json:
    own = {"matchLabels": {names.DEPLOYMENT_LABEL: owner.name}}
    ports = [names.HTTP_PORT, names.STATUS_PORT, *([names.FFN_STATUS_PORT] if colocated else [])]
    public = [{"protocol": "TCP", "port": port} for port in ports]
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": child_metadata(owner, child_name(owner, "links")),
        "spec": {
            "podSelector": own,
            "policyTypes": ["Ingress"],
            # Collectives and NIXL listen on ports that the kernel picks.
            "ingress": [{"from": [{"podSelector": own}]}, {"ports": public}],
        },
    }
