"""A shard's steps on a CPU. device.py does the same with kernels."""

import ctypes
from collections.abc import Callable

from afd_runtime.connectors.base import Work
from afd_runtime.connectors.mailbox.checks import HostLane
from afd_runtime.connectors.mailbox.shard.moves import Move
from afd_runtime.link.protocol.rows import RowLayout


class HostMover:
    def __init__(self, layout: RowLayout, work: Work) -> None:
        self._layout = layout
        self._compute = work.compute

    def run(self, layer: int, moves: list[Move], meanwhile: Callable[[], None]) -> list[int]:
        counts = [move[0] for move in moves]
        rows = self._layout.empty_rows(sum(counts), "cpu")
        faulty = []
        for index, own in enumerate(rows.split_with_sizes(counts)):
            ctypes.memmove(own.data_ptr(), moves[index][1], own.numel())
            if self._layout.fault(own):
                faulty.append(index)
                own.zero_()
        output = self._compute(layer, rows)
        for index, part in enumerate(output.split_with_sizes(counts)):
            _, _, target, echo, flag, word = moves[index]
            lane = HostLane(self._layout, len(part))
            lane.rows.copy_(part)
            if not flag:
                lane.seal(word)
            lane.store(target)
            if echo and index not in faulty:
                ctypes.c_int64.from_address(flag).value = 1
                ctypes.c_int64.from_address(echo).value = word
        return faulty
