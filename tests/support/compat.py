"""Probes of the names and patches in `vllm_compat`. Each runs in a child process."""

import functools
import pickle
from types import SimpleNamespace

from afd_runtime.config import AFDConfig
from afd_runtime.vllm_compat import names, releases
from support.engines import shard_config

ATTENTION = {"role": "attention", "host": "127.0.0.1"}


def missing_names():
    missing = {}
    for name in names.MODULES:
        try:
            getattr(names, name)
        except (ImportError, AttributeError, KeyError) as error:
            missing[name] = repr(error)
    return missing


def halves(model, steps, **engine):
    """How many microbatches vLLM's GPU runner makes of each step, at two tensor-parallel ranks."""
    from vllm.config import ParallelConfig
    from vllm.v1.worker.gpu import model_runner
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

    from afd_runtime.platforms.cuda import Cuda
    from afd_runtime.vllm_compat import microbatches

    args = names.AsyncEngineArgs(str(model), **engine)
    config = AFDConfig.from_mapping(ATTENTION | {"connector": "mailbox", "microbatches": 2})
    Cuda().adjust_arguments(args, config)
    schedule = {name: value for name, value in vars(args).items() if name == "dbo_schedule"}
    parallel = ParallelConfig(tensor_parallel_size=2, enable_dbo=True, **schedule)
    counted = []
    microbatches.install(parallel, lambda: counted.append(1))

    # vLLM's own choice of a graph, with none captured.
    graphs = SimpleNamespace(_graphs_captured=False, _resolve_effective_loras=lambda count: count)
    graphs.dispatch = functools.partial(CudaGraphManager.dispatch, graphs)
    batches = [
        model_runner.dispatch_cg_and_sync_dp(
            *(graphs, tokens, tokens, 1, 1, 0),
            need_eager=profiling,
            parallel_config=parallel,
            allow_ubatching=True,
            uniform_decode=True,
        )[0]
        for tokens, profiling in steps
    ]
    return [batch.num_ubatches for batch in batches], len(counted)


def pickled_config(model):
    return pickle.dumps(shard_config(model, ATTENTION)[0])


def check_again(pickled):
    """What a spawned engine does with its configuration, before it loads any plugin."""
    config = pickle.loads(pickled)
    config.__post_init__()
    return config.additional_config["afd"]


def start_ascend_on(model, release):
    from afd_runtime.platforms.ascend import Ascend

    releases.installed = lambda: release
    Ascend().adjust_arguments(names.AsyncEngineArgs(str(model)), AFDConfig.from_mapping(ATTENTION))
