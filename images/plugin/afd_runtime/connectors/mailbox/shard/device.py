"""A shard's steps on a GPU. They only launch kernels, so a CUDA graph can record them."""

import struct
from collections.abc import Callable, Sequence

import torch
import triton

from afd_runtime.connectors.base import Endpoint, Work
from afd_runtime.connectors.mailbox import checks, format
from afd_runtime.connectors.mailbox.kernels import shard as shard_kernels
from afd_runtime.connectors.mailbox.memory import HostMemory
from afd_runtime.connectors.mailbox.shard.moves import Move
from afd_runtime.graphs import Replays, buckets

CHECK_SPINS = 2**16
_ENTRY = struct.Struct(f"{shard_kernels.ENTRY_WORDS.value}q")
_TABLE_WORDS = shard_kernels.ENTRIES.value * shard_kernels.ENTRY_WORDS.value
_COUNT, _OUTCOME = shard_kernels.COUNT.value, shard_kernels.OUTCOME.value


class DeviceMover:
    """The host writes a table of moves; the graph that it then replays reads the table."""

    def __init__(self, end: Endpoint, layers: Sequence[int], work: Work) -> None:
        device, self._layout = end.device, end.plan.layout
        self._compute = work.compute
        self._table = torch.zeros(_TABLE_WORDS, dtype=torch.int64, device=device)
        self._written = HostMemory(8 * _TABLE_WORDS, device)
        self._words = self._written.bytes.cast("Q")
        self._rows = self._layout.empty_rows(work.max_rows, device).zero_()
        self._targets = torch.zeros(work.max_rows, dtype=torch.int64, device=device)
        self._stamps = torch.zeros_like(self._targets)
        self._weights = checks.weights(self._layout.hidden.width, device)
        self._replays = Replays(self._launch, layers, buckets(work.max_rows), work.use_graphs)
        self._stream = torch.cuda.current_stream(device)

    def run(self, layer: int, moves: list[Move], meanwhile: Callable[[], None]) -> list[int]:
        words, rows = self._words, 0
        for index, move in enumerate(moves):
            rows += move[0]
            _ENTRY.pack_into(words, index * _ENTRY.size, *move, rows, 0)
        words[_COUNT], words[_OUTCOME] = len(moves), 0
        self._replays.run(layer, rows)
        spins = 0
        while not (outcome := words[_OUTCOME]):
            meanwhile()
            spins += 1
            if spins % CHECK_SPINS == 0:
                self._stream.query()  # Raises if a kernel has failed.
        return [index for index in range(len(moves)) if outcome >> index & 2]

    def _launch(self, layer: int, bucket: int) -> None:
        layout, rows = self._layout, self._rows[:bucket]
        row_words = layout.row_bytes // 4
        ids, bounds = range(0), (0, 0)
        for field, offset in zip(layout.fields, layout.offsets, strict=False):
            if field.bounds is not None:
                ids, bounds = range(offset // 4, offset // 4 + field.width), field.bounds
        shard_kernels.load_table[(1,)](self._table, self._written.address)
        shard_kernels.gather[(bucket,)](
            rows.view(torch.int32),
            self._targets,
            self._stamps,
            self._table,
            row_words=row_words,
            answer_bytes=format.answer_bytes(layout),
            block=triton.next_power_of_2(row_words),
            ids_start=ids.start,
            ids_stop=ids.stop,
            lowest=bounds[0],
            highest=bounds[1],
        )
        output = self._compute(layer, rows)
        width = layout.hidden.width
        shard_kernels.scatter[(bucket,)](
            output,
            output.stride(0),
            self._targets,
            self._stamps,
            self._weights,
            self._table,
            width=width,
            block=triton.next_power_of_2(width),
            check_offset=format.answer_bytes(layout) - format.CHECK_BYTES,
        )
        shard_kernels.signal[(1,)](self._table, self._written.address, num_warps=1)
