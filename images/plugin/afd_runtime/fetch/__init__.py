"""Gets weights from a hub: a pod's own tensors by byte range, or whole files for a shared volume.

`choice.py` says when a pod fetches by range. `weights.py` then gives vLLM's loader tensors that
hold no data (`lazy.py`). When one is really read, its bytes come from a sparse file that the pod's
processes share (`store.py`), and before that from the hub (`ranges.py`).

`python3 -m afd_runtime.fetch` is the command of the operator's prefetch Job (`prefetch.py`).
"""
