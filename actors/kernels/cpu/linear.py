"""Matrix products over packed weights, which `pairs` multiplies or a `tile` widens."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numba import prange
from numpy.typing import NDArray
from torch.nn import functional

from actors.kernels.cpu import pairs, quantized
from actors.kernels.cpu.compiler import kernel, parallel_kernel
from actors.kernels.cpu.quantized import SLAB_BYTES, STREAMS
from actors.kernels.cpu.rowwise import Floats, Indices
from actors.kernels.cpu.teamwork import increment, like
from actors.kernels.cpu.tile import PANEL, ROWS, WIDENS_FLOAT16, pointer, tile
from actors.kernels.weights import Matrix, Quantized

VIEWS = {torch.bfloat16: torch.int16, torch.float16: torch.uint16, torch.float32: torch.float32}
LINE, PART_BYTES = 64, 2 << 20


def aligned(shape: tuple[int, ...], dtype: Any = np.float32) -> NDArray[Any]:
    """An empty array that starts a line of the cache, so that no vector lies across two."""
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.__array_interface__["data"][0] % LINE)


class Arena:
    """Memory for weights. numpy asks for huge pages for a large array, which spares the TLB."""

    BYTES = 64 << 20

    def __init__(self) -> None:
        self._left, self.taken = np.empty(0, np.uint8), 0

    def take(self, size: int) -> NDArray[np.uint8]:
        if len(self._left) < size:
            self._left = aligned((max(self.BYTES, size),), np.uint8)
        taken, self._left = self._left[:size], self._left[size + -size % LINE :]
        self.taken += size
        return taken


@dataclass(frozen=True, slots=True)
class PackedWeight:
    """A matrix cut into panels of `PANEL` outputs, each of which a tile reads as one stream."""

    # [ceil(outputs / PANEL), inputs, PANEL], typed as `tile` expects; or for `pairs` or `quantized`
    panels: NDArray[Any]
    bias: Floats  # padded likewise, and zero if there is none
    outputs: int
    inputs: int
    dtype: torch.dtype
    terms: int = 0  # into which its inputs are split, if its panels are laid out for `pairs`

    @classmethod
    def pack(cls, matrix: Matrix, bias: torch.Tensor | None, arena: Arena, terms: int) -> Self:
        outputs, inputs = matrix.shape
        padded_bias = np.zeros(outputs + -outputs % PANEL, np.float32)
        if bias is not None:
            padded_bias[:outputs] = bias.float().numpy()
        if isinstance(matrix, Quantized):
            if WIDENS_FLOAT16:
                quantized.pack(matrix, codes := arena.take(quantized.size_of(matrix)))
                return cls(codes, padded_bias, outputs, inputs, torch.uint8)
            matrix = matrix.dequantize()
        if matrix.dtype == torch.float16 and not WIDENS_FLOAT16:
            matrix = matrix.float()
        if padding := -outputs % PANEL:
            matrix = functional.pad(matrix, (0, 0, 0, padding))
        if terms := terms * (matrix.dtype == torch.bfloat16):
            panels = pairs.panels_of(matrix)
        else:  # Interleaving a panel's halves undoes the order in which bfloat16s are widened.
            halves = 2 if matrix.dtype == torch.bfloat16 else 1
            panels = matrix.reshape(-1, halves, PANEL // halves, inputs).permute(0, 3, 2, 1)
        memory = torch.from_numpy(arena.take(panels.nbytes)).view(matrix.dtype).view(panels.shape)
        panels = memory.copy_(panels).flatten(2).view(VIEWS[matrix.dtype])
        return cls(panels.numpy(), padded_bias, outputs, inputs, matrix.dtype, terms)

    def operand_for(self, x: Floats) -> NDArray[Any]:
        """What `multiply` takes in the place of `x`, once `pairs.split` has filled it."""
        if not self.terms:
            return x
        return aligned(pairs.operand_shape(len(x), x.shape[1], self.terms), np.int16)

    def rows(self, indices: NDArray[np.int64]) -> Floats:
        """Rows of the original matrix, so that a tied embedding needs no copy of its own."""
        if self.dtype == torch.uint8:
            rows = np.empty((len(indices), self.inputs), np.float32)
            quantized.take_rows(self.panels, indices, rows)
            return rows
        if self.terms:
            stored = torch.from_numpy(pairs.take_rows(self.panels, indices))
            return stored[:, : self.inputs].view(self.dtype).float().numpy()
        panel, lane = np.divmod(indices, PANEL)
        if self.dtype == torch.bfloat16:
            lane = lane % (PANEL // 2) * 2 + lane // (PANEL // 2)
        stored = torch.from_numpy(np.ascontiguousarray(self.panels[panel, :, lane]))
        return stored.view(self.dtype).float().numpy()


class PackedExperts:
    def __init__(self, weights: Sequence[PackedWeight]) -> None:
        self.first, self._kept = weights[0], weights
        self.addresses = np.array([(w.panels.ctypes.data, w.bias.ctypes.data) for w in weights])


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
    start, stop = _panels_of(len(bias), part, parts)
    if panels.ndim == 1:  # Numba compiles only the branch that the type takes.
        quantized.multiply(x, panels, bias, y, start, stop)
    elif x.ndim == 4:
        pairs.multiply(x, panels, bias, y, start, stop)
    elif len(x) == 1:
        _multiply_row(x, panels, bias, y, start, stop)
    else:
        _multiply_rows(x, panels, bias, y, start, stop)


@kernel
def _panels_of(width: int, part: int, parts: int) -> tuple[int, int]:
    return width // PANEL * part // parts, width // PANEL * (part + 1) // parts


@kernel
def copy_part(source: Floats, target: Floats, part: int, parts: int) -> None:
    """The columns that `multiply` fills."""
    (rows, width), (start, stop) = target.shape, _panels_of(target.shape[1], part, parts)
    for row in range(rows):
        at = row * width + start * PANEL
        old, new = pointer(source, at), pointer(target, at)
        for i in range((stop - start) * PANEL):
            new[i] = old[i]


@kernel
def _multiply_rows(
    x: Floats, panels: NDArray[Any], bias: Floats, y: Floats, start: int, stop: int
) -> None:
    (rows, depth), width, size = x.shape, len(bias), x.shape[1] * PANEL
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
def multiply_in_parts(
    x: Floats, panels: NDArray[Any], bias: Floats, y: Floats, threads: int
) -> None:
    """A large matrix has more parts than threads, so that one which falls behind does fewer."""
    parts, claimed = threads * (1 + panels.nbytes // threads // PART_BYTES), np.zeros(1, np.int64)
    for _ in prange(threads):
        _multiply_unclaimed(x, panels, bias, y, claimed, parts)


@kernel
def _multiply_unclaimed(
    x: Floats, panels: NDArray[Any], bias: Floats, y: Floats, claimed: Indices, parts: int
) -> None:
    for _ in range(parts):
        part = increment(pointer(claimed, 0))
        if part < parts:
            multiply(x, panels, bias, y, part, parts)


@kernel
def multiply_grouped(
    x: Floats, panels: NDArray[Any], at: Indices, ends: Indices, y: Floats, part: int, parts: int
) -> None:
    """`panels` are the first expert's, and `at` has the addresses of each one's and of its bias."""
    start = 0
    for expert, stop in enumerate(ends):
        if stop > start:
            own, bias = like(panels, at[expert, 0]), like(y[0], at[expert, 1])
            multiply(x[start:stop], own, bias, y[start:stop], part, parts)
        start = stop


@parallel_kernel
def multiply_grouped_in_parts(
    x: Floats, panels: NDArray[Any], at: Indices, ends: Indices, y: Floats, parts: int
) -> None:
    for part in prange(parts):
        multiply_grouped(x, panels, at, ends, y, np.int64(part), parts)  # type: ignore[arg-type]
