"""The patch through which the plugin sees every engine's configuration being made."""

import functools
from collections.abc import Callable
from typing import Any

from afd_runtime.vllm_compat.patching import original, replace


def around_engine_config(around: Callable[[Any, Callable[[], Any]], Any]) -> None:
    """`around` is given the arguments, and a function that makes vLLM's configuration of them."""
    from vllm.engine.arg_utils import EngineArgs

    create = original(EngineArgs, "create_engine_config")
    if hasattr(create, "afd"):
        return

    @functools.wraps(create)
    def create_engine_config(engine_args: Any, *args: Any, **kwargs: Any) -> Any:
        return around(engine_args, lambda: create(engine_args, *args, **kwargs))

    vars(create_engine_config)["afd"] = True
    replace(EngineArgs, "create_engine_config", create_engine_config)
