"""A batch as a list of copies, which the shard's loop hands to its device."""

Move = tuple[int, int, int, int, int, int]
"""Rows; where they are; where their answer goes; the echo's address, or 0; the flag's; the word.

With no flag, NIXL will carry the answer, and each of its rows gets a check value.
A plain tuple, since making it lies between seeing a call and starting on it.
"""
MAX_MOVES = 63
