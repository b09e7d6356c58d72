"""Matrix products over packed weights, which are widened to float32 only in registers."""

import platform
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from llvmlite.binding import get_host_cpu_features
from numba import prange
from numpy.typing import NDArray
from torch.nn import functional

from actors.kernels.cpu.compiler import kernel, parallel_kernel
from actors.kernels.cpu.rowwise import Floats
from actors.kernels.cpu.tile import ROWS, pointer, tile

_X86 = get_host_cpu_features() if platform.machine() in ("x86_64", "AMD64") else None
PANEL = 32 if _X86 and _X86.get("avx512f") else 16  # outputs in a tile: two vectors on x86
SLAB_BYTES = 256 << 10  # of input, which stays in the L2 cache while the weights stream past
STREAMS = 4  # panels that a lone row reads at once
VIEWS = {torch.bfloat16: torch.int16, torch.float16: torch.uint16, torch.float32: torch.float32}


class Arena:
    """Memory for weights. numpy asks for huge pages for a large array, which spares the TLB."""

    BYTES, LINE = 64 << 20, 64

    def __init__(self) -> None:
        self._left = np.empty(0, np.uint8)

    def take(self, size: int) -> NDArray[np.uint8]:
        if len(self._left) < size + self.LINE:
            self._left = np.empty(max(self.BYTES, size + self.LINE), np.uint8)
        aligned = self._left[-self._left.ctypes.data % self.LINE :]
        taken, self._left = aligned[:size], aligned[size:]
        return taken


@dataclass(frozen=True, slots=True)
class PackedWeight:
    """A matrix cut into panels of `PANEL` outputs, each of which a tile reads as one stream."""

    panels: NDArray[Any]  # [ceil(outputs / PANEL), inputs, PANEL], typed as `tile` expects
    bias: Floats  # padded likewise, and zero if there is none
    outputs: int
    dtype: torch.dtype

    @classmethod
    def pack(cls, matrix: torch.Tensor, bias: torch.Tensor | None, arena: Arena) -> Self:
        if matrix.dtype == torch.float16 and _X86 and not _X86.get("f16c"):
            matrix = matrix.float()  # this host has no instruction to widen it
        outputs, inputs = matrix.shape
        if padding := -outputs % PANEL:
            matrix = functional.pad(matrix, (0, 0, 0, padding))
        # Interleaving a panel's halves undoes the order in which bfloat16s are widened.
        halves = 2 if matrix.dtype == torch.bfloat16 else 1
        panels = matrix.reshape(-1, halves, PANEL // halves, inputs).permute(0, 3, 2, 1)
        memory = torch.from_numpy(arena.take(matrix.nbytes)).view(matrix.dtype).view(panels.shape)
        panels = memory.copy_(panels).view(-1, inputs, PANEL).view(VIEWS[matrix.dtype])
        padded_bias = np.zeros(outputs + padding, np.float32)
        if bias is not None:
            padded_bias[:outputs] = bias.float().numpy()
        return cls(panels.numpy(), padded_bias, outputs, matrix.dtype)

    def rows(self, indices: NDArray[np.int64]) -> Floats:
        """Rows of the original matrix, so that a tied embedding needs no copy of its own."""
        panel, lane = np.divmod(indices, PANEL)
        if self.dtype == torch.bfloat16:
            lane = lane % (PANEL // 2) * 2 + lane // (PANEL // 2)
        stored = torch.from_numpy(np.ascontiguousarray(self.panels[panel, :, lane]))
        return stored.view(self.dtype).float().numpy()


@kernel
def _multiply_row(
    x: Floats, panels: NDArray[Any], bias: Floats, y: Floats, start: int, stop: int
) -> None:
    """A lone row only waits for memory, which serves several distant streams faster than one."""
    depth, apart = x.shape[1], -(-(stop - start) // STREAMS)
    size = depth * PANEL
    for panel in range(start, start + apart):
        tile(
            PANEL,
            -(-(stop - panel) // apart),
            depth,
            (pointer(x, 0), 0),
            (pointer(panels, panel * size), PANEL, apart * size),
            (pointer(bias, panel * PANEL), apart * PANEL),
            (pointer(y, panel * PANEL), apart * PANEL),
            (pointer(x, 0), 0),  # nothing more to fetch
        )


@kernel
def multiply(
    x: Floats, panels: NDArray[Any], bias: Floats, y: Floats, part: int, parts: int
) -> None:
    """Fill one part of the columns of `y`, which is as wide as `bias`."""
    (rows, depth), width, size = x.shape, len(bias), panels.shape[1] * PANEL
    start, stop = len(panels) * part // parts, len(panels) * (part + 1) // parts
    if rows == 1:
        _multiply_row(x, panels, bias, y, start, stop)
        return
    slab = max(4, SLAB_BYTES // (4 * depth * ROWS)) * ROWS
    for top in range(0, rows, slab):
        height = min(slab, rows - top)
        tiles = -(-height // ROWS)
        # The tiles share the fetching of the next panel, so memory is busy while they compute.
        pace = -(-PANEL // tiles)
        # With many rows, each gets a few panels at a time: lone writes to far rows miss the cache.
        group = 4 if rows >= 96 else 1
        for first in range(start, stop, group):
            for index in range(tiles):
                row, fetched = top + index * ROWS, min(index * pace, PANEL) * depth
                for panel in range(first, min(first + group, stop)):
                    tile(
                        PANEL,
                        min(ROWS, top + height - row),
                        depth,
                        (pointer(x, row * depth), depth),
                        (pointer(panels, panel * size), PANEL),
                        (pointer(bias, panel * PANEL), 0),
                        (pointer(y, row * width + panel * PANEL), width),
                        (pointer(panels, (panel + group) * size + fetched), pace),
                    )


@parallel_kernel
def multiply_in_parts(x: Floats, panels: NDArray[Any], bias: Floats, y: Floats, parts: int) -> None:
    for part in prange(parts):
        multiply(x, panels, bias, y, np.int64(part), parts)  # type: ignore[arg-type]
