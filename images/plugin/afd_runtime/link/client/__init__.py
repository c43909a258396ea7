"""Attention's side of links: `discovery` finds the shards, and `routes` chooses among them."""
