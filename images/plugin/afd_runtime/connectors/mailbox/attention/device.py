"""Attention's steps on a GPU. They only launch kernels, so a CUDA graph can record them."""

import collections

import torch
import triton

from afd_runtime.connectors.base import Routing, Values
from afd_runtime.connectors.mailbox import checks, cuda, format
from afd_runtime.connectors.mailbox.attention.boxes import Boxes
from afd_runtime.connectors.mailbox.kernels import attention as attention_kernels
from afd_runtime.connectors.mailbox.paths.table import PATHS

CALLS_AHEAD = 4
_CHECKED_PATHS = sum(path.checks_rows << position for position, path in enumerate(PATHS))


class DeviceCaller:
    def __init__(self, boxes: Boxes, device: torch.device) -> None:
        self._boxes = boxes
        self._geometry = geometry = boxes.geometry
        self._queued: collections.deque[torch.cuda.Event | torch.Event] = collections.deque()
        self._live = torch.zeros(1, dtype=torch.int32, device=device)
        shape = (geometry.boxes, attention_kernels.STATE_WORDS.value)
        self._state = torch.zeros(shape, dtype=torch.int64, device=device)
        self._state[:, attention_kernels.PATH_IN_USE.value] = boxes.first_path
        offsets = torch.arange(geometry.boxes, device=device) * geometry.box_bytes
        self._state[:, attention_kernels.CALL.value] = offsets + boxes.addresses[boxes.first_path]
        self._addresses = torch.tensor(boxes.addresses, dtype=torch.int64, device=device)
        self._weights = checks.weights(geometry.layout.hidden.width, device)
        self._places = torch.zeros(
            geometry.boxes, geometry.capacity, dtype=torch.int32, device=device
        )

    def set_live(self, live: bool) -> None:
        self._live.fill_(live)

    def send(self, boxes: range, layer: int, values: Values, routing: Routing | None) -> None:
        layout = self._geometry.layout
        # For what a router or a layer gives, none of these conversions launches a kernel.
        fields = tuple(
            values[field.name].to(field.dtype).contiguous().view(torch.int32)
            for field in layout.fields
        )
        count = len(fields[0])
        holds, ids = routing or (None, None)
        attention_kernels.send[count, len(boxes)](
            fields,
            None if holds is None else holds.view(torch.uint8),
            None if ids is None else ids.contiguous(),
            self._state,
            self._places,
            self._live,
            self._boxes.control.address,
            boxes.start,
            layer,
            count,
            offsets=tuple(offset // 4 for offset in layout.offsets),
            widths=tuple(field.shape[1] for field in fields),
            shards=self._boxes.shards,
            columns=0 if holds is None else holds.shape[1],
            chosen=0 if ids is None else ids.shape[1],
            capacity=self._geometry.capacity,
        )

    def receive(self, boxes: range, output: torch.Tensor, routed: bool) -> None:
        geometry, control = self._geometry, self._boxes.control.address
        cuda.wait_for_flags([control + format.control_offset(box, format.FLAG) for box in boxes])
        attention_kernels.find_answer[(len(boxes),)](
            self._state,
            control,
            self._addresses,
            boxes.start,
            checked_paths=_CHECKED_PATHS,
            box_bytes=geometry.box_bytes,
            call_bytes=geometry.call_bytes,
            lane_bytes=geometry.lane_bytes,
            row_words=geometry.layout.row_bytes // 4,
            num_warps=1,
        )
        attention_kernels.add_answers[(len(output),)](
            output,
            self._state,
            self._places,
            self._weights,
            control,
            boxes.start,
            len(boxes),
            routed=routed,
            capacity=geometry.capacity,
            width=output.shape[1],
            block=triton.next_power_of_2(output.shape[1]),
            answer_bytes=format.answer_bytes(geometry.layout),
        )
        if not torch.cuda.is_current_stream_capturing():
            self._limit_queued_calls()

    def _limit_queued_calls(self) -> None:
        """Keep the host at most CALLS_AHEAD calls ahead of the GPU.

        While the stream waits for a dead shard, its queue fills and the next launch blocks.
        Inductor's launches hold the GIL, which would stop the threads that look for another shard.
        """
        self._queued.append(torch.cuda.current_stream().record_event())
        if len(self._queued) > CALLS_AHEAD:
            self._queued.popleft().synchronize()
