"""A shard's side of links: the listener, the checks on each call, and the calls that wait."""
