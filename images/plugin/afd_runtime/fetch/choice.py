"""Whether a process fetches byte ranges, or leaves it to vLLM to download whole files.

Whole files are right for a cache that outlives the pod, since other pods and programs can use them.
The operator points the hub cache at `model.volume` if there is one. Otherwise the cache stays in
the pod's home, an emptyDir. So the cache's place tells the two apart, with no setting in the pod.
"""

import os
from pathlib import Path

from huggingface_hub import constants

from afd_runtime.config import ConfigError

VARIABLE = "AFD_FETCH"
POD_HOME = Path("/home/afd")


def folder_for_ranges(model: str, download_dir: str | None) -> Path | None:
    """Where to keep the ranges of this model, or None if it is not to be fetched by range."""
    choice = os.environ.get(VARIABLE) or "auto"
    if choice not in ("auto", "ranges", "files"):
        raise ConfigError(f"{VARIABLE} is {choice!r}; use auto, ranges or files")
    cache = Path(download_dir or constants.HF_HUB_CACHE).expanduser()
    if choice == "files" or (choice == "auto" and not _is_lost_with_the_pod(cache)):
        return None
    if Path(model).exists() or constants.HF_HUB_OFFLINE:
        return None
    name = model.replace("/", "--")
    if any((cache / f"models--{name}").glob("snapshots/*/*.safetensors")):
        return None
    # The hub's library looks only in folders named models--*, so it never meets a partial file.
    return cache / ".afd-ranges" / name


def _is_lost_with_the_pod(cache: Path) -> bool:
    if not cache.is_relative_to(POD_HOME):
        return False
    # A podTemplate may mount a volume at the cache's usual place.
    below_home = (POD_HOME / part for part in cache.relative_to(POD_HOME).parents[:-1])
    return not any(map(os.path.ismount, (cache, *below_home)))
