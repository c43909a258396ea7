"""The command of a colocated pod beside unsplit `vllm serve`, both asked through OpenAI's API."""

import json
import statistics
import time

import torch

from support.servers import AfdRun, Unsplit

BATCHES = (1, 32, 256)
TOKENS_IN, TOKENS_OUT, ROUNDS = 64, 128, 3
ARGUMENTS = [
    *("--dtype", "bfloat16", "--load-format", "dummy", "--skip-tokenizer-init"),
    *("--max-model-len", "8448", "--max-num-seqs", "256", "--max-num-batched-tokens", "8192"),
    *("--kv-cache-memory-bytes", str(2 * 2**30), "--gpu-memory-utilization", "0.01"),
    "--no-enable-prefix-caching",
    *("--compilation-config", json.dumps({"cudagraph_capture_sizes": [1, 16, 32, 64, 128, 256]})),
]


def start(stack, model, folder):
    spec = {"model": {"name": model}, "topology": {"colocate": True}, "engine": {"args": ARGUMENTS}}
    return {
        "unsplit": stack.enter_context(Unsplit(model, ARGUMENTS, folder / "unsplit")),
        "colocated": stack.enter_context(AfdRun(spec, folder / "colocated")),
    }


def measure(servers):
    for server in servers.values():
        server.wait()
    assert "by mailbox over direct" in servers["colocated"].log("m-attention-0")
    results = {}
    for batch in BATCHES:
        seeded = torch.Generator().manual_seed(batch)
        prompts = torch.randint(2, 50000, (batch, TOKENS_IN), generator=seeded).tolist()
        rates = {name: [] for name in servers}
        for server in servers.values():
            server.complete(prompts, 4)
        for _ in range(ROUNDS):
            for name, server in servers.items():
                rates[name].append(_tokens_a_second(server, prompts))
        medians = {name: statistics.median(seen) for name, seen in rates.items()}
        ratio = medians["colocated"] / medians["unsplit"]
        results[f"{batch} x {TOKENS_IN}"] = medians | {"of unsplit": ratio}
    return results


def _tokens_a_second(server, prompts):
    began = time.perf_counter()
    answers = server.complete(prompts, TOKENS_OUT)
    seconds = time.perf_counter() - began
    assert [len(tokens) for _, tokens, _ in answers] == [TOKENS_OUT] * len(prompts)
    return len(prompts) * TOKENS_OUT / seconds
