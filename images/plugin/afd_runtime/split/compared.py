"""Written by tests/census."""

COMPARED: frozenset[str] = frozenset()
