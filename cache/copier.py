"""Copies blocks between the pages and one slab of host memory.

On a GPU the slab is pinned, and the step loop only enqueues: it gathers or scatters on the device,
and a stream of its own crosses the bus.
"""

import weakref
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from cache.pages import memory_errors
from cache.sealing import BATCH_BYTES

_BATCHES_IN_FLIGHT = 2  # on a GPU, where the pages leave little memory for them


class PageCopier:
    def __init__(self, pages: torch.Tensor) -> None:
        self._blocks = pages.view(torch.uint8).transpose(0, 1)
        self.block_bytes = self._blocks[0].numel()
        self._stream = torch.cuda.Stream() if pages.is_cuda else None
        # Each with the host memory that it uses, which mustn't be handed out again before it ends.
        self._in_flight: deque[tuple[torch.cuda.Event, object]] = deque()
        self._slab, self._free = np.empty((0, 0), np.uint8), list[int]()

    def reserve(self, host_bytes: int) -> None:
        """Room for the host tier, and for blocks on their way. On a CPU it is free until used."""
        rows = (host_bytes + _BATCHES_IN_FLIGHT * BATCH_BYTES) // self.block_bytes + 1
        self._slab, self._free = np.empty((rows, self.block_bytes), np.uint8), [*range(rows)][::-1]
        if self._stream:  # torch's own pinned memory comes in powers of two.
            torch.cuda.cudart().cudaHostRegister(self._slab.ctypes.data, self._slab.nbytes, 0)

    @memory_errors()
    def read(self, blocks: Sequence[int]) -> Callable[[], list[memoryview]]:
        """The blocks may then be overwritten. Call the result on any thread."""
        if self._stream:
            return self._to_host(self._blocks.index_select(0, self._indices(blocks)).flatten(1))
        rows = [self._row() for _ in blocks]
        # numpy moves whole runs of bytes, where torch would index each.
        for row, block in zip(rows, blocks, strict=True):
            row.reshape(self._blocks.shape[1:])[:] = self._blocks.numpy()[block]
        return lambda: [row.data for row in rows]

    @memory_errors()
    def write(self, blocks: Sequence[int], payloads: Sequence[bytes | memoryview]) -> None:
        shape = self._blocks.shape[1:]
        if self._stream:
            staged = self._to_device(payloads)
            self._blocks.index_copy_(0, self._indices(blocks), staged.view(-1, *shape))
            return
        for payload, block in zip(payloads, blocks, strict=True):
            self._blocks.numpy()[block] = np.frombuffer(payload, np.uint8).reshape(shape)

    def _to_host(self, gathered: torch.Tensor) -> Callable[[], list[memoryview]]:
        """From `[blocks, block_bytes]`."""
        rows = [self._row() for _ in range(len(gathered))]
        if not self._stream:
            for row, source in zip(rows, gathered.numpy(), strict=True):
                row[:] = source
            return lambda: [row.data for row in rows]
        copied = self._cross([*map(torch.from_numpy, rows)], [*gathered], gathered, rows)

        def payloads() -> list[memoryview]:
            copied.synchronize()
            return [row.data for row in rows]

        return payloads

    def _to_device(self, payloads: Sequence[bytes | memoryview]) -> torch.Tensor:
        rows = [np.frombuffer(each, np.uint8) for each in payloads]
        if not self._stream:
            return torch.from_numpy(np.stack(rows))
        staged = self._blocks.new_empty(len(rows), self.block_bytes)
        self._cross([*staged], [*map(torch.from_numpy, rows)], staged, rows).wait()
        return staged

    def _cross(
        self,
        targets: list[torch.Tensor],
        sources: list[torch.Tensor],
        buffer: torch.Tensor,
        rows: object,
    ) -> torch.cuda.Event:
        assert self._stream
        if len(self._in_flight) == _BATCHES_IN_FLIGHT:
            self._in_flight.popleft()[0].synchronize()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        buffer.record_stream(self._stream)
        copied: torch.cuda.Event = self._stream.record_event()
        self._in_flight.append((copied, rows))
        return copied

    def _row(self) -> NDArray[np.uint8]:
        """It returns to the slab when nobody has it any more. A backlog gets ordinary memory."""
        if not self._free:
            return np.empty(self.block_bytes, np.uint8)
        row: NDArray[np.uint8] = self._slab[index := self._free.pop()]
        weakref.finalize(row, self._free.append, index).atexit = False
        return row

    def _indices(self, blocks: Sequence[int]) -> torch.Tensor:
        if not self._stream:
            return torch.tensor(blocks)
        return torch.tensor(blocks).pin_memory().to(self._blocks.device, non_blocking=True)
