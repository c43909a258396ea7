"""vLLM's entry point. Without an `afd` key in --additional-config it changes nothing."""

from collections.abc import Callable
from typing import Any

from afd_runtime.config import AFDConfig, ConfigError
from afd_runtime.log import logger
from afd_runtime.vllm_compat import releases
from afd_runtime.vllm_compat.engine_args import around_engine_config


def register() -> None:
    try:
        around_engine_config(_configure_role)
    except (ConfigError, ImportError) as error:
        # vLLM loads every plugin, so raising would also stop servers that want no split.
        logger.warning("The AFD plugin is off, and an afd key will be ignored: %s", error)


def _configure_role(engine_args: Any, create: Callable[[], Any]) -> Any:
    config = AFDConfig.find(engine_args.additional_config)
    if config is None:
        return create()
    releases.installed()
    from afd_runtime.engine_config import adjust_arguments, adjust_config

    adjust_arguments(engine_args, config)
    vllm_config = create()
    adjust_config(vllm_config, config)
    return vllm_config
