"""The AFDDeployment that runs an estimate."""

import re

from afd_operator.api.accelerators import ASCEND_PRODUCTS
from afd_operator.api.names import GROUP, KIND, Json
from afd_operator.sizing.layouts import SHARD_ROWS, Split
from afd_operator.sizing.profile import Device
from afd_operator.sizing.search import Estimate, Question


def name_for(model: str) -> str:
    words = re.findall("[a-z0-9]+", model.rstrip("/").rpartition("/")[2].lower())
    name = "-".join(words if words and words[0][0].isalpha() else ["model", *words])
    return name[:40].rstrip("-")


def colocates(layout: Split) -> bool:
    """Pods get CUDA IPC only within one pod, which holds one server and one set."""
    return layout.link.transport == "ipc" and layout.servers == 1


def deployment(question: Question, estimate: Estimate[Split], name: str, model: Json) -> Json:
    """`model` is `spec.model`, but for the length."""
    layout = estimate.layout
    connector: Json = {"async": layout.is_async, "microbatches": layout.microbatches}
    if layout.link.transport in ("ipc", "nixl-device"):
        # Else a link could fall back to a slower path, and miss the estimate.
        connector["options"] = {"transport": layout.link.transport}
    ffn_args = ["--max-num-batched-tokens", str(SHARD_ROWS)]
    is_mixed = layout.attention.name != layout.ffn.name
    return {
        "apiVersion": f"{GROUP}/v1alpha1",
        "kind": KIND,
        "metadata": {"name": name},
        "spec": {
            "replicas": estimate.copies * layout.servers,
            "accelerator": layout.attention.limits.accelerator,
            "model": model | {"maxLength": question.max_length},
            "topology": {
                "attention": {"tensorParallel": layout.tensor_ranks},
                "ffn": {
                    "expertParallel": layout.expert_shards,
                    "tensorParallel": layout.tensor_shards,
                    "pods": _fewest_pods(layout.shards, layout.ffn.limits.devices_on_a_node),
                },
                **({"colocate": True} if colocates(layout) else {"serversPerSet": layout.servers}),
            },
            "connector": connector,
            "attention": {"args": estimate.engine_args, **_placement(layout.attention, is_mixed)},
            "ffn": {"args": ffn_args, **_placement(layout.ffn, is_mixed)},
        },
    }


def _fewest_pods(shards: int, on_a_node: int) -> int:
    return shards // max(size for size in range(1, on_a_node + 1) if shards % size == 0)


def _placement(device: Device, is_mixed: bool) -> Json:
    settings: Json = {}
    if device.limits.accelerator == "ascend" and device.name in ASCEND_PRODUCTS:
        settings["device"] = {"product": device.name}
    if is_mixed and device.limits.node_selector:
        settings["podTemplate"] = {"spec": {"nodeSelector": dict(device.limits.node_selector)}}
    return settings
