"""`pairs`' product on Intel's AMX tiles."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from actors.kernels.cpu.avx512_bf16 import DEPTH, LINE, SIDE, STEP
from actors.kernels.cpu.compiler import kernel
from actors.kernels.cpu.tile import call, fetch, pointer

_VOID, _BYTE, _INT, _LONG = ir.VoidType(), *map(ir.IntType, (8, 32, 64))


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


configure, dot = intrinsic(_configure), intrinsic(prefer_literal=True)(_dot)
load_tile, stream_tile, store_tile = map(_mover, ("tileloadd64", "tileloaddt164", "tilestored64"))


@kernel
def height_of(rows: int) -> int:
    """Of the fewest equal tiles that cover the rows. The last may overlap the one before."""
    return -(-rows // -(-rows // SIDE))


@kernel
def prepare(rows: int) -> None:
    configure(height_of(rows))


@kernel
def multiply_panel(
    a: Any, rows: int, steps: int, terms: int, panel: Any, bias: Any, y: Any, ahead: Any
) -> None:
    height, due, lines = height_of(rows), ahead[0], -(-ahead[1] // -(-rows // (2 * SIDE)))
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
