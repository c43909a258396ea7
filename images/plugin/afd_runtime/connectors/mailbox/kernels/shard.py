# mypy: allow-untyped-decorators
"""A shard's steps around a layer. A batch's sizes and addresses come only from its table.

The table has an entry of eight words for each move, and a last one for the batch as a whole.
"""

import triton
import triton.language as tl

from afd_runtime.connectors.mailbox.kernels.tools import fence, pointer, weighted
from afd_runtime.connectors.mailbox.shard.moves import MAX_MOVES

ENTRIES = tl.constexpr(MAX_MOVES + 1)
ENTRY_WORDS = tl.constexpr(8)
ROWS, SOURCE, TARGET, ECHO, FLAG, WORD, END, FAULTY = map(tl.constexpr, range(8))
COUNT = tl.constexpr(MAX_MOVES * ENTRY_WORDS.value)
OUTCOME = tl.constexpr(COUNT.value + 1)
"""Written last: 1, and above it a bit for each move that had a bad id."""


@triton.jit(do_not_specialize=["written"])
def load_table(table: tl.tensor, written: tl.tensor) -> None:
    """One block reads the host's copy. Reads of one line of host memory take turns, 1 us each."""
    index = tl.arange(0, ENTRIES * ENTRY_WORDS)
    words = tl.load(pointer(written, tl.int64) + index, volatile=True)
    fence()
    count = tl.sum(tl.where(index == COUNT, words, 0))
    tl.store(table + index, tl.where(index < count * ENTRY_WORDS, words, 0))


@triton.jit
def gather(
    rows: tl.tensor,
    targets: tl.tensor,
    stamps: tl.tensor,
    table: tl.tensor,
    row_words: tl.constexpr,
    answer_bytes: tl.constexpr,
    block: tl.constexpr,
    ids_start: tl.constexpr,
    ids_stop: tl.constexpr,
    lowest: tl.constexpr,
    highest: tl.constexpr,
) -> None:
    """Padding repeats the last row: it wakes no other expert and changes no quantization scale."""
    row = tl.program_id(0)
    ends = tl.load(table + tl.arange(0, ENTRIES) * ENTRY_WORDS + END).to(tl.int32)
    total = tl.max(ends)
    own = tl.minimum(row, total - 1)
    entry = table + tl.sum(((ends > 0) & (ends <= own)).to(tl.int32)) * ENTRY_WORDS
    within = own - (tl.load(entry + END) - tl.load(entry + ROWS))
    tl.store(
        targets + row, tl.where(row < total, tl.load(entry + TARGET) + within * answer_bytes, 0)
    )
    # The call's word if the row's answer needs a check value, and otherwise 0.
    tl.store(stamps + row, tl.where(tl.load(entry + FLAG) == 0, tl.load(entry + WORD), 0))
    if total > 0:  # The table is empty while graphs are made.
        source = pointer(tl.load(entry + SOURCE) + within * (4 * row_words), tl.int32)
        column = tl.arange(0, block)
        words = tl.load(source + column, mask=column < row_words)
        if ids_stop > ids_start:
            is_id = (column >= ids_start) & (column < ids_stop)
            bad = is_id & ((words < lowest) | (words > highest))
            words = tl.where(bad, highest, words)
            tl.store(entry + FAULTY, 1, mask=tl.max(bad.to(tl.int32)) > 0)
        tl.store(rows + row * row_words + column, words, mask=column < row_words)


@triton.jit
def _is_answered(entry: tl.tensor) -> tl.tensor:
    """Whether these kernels are to signal the move: it ends a sound call on the direct path."""
    return (tl.load(entry + ECHO) != 0) & (tl.load(entry + FAULTY) == 0)


@triton.jit
def scatter(
    output: tl.tensor,
    stride: tl.tensor,
    targets: tl.tensor,
    stamps: tl.tensor,
    weights: tl.tensor,
    table: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
    check_offset: tl.constexpr,
) -> None:
    """Its first block also raises the flags, so that attention wakes while the rows are written."""
    row, column = tl.program_id(0), tl.arange(0, block)
    if row == 0:
        entry = table + tl.arange(0, ENTRIES) * ENTRY_WORDS
        flag = tl.load(entry + FLAG).to(tl.pointer_type(tl.int64))
        tl.store(flag, tl.full((ENTRIES,), 1, tl.int64), mask=_is_answered(entry))
    target, stamp = tl.load(targets + row), tl.load(stamps + row)
    values = tl.load(output + row * stride + column, mask=column < width)
    if target != 0:
        tl.store(pointer(target, output.dtype.element_ty) + column, values, mask=column < width)
        if stamp != 0:
            terms = weighted(values, tl.load(weights + column, mask=column < width, other=0))
            tl.store(pointer(target + check_offset, tl.int64), tl.sum(terms) + stamp)


@triton.jit(do_not_specialize=["written"])
def signal(table: tl.tensor, written: tl.tensor) -> None:
    move = tl.arange(0, ENTRIES)
    entry = table + move * ENTRY_WORDS
    echo, word, due = tl.load(entry + ECHO), tl.load(entry + WORD), _is_answered(entry)
    outcome = 2 * tl.sum(tl.load(entry + FAULTY) << move.to(tl.int64)) + 1
    fence()
    tl.store(echo.to(tl.pointer_type(tl.int64)), word, mask=due)
    tl.store(pointer(written, tl.int64) + OUTCOME, outcome)
