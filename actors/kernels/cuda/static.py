"""A decode step's inputs at addresses that never change, which is what a CUDA graph reads."""

import numpy as np
import torch
from torch import Tensor

from actors.kernels.cuda import CudaStep
from actors.kernels.interface import Chunk, ForwardBatch
from actors.protocol import SamplingParams

NO_SLOT = -1  # `rope_store` writes no KV for such a row


class StaticDecodes:
    """Holds up to `rows` decodes of up to `width` blocks each. The rows after them are padding.

    A padding row has no slot and an empty span, so it neither writes nor reads any block.
    """

    def __init__(self, rows: int, width: int, device: torch.device) -> None:
        self._rows = rows + rows % 2  # keeps each array on 16 bytes, as `prepare` does
        self._width, on_gpu = width, device.type == "cuda"
        self._host = torch.zeros(self._rows * (7 + width), dtype=torch.int64, pin_memory=on_gpu)
        self._device = torch.zeros(len(self._host), dtype=torch.int64, device=device)
        self._staged = [array.numpy() for array in self._arrays(self._host)]
        self._copied = torch.cuda.Event() if on_gpu else None
        self._staged[3][:, :2] = np.arange(self._rows)[:, None]  # a span's chunk and its row
        self._send(0)

    def step(self, rows: int) -> tuple[CudaStep, Tensor]:
        """Views of the first `rows` rows: as the kernels take them, and their positions."""
        tokens, positions, slots, spans, tables = (a[:rows] for a in self._arrays(self._device))
        unread = ForwardBatch.pack(
            [Chunk("", [0], 1, 0, 1, [0], SamplingParams())], 1
        )  # by these kernels
        return CudaStep(unread, tokens, slots, tables, spans, spans[:0]), positions

    def fill(self, batch: ForwardBatch, fed: Tensor | None = None) -> None:
        """Replace the contents with `batch`, whose chunks have one token each, in one copy.

        `fed` replaces its tokens with ones that are on the device.
        """
        if self._copied is not None:  # It was queued before the last step, and waits for no more.
            self._copied.synchronize()
        tokens, positions, slots, spans, tables = self._staged
        count, width = batch.block_table.shape
        tokens[:count], positions[:count] = batch.tokens, batch.positions
        slots[:count], spans[:count, 2], spans[:count, 3] = batch.slot_mapping, batch.positions, 1
        tables[:count, :width] = batch.block_table  # What lies past a row's length is never read.
        self._send(count)
        if fed is not None:
            self._device[:count] = fed

    def _send(self, count: int) -> None:
        tokens, positions, slots, spans, _ = self._staged
        tokens[count:], positions[count:], slots[count:], spans[count:, 2:] = 0, 0, NO_SLOT, 0
        used = 7 * self._rows + count * self._width
        self._device[:used].copy_(self._host[:used], non_blocking=True)
        if self._copied is not None:
            self._copied.record()

    def _arrays(self, buffer: Tensor) -> list[Tensor]:
        """Tokens, positions, slots, spans and tables: those last, to leave unused ones uncopied."""
        *columns, spans, tables = buffer.split([n * self._rows for n in (1, 1, 1, 4, self._width)])
        return [*columns, spans.view(self._rows, 4), tables.view(self._rows, self._width)]
