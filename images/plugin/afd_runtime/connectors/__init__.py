"""The ways to carry rows over a link. `base` defines both ends, and `registry` lists them all.

This file imports nothing, since NIXL's process runs a module below it and must start without torch.
"""
