"""Records what a released operator stores in a real API server, for test_upgrade.py.

    mkdir /tmp/release && git archive 66c93a6 operator crds charts | tar x -C /tmp/release
    PYTHONPATH=tests python tests/operator/data/released/record.py /tmp/release

Each file has one object a line. Only `managedFields` and `resourceVersion` are left out.
"""

import json
import os
import sys
from pathlib import Path

from afd_operator.kube import kinds
from support import operated
from support.operated import NAMESPACE, UNSCHEDULED

WEIGHTS = {"args": ["-q", "fp8", "--hf-overrides.a=1", "--hf-overrides.b=2"]}
# The name, the numbers of attention and FFN pods, the spec, and an edit that is left under way.
CASES = [
    ("plain", 2, 1, {"replicas": 2}, None),
    ("short-flags", 1, 1, {"attention": WEIGHTS, "ffn": WEIGHTS}, None),
    (
        "several-pods",
        2,
        2,
        {
            "topology": {
                "attention": {"dataParallel": 2, "pods": 2},
                "ffn": {"expertParallel": 2, "pods": 2},
            }
        },
        None,
    ),
    (
        "upstream",
        1,
        1,
        {"connector": {"name": "P2pNcclAFDConnector"}, "engine": UNSCHEDULED | {"image": "theirs"}},
        None,
    ),
    ("paused", 1, 1, {}, {"rollout": {"paused": True}, "ffn": {"image": "next"}}),
]


def stored(plane, deployment):
    yield deployment.get()
    selector = f"labelSelector={operated.LABEL}deployment={deployment.name}"
    for kind in (kinds.SECRET, *(each for each in kinds.REQUIRED if each != kinds.DEPLOYMENT)):
        for item in plane.call("GET", f"{kind.path(NAMESPACE)}?{selector}")["items"]:
            yield {"apiVersion": kind.api_version, "kind": kind.name} | item


def main(release):
    operated.ROOT = release
    os.environ["PYTHONPATH"] = str(release / "operator")
    with operated.control_plane_with_crd() as plane:
        kubeconfig = operated.confined_kubeconfig(plane, plane.folder)
        with operated.Operator(kubeconfig, plane.folder / "operator.log"):
            for name, attention, ffn, spec, edit in CASES:
                deployment = operated.Deployment(plane, name)
                deployment.apply(**spec)
                deployment.set_status(deployment.expect(attention, ffn))
                deployment.condition("Ready", "AsDeclared")
                if edit:
                    deployment.edit(**edit)
                    deployment.condition("Ready", "Paused")
                with Path(__file__).with_name(f"{name}.jsonl").open("w") as file:
                    for each in stored(plane, deployment):
                        each["metadata"].pop("managedFields", None)
                        del each["metadata"]["resourceVersion"]
                        print(json.dumps(each), file=file)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
