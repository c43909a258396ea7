"""What the two NIXL paths share. This file imports nothing, so `target` starts without torch."""
