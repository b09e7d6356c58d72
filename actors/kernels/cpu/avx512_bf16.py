"""`pairs`' product on AVX-512's vectors. It does twice the work of a float32 instruction."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from actors.kernels.cpu.compiler import X86_FEATURES, kernel
from actors.kernels.cpu.tile import call, load, pointer, prefetch, splat

SIDE, DEPTH = 16, 32  # the columns in half a panel, and the inputs of one step
STEP = 2 * SIDE * DEPTH  # bfloat16s in a step of a panel
LINE = 32  # bfloat16s in a line of the cache
ROWS = 8  # whose sums take 16 of the 32 registers
USABLE = bool(X86_FEATURES.get("avx512bf16"))

_INT, _LONG = ir.IntType(32), ir.IntType(64)


class _BFloat(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"


BFLOATS = ir.VectorType(_BFloat(), DEPTH)


def _tile(_: Any, rows: Any, steps: Any, a: Any, panel: Any, bias: Any, y: Any, ahead: Any) -> Any:
    """Of 1 to `ROWS` rows. `ahead` is a pointer, and how far it moves for each line of `panel`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        a, y, ahead = (cgutils.unpack_tuple(builder, args[index]) for index in (2, 5, 6))
        done = builder.append_basic_block()
        switch = builder.switch(args[0], done)
        for height in range(1, ROWS + 1):
            switch.add_case(_LONG(height), case := builder.append_basic_block())
            builder.position_at_end(case)
            _emit_tile(builder, height, args[1], (a, args[3], args[4], y, ahead))
            builder.branch(done)
        builder.position_at_end(done)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, a, panel, bias, y, ahead), emit


def _emit_tile(builder: Any, rows: int, steps: Any, operands: Any) -> None:
    a, panel, bias, y, (ahead, pace) = operands
    floats, halves = ir.VectorType(ir.FloatType(), SIDE), BFLOATS

    def at(address: Any, count: Any, stride: int) -> Any:
        return builder.gep(address, [builder.mul(count, _LONG(stride))])

    starts = [load(builder, at(bias, _LONG(half), SIDE), floats) for half in (0, 1)]
    sums = [[cgutils.alloca_once_value(builder, each) for each in starts] for _ in range(rows)]
    lefts, due = (
        [at(a[0], a[1], row) for row in range(rows)],
        cgutils.alloca_once_value(builder, ahead),
    )
    with cgutils.for_range(builder, steps) as step, cgutils.for_range(builder, _LONG(SIDE)) as pair:
        first = at(at(panel, step.index, STEP), pair.index, DEPTH)
        rights = [load(builder, at(first, _LONG(half), STEP // 2), halves) for half in (0, 1)]
        for _ in rights:
            prefetch(builder, builder.load(due), locality=2)
            builder.store(at(builder.load(due), pace, 1), due)
        for left, totals in zip(lefts, sums, strict=True):
            both = load(builder, at(at(left, step.index, DEPTH), pair.index, 2), _INT)
            spread = builder.bitcast(splat(builder, both, SIDE), halves)
            for right, total in zip(rights, totals, strict=True):
                terms = builder.load(total), right, spread
                builder.store(
                    call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", floats, *terms), total
                )
    for row, totals in enumerate(sums):
        for half, total in enumerate(totals):
            target = builder.bitcast(
                at(at(y[0], y[1], row), _LONG(half), SIDE), floats.as_pointer()
            )
            builder.store(builder.load(total), target, align=4)


tile = intrinsic(_tile)


@kernel
def prepare(rows: int) -> None:
    pass


@kernel
def multiply_panel(
    a: Any, rows: int, steps: int, terms: int, panel: Any, bias: Any, y: Any, ahead: Any
) -> None:
    """It takes one term."""
    tiles = -(-rows // ROWS)
    pace = -(-ahead[1] // tiles)  # A step has as many lines as a line has numbers.
    for index in range(tiles):
        top, bottom = rows * index // tiles, rows * (index + 1) // tiles
        left, out = (pointer(a[0], top * a[1]), a[1]), (pointer(y[0], top * y[1]), y[1])
        due = pointer(ahead[0], index * steps * pace * LINE)
        tile(bottom - top, steps, left, panel, bias, out, (due, pace))
