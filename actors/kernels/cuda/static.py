"""A step's inputs at addresses that never change, which is what a CUDA graph reads."""

import numpy as np
import torch
from torch import Tensor

from actors.kernels.cuda.launches import CudaStep
from actors.kernels.interface import Chunk, ForwardBatch
from actors.kernels.transfer import send
from actors.protocol import SamplingParams

NO_SLOT = -1  # `rope_store` writes no KV for such a row


class StaticInputs:
    """Holds up to `size` tokens over the resident `tables`. The rows after them are padding.

    A padding row has no slot and an empty span, so it neither writes nor reads any block.
    """

    def __init__(self, size: int, tables: Tensor, block_size: int) -> None:
        even = size + size % 2  # keeps each array on 16 bytes, as `prepare` does
        # Tokens, positions and slots, and then a span for each row.
        self._padding = np.zeros((7, even), np.int64)
        self._padding[2] = NO_SLOT
        self._padding[3:].reshape(even, 4)[:, 1] = np.arange(even)
        self._buffer = torch.tensor(self._padding, device=tables.device)
        tokens, self.positions, slots = self._buffer[:3, :size]
        spans, longest = self._buffer[3:].view(even, 4)[:size], tables.shape[1] * block_size
        unread = ForwardBatch.pack([Chunk("", [0], 1, 0, 1, [0], SamplingParams())], 1)
        self.step = CudaStep(unread, tokens, slots, tables, spans, spans[:0], longest)

    def fill(self, batch: ForwardBatch) -> None:
        """The spans are only filled if every chunk is a single token."""
        host, rows = self._padding.copy(), len(batch.tokens)
        host[:3, :rows] = batch.tokens, batch.positions, batch.slot_mapping
        if rows == len(batch.seq_lens):
            spans = host[3:].reshape(-1, 4)[:rows]
            spans[:, 0], spans[:, 2], spans[:, 3] = batch.table_rows, batch.positions, 1
        self._buffer.copy_(send(torch.from_numpy(host), self._buffer.device))
        batch.feed(self.step.tokens)
