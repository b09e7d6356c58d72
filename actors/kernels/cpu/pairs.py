"""Matrix products by the processor's own bfloat16 instructions, which add in float32.

A float32 is the sum of three bfloat16 *terms*, so with all three a product over bfloat16 weights
is as precise as one in float32. With only the first, it is bfloat16 arithmetic.

The left operand is `[rows, steps + 1, terms, DEPTH]`, as `split` writes it. The spare step keeps
rows from falling into the same sets of the cache. The right one is panels of `2 * SIDE` columns.
Each step of a panel is two halves of `[SIDE pairs of inputs, SIDE columns, 2]`.

After `prepare(rows)`, `multiply_panel` sets `y = bias + a @ panel`. `a` and `y` are a pointer and
a stride. `ahead` is a pointer and how many lines to fetch from there for each step, so that memory
is busy while the processor computes.
"""

from typing import Any, TypeAlias

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray
from torch.nn import functional

from actors.kernels.cpu import amx, avx512_bf16
from actors.kernels.cpu.avx512_bf16 import BFLOATS, DEPTH, LINE, SIDE, STEP
from actors.kernels.cpu.compiler import HAS_AMX, kernel
from actors.kernels.cpu.rowwise import Floats
from actors.kernels.cpu.tile import call, load, pointer, splat

SLAB_BYTES = 640 << 10  # of the left operand, which stays in the L2 cache
# For each precision; 0 where widening the weights is faster than these instructions, or they lack.
TERMS = {torch.float32: 3 * HAS_AMX, torch.bfloat16: int(avx512_bf16.USABLE)}
prepare = amx.prepare if HAS_AMX else avx512_bf16.prepare
multiply_panel = amx.multiply_panel if HAS_AMX else avx512_bf16.multiply_panel

Halves: TypeAlias = NDArray[np.int16]  # bfloat16s
_SHORT, _INT, _LONG = map(ir.IntType, (16, 32, 64))


def _split_step(_: Any, source: Any, count: Any, target: Any, terms: Any) -> Any:
    """The terms of `DEPTH` float32s, of which those from `count` on are taken as zero."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        floats, words, shorts = (ir.VectorType(t, DEPTH) for t in (ir.FloatType(), _INT, _SHORT))
        limit = splat(builder, builder.trunc(args[1], _INT), DEPTH)
        mask = builder.icmp_signed("<", words(list(range(DEPTH))), limit)
        name, source = f"llvm.masked.load.v{DEPTH}f32.p0", args[0]
        rest = call(builder, name, floats, source, _INT(4), mask, floats(None))
        left = cgutils.alloca_once_value(builder, rest)
        with cgutils.for_range(builder, args[3]) as loop:
            rounded = builder.fptrunc(builder.load(left), BFLOATS)
            bits = builder.bitcast(rounded, shorts)
            _put(builder, bits, builder.gep(args[2], [builder.mul(loop.index, _LONG(DEPTH))]))
            taken = builder.bitcast(builder.shl(builder.zext(bits, words), words(16)), floats)
            builder.store(builder.fsub(builder.load(left), taken), left)
        return context.get_dummy_value()

    return types.void(source, types.int64, target, types.int64), emit


def _interleave(_: Any, even: Any, odd: Any, target: Any) -> Any:
    """Make a row of a right operand from `SIDE` columns of two inputs."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        both = (load(builder, each, ir.VectorType(_SHORT, SIDE)) for each in args[:2])
        order = ir.VectorType(_INT, DEPTH)([i // 2 + i % 2 * SIDE for i in range(DEPTH)])
        _put(builder, builder.shuffle_vector(*both, order), args[2])
        return context.get_dummy_value()

    return types.void(even, odd, target), emit


def _put(builder: Any, vector: Any, address: Any) -> None:
    builder.store(vector, builder.bitcast(address, vector.type.as_pointer()), align=2)


split_step, interleave = map(intrinsic, (_split_step, _interleave))


def panels_of(matrix: torch.Tensor) -> torch.Tensor:
    """Of a `[outputs, inputs]` whose outputs are whole panels, not yet made contiguous."""
    if padding := -matrix.shape[1] % DEPTH:
        matrix = functional.pad(matrix, (0, padding))
    steps = matrix.shape[1] // DEPTH
    return matrix.reshape(-1, 2, SIDE, steps, SIDE, 2).permute(0, 3, 1, 4, 2, 5)


def take_rows(panels: Halves, indices: NDArray[np.int64]) -> Halves:
    tiles = panels.reshape(len(panels), -1, 2, SIDE, SIDE, 2)
    taken = tiles[indices // (2 * SIDE), :, indices // SIDE % 2, :, indices % SIDE]
    return np.ascontiguousarray(taken.reshape(len(indices), -1))


def operand_shape(rows: int, inputs: int, terms: int) -> tuple[int, int, int, int]:
    return rows, -(-inputs // DEPTH) + 1, terms, DEPTH


@kernel
def split(x: Floats, operand: Any) -> None:
    """Fill a left operand. One that is `x` itself, for another kind of product, is left alone."""
    if operand.ndim == 4:
        (rows, inputs), (_, steps, terms, _) = x.shape, operand.shape
        for row in range(rows):
            for step in range(steps - 1):
                target = pointer(operand, (row * steps + step) * terms * DEPTH)
                done = step * DEPTH
                split_step(pointer(x, row * inputs + done), inputs - done, target, terms)


@kernel
def multiply(x: Any, panels: Halves, bias: Floats, y: Floats, start: int, stop: int) -> None:
    """Fill the columns of `y` that the panels `start:stop` give."""
    (rows, _, terms, _), steps, width = x.shape, panels.shape[1], len(bias)
    stride, size = x.shape[1] * terms * DEPTH, steps * STEP
    slab = max(1, SLAB_BYTES // (4 * SIDE * stride)) * 2 * SIDE
    for top in range(0, rows, slab):
        height = min(slab, rows - top)
        prepare(height)
        for panel in range(start, stop):
            column = panel * 2 * SIDE
            multiply_panel(
                (pointer(x, top * stride), stride),
                height,
                steps,
                terms,
                pointer(panels, panel * size),
                pointer(bias, column),
                (pointer(y, top * width + column), width),
                (pointer(panels, (panel + 1) * size), STEP // LINE),
            )
