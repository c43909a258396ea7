"""The Prometheus metrics of one attention rank or one shard."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

SECONDS = (1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30)
ROWS = tuple(2**power for power in range(15))
CLIENTS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)


class _Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.parameter_bytes = self._gauge("parameter_bytes", "Bytes of weights in this process.")

    def _gauge(self, name: str, text: str, *labels: str) -> Gauge:
        return Gauge(name, text, labels, namespace="afd", registry=self.registry)

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(name, text, labels, namespace="afd", registry=self.registry)

    def _histogram(self, name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(name, text, namespace="afd", registry=self.registry, buckets=buckets)


class AttentionMetrics(_Metrics):
    def __init__(self) -> None:
        super().__init__()
        self.call_seconds = self._histogram(
            "attention_call_seconds", "From sending a layer's rows to the last answer.", SECONDS
        )
        self.sent_rows = self._counter("attention_sent_rows", "Rows sent to shards.")
        self.sent_bytes = self._counter("attention_sent_bytes", "Bytes of rows sent to shards.")
        self.resends = self._counter("attention_resends", "Unanswered calls that were sent again.")
        self.halved_steps = self._counter(
            "attention_halved_steps", "Steps that ran as two microbatches."
        )
        self.link_up = self._gauge("attention_link_up", "1 while the shard is linked.", "shard")
        self.link_path = self._gauge(
            "attention_link_path", "1 for the path that a mailbox link takes.", "shard", "path"
        )
        self.candidates = self._gauge(
            "attention_link_candidates", "Sets in which this shard answers heartbeats.", "shard"
        )


class ShardMetrics(_Metrics):
    def __init__(self) -> None:
        super().__init__()
        self.call_seconds = self._histogram(
            "ffn_call_seconds", "From a call's arrival to its result, waiting included.", SECONDS
        )
        self.batch_rows = self._histogram("ffn_batch_rows", "Rows in a batch.", ROWS)
        self.batch_clients = self._histogram("ffn_batch_clients", "Calls in a batch.", CLIENTS)
        self.busy_seconds = self._counter(
            "ffn_busy_seconds", "Time spent on batches; its rate is the busy fraction."
        )
        self.links = self._gauge("ffn_links", "Attention ranks that send their calls here.")
        self.refusals = self._counter("ffn_refusals", "Connections that were refused.", "cause")
