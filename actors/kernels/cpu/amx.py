"""Matrix products on Intel's AMX, which multiplies bfloat16s exactly and adds them in float32.

A float32 is the sum of three bfloat16 *terms*, so with all three a product over bfloat16 weights
is as precise as one in float32. With only the first, it is bfloat16 arithmetic.

The left operand is `[rows, steps + 1, terms, DEPTH]`, as `split` writes it. The spare step keeps
rows from falling into the same sets of the cache. The right one is panels of `2 * SIDE` columns.
Each step of a panel is two tiles of `[SIDE pairs of inputs, SIDE columns, 2]`.
"""

import ctypes
from typing import Any, TypeAlias

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray
from torch.nn import functional

from actors.kernels.cpu.compiler import X86_FEATURES, kernel
from actors.kernels.cpu.rowwise import Floats
from actors.kernels.cpu.tile import call, load, pointer, prefetch, splat

SIDE, DEPTH = 16, 32  # a tile's most rows and its columns; and the inputs of one step
STEP = 2 * SIDE * DEPTH  # bfloat16s in a step of a panel
LINE = 32  # bfloat16s in a line of the cache
SLAB_BYTES = 640 << 10  # of the left operand, which stays in the L2 cache
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18
# Linux lets a process use the tiles only once it has asked.
USABLE = all(X86_FEATURES.get(name) for name in ("amx-bf16", "avx512bf16")) and not (
    ctypes.CDLL(None).syscall(*map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA)))
)

Halves: TypeAlias = NDArray[np.int16]  # bfloat16s
_VOID, _BYTE, _SHORT, _INT, _LONG = ir.VoidType(), *map(ir.IntType, (8, 16, 32, 64))


class _BFloat(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"


def _configure(_: Any, height: Any) -> Any:
    """Tiles 0 to 3 are sums, and 4 and 5 left operands, all of this height. 6 and 7 are right."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        fields = [1, *[0] * 15, *[64, 0] * 8, *[0] * 16, *[SIDE] * 8, *[0] * 8]
        config = ir.VectorType(_BYTE, 64)(fields)
        for tile in range(6):
            config = builder.insert_element(config, builder.trunc(args[0], _BYTE), _INT(48 + tile))
        memory = builder.bitcast(cgutils.alloca_once_value(builder, config), cgutils.voidptr_t)
        call(builder, "llvm.x86.ldtilecfg", _VOID, memory)
        return context.get_dummy_value()

    return types.void(types.int64), emit


def _mover(name: str) -> Any:
    def move(_: Any, tile: Any, address: Any, stride: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            memory = builder.bitcast(args[1], cgutils.voidptr_t)
            apart = builder.mul(args[2], _LONG(address.dtype.bitwidth // 8))
            call(builder, f"llvm.x86.{name}", _VOID, _BYTE(tile.literal_value), memory, apart)
            return context.get_dummy_value()

        return types.void(tile, address, types.int64), emit

    return intrinsic(prefer_literal=True)(move)


def _dot(_: Any, sums: Any, left: Any, right: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        tiles = (_BYTE(tile.literal_value) for tile in (sums, left, right))
        call(builder, "llvm.x86.tdpbf16ps", _VOID, *tiles)
        return context.get_dummy_value()

    return types.void(sums, left, right), emit


def _fetch(_: Any, address: Any) -> Any:
    """Into the L2 cache. The address may be anywhere."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        prefetch(builder, args[0], locality=2)
        return context.get_dummy_value()

    return types.void(address), emit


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
            rounded = builder.fptrunc(builder.load(left), ir.VectorType(_BFloat(), DEPTH))
            bits = builder.bitcast(rounded, shorts)
            _put(builder, bits, builder.gep(args[2], [builder.mul(loop.index, _LONG(DEPTH))]))
            taken = builder.bitcast(builder.shl(builder.zext(bits, words), words(16)), floats)
            builder.store(builder.fsub(builder.load(left), taken), left)
        return context.get_dummy_value()

    return types.void(source, types.int64, target, types.int64), emit


def _interleave(_: Any, even: Any, odd: Any, target: Any) -> Any:
    """Make a row of a right operand's tile from `SIDE` columns of two inputs."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        both = (load(builder, each, ir.VectorType(_SHORT, SIDE)) for each in args[:2])
        order = ir.VectorType(_INT, DEPTH)([i // 2 + i % 2 * SIDE for i in range(DEPTH)])
        _put(builder, builder.shuffle_vector(*both, order), args[2])
        return context.get_dummy_value()

    return types.void(even, odd, target), emit


def _put(builder: Any, vector: Any, address: Any) -> None:
    builder.store(vector, builder.bitcast(address, vector.type.as_pointer()), align=2)


configure, fetch, split_step = map(intrinsic, (_configure, _fetch, _split_step))
interleave, dot = intrinsic(_interleave), intrinsic(prefer_literal=True)(_dot)
load_tile, stream_tile, store_tile = map(_mover, ("tileloadd64", "tileloaddt164", "tilestored64"))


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
def height_of(rows: int) -> int:
    """Of the fewest equal tiles that cover the rows. The last may overlap the one before."""
    return -(-rows // -(-rows // SIDE))


@kernel
def multiply_panel(
    a: Any, rows: int, steps: int, terms: int, panel: Any, bias: Any, y: Any, ahead: Any
) -> None:
    """`y = bias + a @ panel`, with tiles configured for `height_of(rows)`.

    `a` and `y` are a pointer and a stride. `ahead` is a pointer and how many lines to fetch from
    there at each step, so that memory is busy while the tiles compute.
    """
    height, (due, lines) = height_of(rows), ahead
    for upper in range(0, rows, 2 * height):
        both = upper + height < rows
        upper, lower = min(upper, rows - height), min(upper + height, rows - height)
        first, second = pointer(a[0], upper * a[1]), pointer(a[0], lower * a[1])
        load_tile(0, bias, 0)
        load_tile(1, pointer(bias, SIDE), 0)
        if both:
            load_tile(2, bias, 0)
            load_tile(3, pointer(bias, SIDE), 0)
        for step in range(steps):
            load_tile(6, pointer(panel, step * STEP), DEPTH)
            load_tile(7, pointer(panel, step * STEP + STEP // 2), DEPTH)
            for at in range(step * terms * DEPTH, (step + 1) * terms * DEPTH, DEPTH):
                stream_tile(4, pointer(first, at), a[1])
                dot(0, 4, 6)
                dot(1, 4, 7)
                if both:
                    stream_tile(5, pointer(second, at), a[1])
                    dot(2, 5, 6)
                    dot(3, 5, 7)
            for line in range(lines):
                fetch(pointer(due, line * LINE))
            due = pointer(due, lines * LINE)
        store_tile(0, pointer(y[0], upper * y[1]), y[1])
        store_tile(1, pointer(y[0], upper * y[1] + SIDE), y[1])
        if both:
            store_tile(2, pointer(y[0], lower * y[1]), y[1])
            store_tile(3, pointer(y[0], lower * y[1] + SIDE), y[1])


@kernel
def multiply(x: Halves, panels: Halves, bias: Floats, y: Floats, start: int, stop: int) -> None:
    """Fill the columns of `y` that the panels `start:stop` give."""
    (rows, _, terms, _), steps, width = x.shape, panels.shape[1], len(bias)
    stride, size = x.shape[1] * terms * DEPTH, steps * STEP
    slab = max(1, SLAB_BYTES // (4 * SIDE * stride)) * 2 * SIDE
    for top in range(0, rows, slab):
        height = min(slab, rows - top)
        configure(height_of(height))
        lines = -(-STEP // LINE // -(-height // (2 * SIDE)))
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
                (pointer(panels, (panel + 1) * size), lines),
            )
