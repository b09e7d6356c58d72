"""The KV tensors. Which block holds what is the block pool's business."""

import math
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

SCALE_BYTES = 4  # of 8-bit KV: a float32 for each token, in each head's keys and in its values


@dataclass(frozen=True, slots=True)
class PageShape:
    """What one block holds: keys and values of `block_size` tokens, for every layer."""

    layers: int
    kv_heads: int
    block_size: int
    head_dim: int
    dtype: torch.dtype  # of the KV, which need not be the arithmetic's

    @property
    def width(self) -> int:
        """The elements that one head's key, or its value, takes."""
        return self.head_dim + (SCALE_BYTES if self.dtype.itemsize == 1 else 0)

    @property
    def block_bytes(self) -> int:
        elements = self.layers * 2 * self.kv_heads * self.block_size * self.width
        return elements * self.dtype.itemsize


def allocate_pages(shape: PageShape, blocks: int, device: torch.device) -> torch.Tensor:
    """Zeroed, contiguous `[layers, blocks, 2, kv_heads, block_size, width]`; keys come first.

    The order inside a `[block_size, width]` tile belongs to the kernels that write it, so
    other code may only move whole blocks, `pages[:, block]`.
    """
    size = (shape.layers, blocks, 2, shape.kv_heads, shape.block_size, shape.width)
    if device.type != "cpu":
        return torch.zeros(size, dtype=shape.dtype, device=device)
    # The system's zero pages cost no memory until a block is first used. numpy would ask for huge
    # ones, and a step that enters a new one in every layer stalls for tens of milliseconds.
    try:
        memory = mmap.mmap(-1, math.prod(size) * shape.dtype.itemsize, mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(str(error)) from None
    return torch.frombuffer(memory, dtype=shape.dtype).view(size)


@contextmanager
def memory_errors() -> Iterator[None]:
    """Raise `MemoryError` when torch can't allocate. It has a class for that only on a GPU."""
    try:
        yield
    except RuntimeError as error:
        words = "can't allocate memory", "out of memory"  # the second also of pinned memory
        if isinstance(error, torch.OutOfMemoryError) or any(w in str(error) for w in words):
            raise MemoryError(str(error)) from None
        raise
