"""One scrape of a server's or an FFN pod's /metrics, cut down to what scaling reads."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

# A server's page has hundreds of histogram buckets, and parsing is slow.
_WANTED = (
    *("vllm:num_requests_running{", "vllm:num_requests_waiting{", "vllm:kv_cache_usage_perc{"),
    *("vllm:generation_tokens_total{", "afd_ffn_call_seconds_sum{", "afd_ffn_links{"),
    *("vllm:inter_token_latency_seconds_sum{", "vllm:inter_token_latency_seconds_count{"),
    *("afd_attention_call_seconds_sum{", "afd_attention_call_seconds_count{"),
    *("afd_ffn_busy_seconds_total{", "afd_ffn_sized_"),
    *("afd_ffn_batch_rows_sum{", "afd_ffn_batch_rows_count{", "afd_ffn_batch_clients_sum{"),
)


@dataclass(frozen=True)
class Reading:
    # In seconds, on any steady clock.
    at: float
    # By the metric's name: the sum over the pod's ranks, and how many of them there are.
    sums: dict[str, float]
    ranks: dict[str, int]
    # By the metric's name and then by its `up_to` label: the sum over the pod's shards.
    by_size: dict[str, dict[str, float]]

    @classmethod
    def parse(cls, text: str, at: float) -> "Reading":
        """Raises ValueError if the text is malformed."""
        sums: defaultdict[str, float] = defaultdict(float)
        ranks = Counter[str]()
        by_size: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
        lines = "\n".join(line for line in text.splitlines() if line.startswith(_WANTED))
        for family in text_string_to_metric_families(lines):
            for sample in family.samples:
                if not 0 <= sample.value < 1e30:
                    raise ValueError(f"{sample.name} is {sample.value}")
                if size := sample.labels.get("up_to"):
                    by_size[sample.name][size] += sample.value
                else:
                    sums[sample.name] += sample.value
                    ranks[sample.name] += 1
        return cls(at, dict(sums), dict(ranks), {k: dict(v) for k, v in by_size.items()})
