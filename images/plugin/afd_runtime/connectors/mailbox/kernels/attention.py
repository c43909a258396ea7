# mypy: allow-untyped-decorators
"""Attention's steps of a call. All that changes between replays lies in memory.

Other processes write what is loaded as volatile. A kernel with one warp relies on that: more could
each see another value.
"""

import triton
import triton.language as tl

from afd_runtime.connectors.mailbox import format
from afd_runtime.connectors.mailbox.kernels.tools import fence, nanoseconds, pick, pointer

# A box's state, in device memory.
SEQUENCE, WORD, SIDE_IN_USE, ROWS, SENT, BEGAN, ANSWER = map(tl.constexpr, range(7))
STATE_WORDS = tl.constexpr(8)

CONTROL_WORDS = tl.constexpr(format.CONTROL_WORDS)
FLAG = tl.constexpr(format.FLAG)
LANES = tl.constexpr(format.LANES)
LAST_NANOSECONDS = tl.constexpr(format.LAST_NANOSECONDS)
LAYER_BITS = tl.constexpr(format.LAYER_BITS)
POSTED = tl.constexpr(format.POSTED)
ROWS_BITS = tl.constexpr(format.ROWS_BITS)
ROWS_MASK = tl.constexpr((1 << format.ROWS_BITS) - 1)
SENT_ROWS = tl.constexpr(format.SENT_ROWS)
SIDE = tl.constexpr(format.SIDE)
COPY_WORDS = tl.constexpr(1024)


@triton.jit
def _box_address(
    near: tl.tensor, far: tl.tensor, side: tl.tensor, box: tl.tensor, box_bytes: tl.constexpr
) -> tl.tensor:
    return tl.where(side == 0, near.to(tl.int64), far.to(tl.int64)) + box.to(tl.int64) * box_bytes


@triton.jit(do_not_specialize=["near", "far", "first", "count"])
def pack(
    rows: tl.tensor,
    wanted: tl.tensor,
    states: tl.tensor,
    places: tl.tensor,
    live: tl.tensor,
    near: tl.tensor,
    far: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    routed: tl.constexpr,
    capacity: tl.constexpr,
    box_bytes: tl.constexpr,
    row_words: tl.constexpr,
    word_block: tl.constexpr,
    row_block: tl.constexpr,
) -> None:
    """One row into one box. Routed rows close up, and `places` remembers where each went."""
    row, box = tl.program_id(0), first + tl.program_id(1)
    state = states + box * STATE_WORDS
    place, so_far = row, row + 1
    if routed:
        marks = wanted + tl.program_id(1) * count
        index = tl.arange(0, row_block)
        so_far = tl.sum(tl.load(marks + index, mask=index <= row, other=0).to(tl.int32))
        place = tl.where(tl.load(marks + row) != 0, so_far - 1, -1)
        tl.store(places + box * capacity + row, place)
    tl.store(state + ROWS, so_far.to(tl.int64), mask=row == count - 1)
    call = _box_address(near, far, tl.load(state + SIDE_IN_USE), box, box_bytes)
    target = pointer(call + place.to(tl.int64) * (4 * row_words), tl.int32)
    column = tl.arange(0, word_block)
    words = tl.load(rows + row * row_words + column, mask=column < row_words)
    if (place >= 0) & (tl.load(live) != 0):
        tl.store(target + column, words, mask=column < row_words)


@triton.jit(do_not_specialize=["controls", "first", "layer"])
def post(
    states: tl.tensor, live: tl.tensor, controls: tl.tensor, first: tl.tensor, layer: tl.tensor
) -> None:
    box = first + tl.program_id(0)
    state, control = states + box * STATE_WORDS, pointer(controls, tl.int64) + box * CONTROL_WORDS
    rows = tl.load(state + ROWS) * tl.load(live)
    sequence, sent = tl.load(state + SEQUENCE) + 1, tl.load(state + SENT) + rows
    side = tl.load(state + SIDE_IN_USE)
    word = tl.where(rows > 0, (((sequence << LAYER_BITS) | layer) << ROWS_BITS) | rows, 0)
    # With nothing to send, nobody else will raise the flag.
    tl.store(control + FLAG, (rows == 0).to(tl.int64))
    fence()
    tl.store(control + POSTED + side, word)
    tl.store(control + SENT_ROWS, sent)
    tl.store(state + SEQUENCE, sequence)
    tl.store(state + WORD, word)
    tl.store(state + SENT, sent)
    tl.store(state + BEGAN, nanoseconds())


@triton.jit
def _look(control: tl.tensor, word: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The echo that matches, or -1; and the side that the current link reads."""
    index = tl.arange(0, CONTROL_WORDS)
    seen = tl.load(control + index, volatile=True)
    return tl.max(tl.where((index < SIDE) & (seen == word), index, -1)), pick(seen, index, SIDE)


@triton.jit(do_not_specialize=["controls", "near", "far", "first"])
def find_answer(
    states: tl.tensor,
    controls: tl.tensor,
    near: tl.tensor,
    far: tl.tensor,
    first: tl.tensor,
    box_bytes: tl.constexpr,
    call_bytes: tl.constexpr,
    lane_bytes: tl.constexpr,
    row_words: tl.constexpr,
) -> None:
    """It loops only after a false alarm: a late shard's, or the host's when the side changes."""
    box = first + tl.program_id(0)
    state, control = states + box * STATE_WORDS, pointer(controls, tl.int64) + box * CONTROL_WORDS
    word, side = tl.load(state + WORD), tl.load(state + SIDE_IN_USE)
    began = tl.load(state + BEGAN)
    echo, linked_side = _look(control, word)
    while (word != 0) & (echo < 0):
        if linked_side != side:
            source = pointer(_box_address(near, far, side, box, box_bytes), tl.int32)
            target = pointer(_box_address(near, far, linked_side, box, box_bytes), tl.int32)
            size = (word & ROWS_MASK).to(tl.int32) * row_words
            for start in range(0, size, COPY_WORDS):
                column = start + tl.arange(0, COPY_WORDS)
                words = tl.load(source + column, mask=column < size, volatile=True)
                tl.store(target + column, words, mask=column < size)
            fence()
            tl.debug_barrier()
            tl.store(control + POSTED + linked_side, word)
            fence()
            side = linked_side
        echo, linked_side = _look(control, word)
    fence()
    lane = _box_address(near, far, echo // LANES, box, box_bytes) + call_bytes
    tl.store(
        state + ANSWER, tl.where(word != 0, lane + (echo % LANES).to(tl.int64) * lane_bytes, 0)
    )
    tl.store(state + SIDE_IN_USE, linked_side)
    tl.store(control + POSTED + tl.arange(0, 2), tl.zeros((2,), tl.int64))
    tl.store(control + LAST_NANOSECONDS, nanoseconds() - began, mask=word != 0)


@triton.jit(do_not_specialize=["first", "count"])
def add_answers(
    output: tl.tensor,
    states: tl.tensor,
    places: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    routed: tl.constexpr,
    capacity: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """In float32: rounding after each part would cost bfloat16 a digit."""
    row, column = tl.program_id(0), tl.arange(0, block)
    total = tl.zeros((block,), tl.float32)
    for box in range(first, first + count):
        answer = tl.load(states + box * STATE_WORDS + ANSWER)
        place = tl.load(places + box * capacity + row) if routed else row
        if (answer != 0) & (place >= 0):
            part = pointer(answer, output.dtype.element_ty) + place * width
            total += tl.load(part + column, mask=column < width).to(tl.float32)
    tl.store(output + row * width + column, total.to(output.dtype.element_ty), mask=column < width)
