"""The ways for a shard to reach a box."""
