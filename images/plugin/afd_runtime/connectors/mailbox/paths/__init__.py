"""The ways for a shard to reach attention's boxes: `table` lists them, and each has a file."""
