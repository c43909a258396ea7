"""The patches of vLLM's model loaders."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from afd_runtime.vllm_compat import names
from afd_runtime.vllm_compat.patching import original, replacing

Create = Callable[[], Any]


def around_model_creation(
    around: Callable[[Any, Any, Any, Create], Any],
) -> AbstractContextManager[object]:
    """`around` is given the loader, both configurations, and a function that builds the model."""
    takes = ("self", "vllm_config", "model_config", "prefix")
    create = original(names.BaseModelLoader, "create_model", takes)

    def create_model(loader: Any, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        return around(
            loader,
            vllm_config,
            model_config,
            lambda: create(loader, vllm_config, model_config, prefix),
        )

    return replacing(names.BaseModelLoader, "create_model", create_model)


def watch_folder(loader: Any, note: Callable[[Path], None]) -> None:
    """Tells `note` where the loader found the weights. Some loaders, as `dummy`, look for none."""
    find_files = getattr(loader, "_prepare_weights", None)
    if find_files is None:
        return

    def find_and_note(*args: Any, **kwargs: Any) -> object:
        found = find_files(*args, **kwargs)
        # One loader gives the folder first, and another a list of files.
        first = Path(str(found[0]))
        note(first if first.is_dir() else first.parent)
        return found

    loader._prepare_weights = find_and_note
