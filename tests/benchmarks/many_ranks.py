"""What the link adds to a layer when several ranks share a shard, at DeepSeek-V3's width.

The shard's layer takes the same time for any batch, as an FFN's nearly does.
"""

import contextlib
import statistics

from benchmarks.remote import Remote
from benchmarks.round_trip import Adder, Caller
from support.children import new_host
from support.links import VARIANTS, with_options

WIDTH, LAYER_CYCLES, ROUNDS = 7168, 500_000, 5
# Each path's variant, the rows of a rank, and the numbers of ranks that it is measured with.
PATHS = {
    "direct": ("mailbox-ipc", 128, (1, 4, 8, 12)),
    "direct, 16 rows": ("mailbox-ipc", 16, (1, 4, 8, 12, 32)),
    "nixlDevice": ("mailbox-nixl-device", 128, (1, 4, 8, 12)),
    "nixlHost": ("mailbox-nixl", 128, (1, 4)),
}


def measure():
    return {name: _added_microseconds(*row) for name, row in PATHS.items()}


def _added_microseconds(variant, rows, counts):
    arguments = (with_options(VARIANTS[variant], mailbox_rows=256), new_host(), WIDTH)
    with contextlib.ExitStack() as stack:

        def start(*args, **kwargs):
            return stack.enter_context(contextlib.closing(Remote(*args, **kwargs)))

        shard = start(Adder, *arguments, LAYER_CYCLES)
        callers = [start(Caller, *arguments, rows=rows) for _ in range(max(counts))]
        for remote in (shard, *callers):
            remote.result()
        layer = shard.call("layer_microseconds")
        results = {"layer us": layer}
        for count in counts:
            results[f"added us, {count}"] = _trip_microseconds(callers[:count]) - layer
        # The others have just called, so the shard polls them for another half second. Three
        # rounds fit into that on every path but nixlHost.
        results["added us, 1 among idle ranks"] = _trip_microseconds(callers[:1], 3) - layer
    return results


def _trip_microseconds(callers, rounds=ROUNDS):
    trips = []
    for _ in range(rounds):
        running = [caller.begin("microseconds") for caller in callers]
        trips.append(statistics.mean(caller.result() for caller in running))
    return statistics.median(trips)
