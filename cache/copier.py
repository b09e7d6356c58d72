"""Copies blocks between the pages and host memory, with as little as possible on the step loop.

The loop only gathers blocks into a buffer, or scatters them from one, which on a GPU it
enqueues. Crossing the bus happens on a stream of its own, through pinned memory, and the loop waits
for that only if two batches are under way.
"""

from collections import deque
from collections.abc import Callable, Sequence

import numpy as np
import torch

from cache.pages import memory_errors

_BUFFERS_IN_FLIGHT = 2  # on a GPU, where the pages leave little memory for them


class PageCopier:
    def __init__(self, pages: torch.Tensor) -> None:
        self._blocks = pages.view(torch.uint8).transpose(0, 1)
        self.block_bytes = self._blocks[0].numel()
        self._stream = torch.cuda.Stream() if pages.is_cuda else None
        self._in_flight: deque[torch.cuda.Event] = deque(maxlen=_BUFFERS_IN_FLIGHT)

    @memory_errors()
    def read(self, blocks: Sequence[int]) -> Callable[[], list[memoryview]]:
        """The blocks may then be overwritten. Call the result on any thread."""
        if len(self._in_flight) == _BUFFERS_IN_FLIGHT:
            self._in_flight[0].synchronize()
        host = buffer = self._blocks.index_select(0, self._indices(blocks)).contiguous()
        copied = None
        if self._stream:
            host = torch.empty(buffer.shape, dtype=torch.uint8, pin_memory=True)
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                host.copy_(buffer, non_blocking=True)
            buffer.record_stream(self._stream)
            self._in_flight.append(copied := self._stream.record_event())

        def payloads() -> list[memoryview]:
            if copied:
                copied.synchronize()
            return [row.data for row in host.numpy().reshape(len(host), -1)]

        return payloads

    def write(self, blocks: Sequence[int], payloads: Sequence[bytes | memoryview]) -> None:
        for block, payload in zip(blocks, payloads, strict=True):
            row = np.frombuffer(payload, np.uint8).reshape(self._blocks.shape[1:])
            if self._stream:
                self._blocks[block].copy_(torch.tensor(row).pin_memory(), non_blocking=True)
            else:  # numpy moves whole runs of bytes, where torch would index each
                self._blocks.numpy()[block] = row

    def _indices(self, blocks: Sequence[int]) -> torch.Tensor:
        return torch.tensor(blocks).to(self._blocks.device, non_blocking=True)
