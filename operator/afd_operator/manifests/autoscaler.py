"""The HorizontalPodAutoscaler, or KEDA's ScaledObject, that moves a resource's /scale."""

from afd_operator.api import names
from afd_operator.api.autoscaling import METRICS, Autoscaling
from afd_operator.api.names import Json
from afd_operator.api.resource import Metadata
from afd_operator.manifests.metadata import GROUP_ID_LENGTH, child_metadata, child_name


def autoscaler(owner: Metadata, settings: Autoscaling) -> Json:
    target = settings.wanted_average
    if settings.provider == "hpa":
        api_version, kind = "autoscaling/v2", "HorizontalPodAutoscaler"
        spec = _hpa(settings, target)
    else:
        api_version, kind = "keda.sh/v1alpha1", "ScaledObject"
        spec = _scaled_object(owner, settings, target)
    scaled = {"apiVersion": names.API_VERSION, "kind": names.KIND, "name": owner.name}
    return {
        "apiVersion": api_version,
        "kind": kind,
        "metadata": child_metadata(owner, owner.name),
        "spec": {"scaleTargetRef": scaled, **spec},
    }


def _hpa(settings: Autoscaling, target: float) -> Json:
    metric = {
        "metric": {"name": METRICS[settings.metric].series},
        "target": {"type": "AverageValue", "averageValue": _quantity(target)},
    }
    return {
        "minReplicas": settings.min_replicas,
        "maxReplicas": settings.max_replicas,
        "metrics": [{"type": "Pods", "pods": metric}],
        **_behavior(settings),
    }


def _scaled_object(owner: Metadata, settings: Autoscaling, target: float) -> Json:
    triggers = [each.written() | {"metadata": each.metadata} for each in settings.triggers]
    if settings.prometheus_address:
        metric = METRICS[settings.metric]
        series = f'{metric.series}{{namespace="{owner.namespace}",pod=~"{_server_names(owner)}"}}'
        metadata = {
            "serverAddress": settings.prometheus_address,
            "query": f"sum({metric.over_ranks} by (pod) ({series}))",
            "threshold": str(target),
        }
        triggers.append({"type": "prometheus", "metricType": "AverageValue", "metadata": metadata})
    # KEDA's own name for its HPA would be too long for some resources.
    hpa = {"name": child_name(owner, "keda"), **_behavior(settings)}
    return {
        "minReplicaCount": settings.min_replicas,
        "maxReplicaCount": settings.max_replicas,
        "advanced": {"horizontalPodAutoscalerConfig": hpa},
        "triggers": triggers,
    }


def _behavior(settings: Autoscaling) -> Json:
    return {"behavior": settings.behavior} if settings.behavior else {}


def _server_names(owner: Metadata) -> str:
    """A pattern for the pods that serve HTTP. Not every scrape job keeps a pod's labels."""
    group = "." * GROUP_ID_LENGTH
    return f"{child_name(owner, 'attention', group)}|{child_name(owner, 'attention', group, '0')}"


def _quantity(number: float) -> str:
    """As the API server writes it back, so that it does not look changed."""
    value, units = round(number * 1000), ["m", "", "k", "M"]
    while value % 1000 == 0 and units[1:]:
        value, units = value // 1000, units[1:]
    return f"{value}{units[0]}"
