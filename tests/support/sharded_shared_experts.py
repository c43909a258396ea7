"""A planted fault for sequence parallelism. Load it with --worker-extension-cls."""

from support.faults import shard_shared_experts_unchecked

shard_shared_experts_unchecked()


class Extension:
    pass
