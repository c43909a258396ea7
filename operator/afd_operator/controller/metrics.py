"""The operator's Prometheus metrics."""

from prometheus_client import Counter, Gauge, Histogram

LEADER = Gauge("afd_operator_leader", "1 while this process is the one that acts")
WAITING = Gauge("afd_operator_queue_depth", "Resources that wait for a pass")
LISTED = Gauge("afd_operator_last_list_timestamp_seconds", "When it last listed all its objects")
PASSES = Counter("afd_operator_passes", "Passes over a resource", ["result"])
PASS_SECONDS = Histogram("afd_operator_pass_seconds", "The duration of a pass")
CONDITIONS = Gauge("afd_operator_resources", "Resources for which a condition holds", ["condition"])
