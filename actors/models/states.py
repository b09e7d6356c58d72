"""The recurrent states of a step's chunks, which lie scattered over blocks."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from actors.kernels.interface import Chunk
from actors.kernels.transfer import send_index


class States:
    """A slot is one of `Model.state_bytes`. Nothing here waits for the device."""

    def __init__(
        self, pages: Tensor, unit: int, slots: Sequence[range], chunks: Sequence[Chunk]
    ) -> None:
        """Each slot is a range of the `unit`s of bytes in a request's state blocks."""
        self._units, self._slots = pages.view(-1, unit), slots
        per_block, device = pages.shape[-1] // unit, pages.device
        offsets = torch.arange(per_block, device=device)

        def units(tables: list[Sequence[int]]) -> Tensor:
            return (send_index(tables, device)[:, :, None] * per_block + offsets).flatten(1)  # type: ignore[arg-type]

        self._sources = units([c.state_blocks[0] or c.state_blocks[1] for c in chunks])
        self._targets = units([chunk.state_blocks[1] for chunk in chunks])
        self._fresh = send_index([n for n, c in enumerate(chunks) if not c.start], device)

    def read(self, slot: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A new `[chunks, *shape]`, as it was before each chunk: zeros at a request's start."""
        own = self._slots[slot]
        units = self._units.index_select(0, self._sources[:, own.start : own.stop].flatten())
        rows = units.view(len(self._sources), -1).index_fill_(0, self._fresh, 0).view(dtype)
        return rows[:, : math.prod(shape)].reshape(len(rows), *shape)

    def write(self, slot: int, states: Tensor) -> None:
        """`[chunks, ...]`, as it is after each chunk."""
        own, unit = self._slots[slot], self._units.shape[1]
        rows = states.reshape(len(states), -1).contiguous().view(torch.uint8)
        if missing := len(own) * unit - rows.shape[1]:
            rows = functional.pad(rows, (0, missing))
        places = self._targets[:, own.start : own.stop].flatten()
        self._units.index_copy_(0, places, rows.view(-1, unit))
