"""Real engines and shards with dummy weights, as objects for `Remote`."""

import dataclasses
import itertools
import os
import statistics
import time
from unittest import mock

import torch

from afd_runtime.ffn.scheduler import Policy
from afd_runtime.ffn.server import ShardServer
from afd_runtime.graphs import Replays
from afd_runtime.metrics import ShardMetrics
from afd_runtime.net import listen
from afd_runtime.threads import spawn
from support.engines import shard_config
from support.links import eventually, sample

COMMON = {"dtype": "bfloat16", "load_format": "dummy", "skip_tokenizer_init": True}


def _memory(model):
    from afd_runtime.split.model import parameter_bytes

    reserved = torch.cuda.memory_reserved()
    return {"weights GiB": parameter_bytes(model) / 2**30, "reserved GiB": reserved / 2**30}


class Engine:
    """Unsplit if there is no `afd`."""

    def __init__(self, model, afd, batches, context, cache_bytes, **arguments):
        from vllm import LLM

        self._llm = LLM(
            model,
            additional_config={"afd": {"role": "attention", **afd}} if afd else {},
            max_num_seqs=max(batches),
            max_model_len=context,
            kv_cache_memory_bytes=int(cache_bytes),
            gpu_memory_utilization=0.01,
            enable_prefix_caching=False,
            compilation_config={"cudagraph_capture_sizes": sorted(batches)},
            **COMMON | arguments,
        )
        self._engine = self._llm.llm_engine
        (self._worker,) = self._llm.collective_rpc(lambda wrapper: wrapper.worker)
        self._names = map(str, itertools.count())

    def linked(self):
        routes = self._worker.afd_exchange.routes
        return str(eventually(lambda: routes[0].link, 120).channels[0])

    def endpoint(self):
        return dataclasses.replace(self._worker.afd_exchange._end, device=torch.device("cpu"))

    def memory(self):
        return _memory(self._worker.get_model())

    def generate(self, batch, tokens_in, tokens_out):
        began = time.perf_counter()
        self._add(batch, tokens_in, tokens_out)
        times, finished = [began], []
        while self._engine.has_unfinished_requests():
            finished += [output for output in self._engine.step() if output.finished]
            times.append(time.perf_counter())
        assert [len(output.outputs[0].token_ids) for output in finished] == [tokens_out] * batch
        steps = [after - before for before, after in itertools.pairwise(times)]
        return {
            "tokens/s": batch * tokens_out / (times[-1] - began),
            "ms/token": 1e3 * statistics.median(steps[-tokens_out:]),
            "longest ms": 1e3 * max(steps[len(steps) // 20 :]),
        }

    def decode_milliseconds(self, batch, context, linked=(False,), steps=20):
        """A decode step's time: alone, where calls give zeros at once, or with the shard."""
        self._worker.afd_serving = False
        names = self._add(batch, context, self._engine.model_config.max_model_len - context)
        waiting = set(names)
        while waiting:
            waiting -= {output.request_id for output in self._engine.step()}
        results = []
        for self._worker.afd_serving in linked:
            times = []
            for _ in range(steps + 4):
                outputs = self._engine.step()
                times.append(time.perf_counter())
            assert len(outputs) == batch, "the cache is too small for the batch"
            results.append(1e3 * (times[-1] - times[3]) / steps)
        self._engine.abort_request(names)
        self._engine.step()
        self._worker.afd_serving = True
        return results

    def _add(self, batch, tokens_in, tokens_out):
        from vllm import SamplingParams

        sampling = SamplingParams(
            temperature=0, max_tokens=tokens_out, ignore_eos=True, detokenize=False
        )
        names = [next(self._names) for _ in range(batch)]
        for name in names:
            generator = torch.Generator().manual_seed(int(name))
            prompt = torch.randint(2, 50000, (tokens_in,), generator=generator).tolist()
            self._engine.add_request(name, {"prompt_token_ids": prompt}, sampling)
        return names


class Shard:
    def __init__(self, model, afd, host, **arguments):
        from vllm.config import set_current_vllm_config

        from afd_runtime.ffn.shard import load_shard

        vllm_config, config = shard_config(model, afd, **COMMON | arguments)
        self._configured = set_current_vllm_config(vllm_config)
        self._configured.__enter__()
        self._shard = load_shard(vllm_config, config, 0)
        self._host, self._metrics, self._thread = host, ShardMetrics(), None
        self.serve("auto")

    def serve(self, transport, environment=()):
        """Linked engines fail over to the new server, as they would to another pod."""
        from msgspec.structs import replace

        if self._thread:
            self._server.drain(0)
            self._thread.join()
        shard, config = self._shard, self._shard.end.config
        config = replace(config, options=replace(config.options, transport=transport))
        end = dataclasses.replace(shard.end, config=config)
        listener = eventually(self._listen)
        with mock.patch.dict(os.environ, environment):
            self._server = ShardServer(
                listener, 0, end, shard.model, shard.policy, self._metrics, shard.use_graphs
            )
        self._thread = spawn("shard", self._server.run)

    def _listen(self):
        try:
            return listen(self._host, 7100)
        except OSError:
            return None  # The last server has yet to let go.

    def memory(self):
        return _memory(self._shard.model)

    def counts(self):
        names = ("busy_seconds_total", "batch_rows_sum", "batch_rows_count", "links")
        return {name: sample(self._metrics, f"ffn_{name}") for name in names}

    def step_milliseconds(self, sizes):
        """All layers back to back, on random rows, with no client."""
        end, model = self._shard.end, self._shard.model
        hidden = end.plan.layout.empty_answer(max(sizes), end.device).normal_()

        def launch(_, rows):
            for layer in end.plan.layers_of(0):
                model(layer, hidden[:rows].clone().view(torch.uint8))

        replays, results = Replays(launch, [0], sizes, self._shard.use_graphs), {}
        for rows in sizes:
            seconds = []
            for _ in range(5):
                began = time.perf_counter()
                replays.run(0, rows)
                torch.cuda.synchronize()
                seconds.append(time.perf_counter() - began)
            results[rows] = 1e3 * statistics.median(seconds)
        return results


class WaitingShard:
    """Takes a set time for each row and leaves the GPU alone, as a shard on another would."""

    def __init__(self, attention_end, host):
        from msgspec.structs import replace

        end = dataclasses.replace(attention_end, config=replace(attention_end.config, role="ffn"))
        zeros = end.plan.layout.empty_answer(8192, "cpu").zero_()
        self._row_seconds = 0

        def wait(_layer, rows):
            until = time.perf_counter() + len(rows) * self._row_seconds
            while time.perf_counter() < until:
                server._intake._poll_hot()  # As a real shard does while its GPU computes.
            return zeros[: len(rows)]

        policy = Policy(True, 0.05, 1024, 8192)
        server = ShardServer(listen(host, 7100), 0, end, wait, policy, ShardMetrics())
        spawn("shard", server.run)

    def take(self, row_seconds):
        self._row_seconds = row_seconds
