"""vLLM's entry point. Without one of our keys in --additional-config it changes nothing."""

from collections.abc import Callable
from typing import Any

from afd_runtime.config import CPU_KERNELS_KEY, AFDConfig, ConfigError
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
    settings = engine_args.additional_config
    config = AFDConfig.find(settings)
    if config is None and not (isinstance(settings, dict) and CPU_KERNELS_KEY in settings):
        return create()
    releases.installed()
    if config is None:
        from afd_runtime.platforms.cpu import unsplit

        return unsplit.configure(engine_args, create)
    from afd_runtime.engine_config import adjust_arguments, adjust_config

    adjust_arguments(engine_args, config)
    vllm_config = create()
    adjust_config(vllm_config, config)
    return vllm_config
