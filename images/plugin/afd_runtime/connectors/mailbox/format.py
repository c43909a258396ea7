"""Where everything lies in attention's boxes. Both ends, and their kernels, go by this."""

from dataclasses import dataclass

from afd_runtime.link.protocol.rows import RowLayout

NEAR, FAR = 0, 1
"""A box has two sides: device memory, for IPC, and host memory, for NIXL."""
LANES = 4
"""One serves, one lets a new link open first, and the others outlast shards that have frozen."""

# A box's control words, of 64 bits, in host memory.
ECHO = 0
"""One for each side and lane: the word of the call that the lane answers."""
SIDE = ECHO + 2 * LANES
"""The side that the current link reads."""
FLAG = SIDE + 1
POSTED = FLAG + 1
"""One for each side: the word of the unanswered call, or 0."""
SENT_ROWS = POSTED + 2
LAST_NANOSECONDS = SENT_ROWS + 1
CONTROL_WORDS = 16
CONTROL_BYTES = 8 * CONTROL_WORDS

# A call is one word, so that it is never seen half written: sequence number, layer, rows.
ROWS_BITS = 14
LAYER_BITS = 10

MIN_DEFAULT_ROWS = 256
MAX_ROWS = 8192
DEFAULT_BYTES = 512 * 2**20
DEFAULT_LANE_BYTES = 32 * 2**20
"""A shard holds about twice this for each NIXL link."""

HOT_SECONDS = 0.5
"""For this long after a call or a wake-up, a shard watches a box without sleeping."""


def call_word(sequence: int, layer: int, rows: int) -> int:
    return (sequence << LAYER_BITS | layer) << ROWS_BITS | rows


def layer_and_rows(word: int) -> tuple[int, int]:
    return word >> ROWS_BITS & (1 << LAYER_BITS) - 1, word & (1 << ROWS_BITS) - 1


@dataclass(frozen=True)
class Geometry:
    """One side: box after box, each with the call's rows and then its lanes."""

    layout: RowLayout
    boxes: int
    capacity: int

    @classmethod
    def fit(cls, layout: RowLayout, boxes: int, capacity: int | None) -> "Geometry":
        if capacity is None:
            capacity = MAX_ROWS
            while capacity > MIN_DEFAULT_ROWS and cls(layout, boxes, capacity)._is_large():
                capacity //= 2
        return cls(layout, boxes, capacity)

    def _is_large(self) -> bool:
        return self.size > DEFAULT_BYTES or self.lane_bytes > DEFAULT_LANE_BYTES

    @property
    def call_bytes(self) -> int:
        return self.capacity * self.layout.row_bytes

    @property
    def lane_bytes(self) -> int:
        return self.capacity * self.layout.hidden.size

    @property
    def box_bytes(self) -> int:
        return self.call_bytes + LANES * self.lane_bytes

    @property
    def size(self) -> int:
        return self.boxes * self.box_bytes

    @property
    def control_size(self) -> int:
        return self.boxes * CONTROL_BYTES

    def call_offset(self, box: int) -> int:
        return box * self.box_bytes

    def lane_offset(self, box: int, lane: int) -> int:
        return self.call_offset(box) + self.call_bytes + lane * self.lane_bytes


def control_offset(box: int, word: int) -> int:
    return box * CONTROL_BYTES + 8 * word


def echo_word(side: int, lane: int) -> int:
    return ECHO + side * LANES + lane
