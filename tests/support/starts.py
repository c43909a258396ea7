"""A role's start, only as far as a test needs it. Each runs in a child process."""

import io
import logging
from unittest.mock import patch

from afd_runtime.config import ConfigError
from afd_runtime.log import logger
from support.children import new_host
from support.engines import ATTENTION, ENGINE, shard_config
from support.http_client import request
from support.polling import eventually


def configure(model, given, **engine):
    from vllm.engine.arg_utils import EngineArgs

    args = EngineArgs(model=str(model), additional_config=given, **ENGINE | engine)
    config = args.create_engine_config()
    return {
        "given": given,
        "additional_config": config.additional_config,
        "worker": config.parallel_config.worker_cls,
        "model": config.model_config.hf_config.to_dict(),
    }


def configure_as_if_with_triton(model, given, **engine):
    """Left to itself, vLLM 0.35 refuses an x86 CPU that has no Triton."""
    with patch("vllm.triton_utils.HAS_TRITON", True):
        return configure(model, given, **engine)


def configure_each(model, role, settings):
    errors = []
    for engine in settings:
        try:
            configure(model, {"afd": {"role": role, "host": "ffn"}}, **engine)
            errors.append("accepted")
        except ConfigError as error:
            errors.append(str(error))
    return errors


def identity_of_shard(name, cache):
    """The identity of a shard that loads a model from the cache after the hub answered 429."""
    from huggingface_hub import constants
    from vllm.config import model
    from vllm.engine import arg_utils

    constants.HF_HUB_CACHE = str(cache)
    # Imitate vLLM online: it ignores that error, and keeps the names of the branch and the model.
    # Offline, as the tests are, it would replace the model's name with the cache's folder.
    model.resolve_revision = lambda _name, revision, _token: revision
    arg_utils.get_model_path = lambda name, _revision: name
    return _identity(name)


def load_first_shard(model, afd, prepare=None, **engine):
    """Returns the runtime's log."""
    from vllm.config import set_current_vllm_config

    from afd_runtime.ffn.shard import load_shard

    if prepare:
        prepare()
    vllm_config, config = shard_config(model, afd, **engine)
    log = io.StringIO()
    logger.addHandler(logging.StreamHandler(log))
    with set_current_vllm_config(vllm_config):
        load_shard(vllm_config, config, 0)
    return log.getvalue()


def read_back_from_a_shards_store(model, value):
    from torch.distributed.distributed_c10d import _get_default_store

    load_first_shard(model, {})
    _get_default_store().set("key", value)
    return _get_default_store().get("key")


def in_turn(*steps):
    for step in steps:
        step()


def identity_in_pod(enter, name, **engine):
    enter()
    return _identity(name, **engine)


def _identity(name, **engine):
    from vllm.config import set_current_vllm_config

    from afd_runtime.ffn.shard import load_shard

    vllm_config, config = shard_config(name, {}, **engine)
    with set_current_vllm_config(vllm_config):
        identity = load_shard(vllm_config, config, 0).end.identity
    return identity.fingerprint, identity.digests


def link_trouble(model, host, **engine):
    """What attention's readiness probe says once a shard has refused it."""
    from vllm import LLM

    afd = {"role": "attention", "host": host, "bind_host": new_host()}
    _alive = LLM(str(model), additional_config={"afd": afd}, **ENGINE | ATTENTION | engine)
    url = f"http://{afd['bind_host']}:7099"
    eventually(lambda: "refused" in request(url, "/readyz")[1], 120)
    status, reason = request(url, "/readyz")
    assert (status, request(url, "/healthz")[0]) == (503, 200)
    return reason
