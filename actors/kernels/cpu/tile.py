"""The inner loop of every matrix product, written as LLVM vectors so that it stays in registers.

An operand is a `(pointer, stride)` pair: a matrix's first element, and the elements from one of
its rows to the next. LLVM splits each vector into the host's own registers.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

ROWS = 6  # at 16 columns, the sums take 12 of AVX2's 16 registers, or 24 of Arm's 32

# numpy has no bfloat16 and Numba no float16, so a pointer's integer type says which it holds.
BFLOAT16, FLOAT16 = types.int16, types.uint16

_FLOAT, _INT, _LONG = ir.FloatType(), ir.IntType(32), ir.IntType(64)


def _pointer(_: Any, array: Any, offset: Any) -> Any:
    """The address of a contiguous array's element. Unlike a slice, it counts no references."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]])

    return types.CPointer(array.dtype)(array, types.int64), emit


def _tile(
    _: Any, width: Any, rows: Any, depth: Any, a: Any, b: Any, base: Any, out: Any, ahead: Any
) -> Any:
    """`out = base + a @ b`, for `[rows, depth]` times `[depth, width]`.

    `width` is a constant, and `rows` is 1 to `ROWS`. All are float32 but `b`, which may be 16-bit.
    Each step of `depth` also prefetches one row of `ahead`, which may point anywhere.
    """
    if not isinstance(width, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = [cgutils.unpack_tuple(builder, operand) for operand in args[3:]]
        done = builder.append_basic_block()
        switch = builder.switch(args[1], done)
        for height in range(1, ROWS + 1):
            case = builder.append_basic_block()
            switch.add_case(_LONG(height), case)
            builder.position_at_end(case)
            _emit_tile(builder, height, width.literal_value, args[2], b[0].dtype, operands)
            builder.branch(done)
        builder.position_at_end(done)
        return context.get_dummy_value()

    return types.void(width, types.int64, types.int64, a, b, base, out, ahead), emit


def _emit_tile(builder: Any, rows: int, width: int, depth: Any, stored: Any, operands: Any) -> None:
    a, b, base, out, ahead = operands
    floats = ir.VectorType(_FLOAT, width)

    def row(operand: Any, index: Any) -> Any:
        return builder.gep(operand[0], [builder.mul(operand[1], index)])

    starts = [_load(builder, row(base, _LONG(r)), floats) for r in range(rows)]
    sums = [cgutils.alloca_once_value(builder, start) for start in starts]
    with cgutils.for_range(builder, depth) as loop:
        upcoming = builder.bitcast(row(ahead, loop.index), cgutils.voidptr_t)
        call(builder, "llvm.prefetch.p0", ir.VoidType(), upcoming, _INT(0), _INT(3), _INT(1))
        right = _widen(builder, row(b, loop.index), stored, width)
        for r, total in enumerate(sums):
            value = builder.load(builder.gep(row(a, _LONG(r)), [loop.index]))
            left = builder.insert_element(floats(None), value, _INT(0))
            left = builder.shuffle_vector(left, left, ir.VectorType(_INT, width)([0] * width))
            added = call(
                builder, f"llvm.fmuladd.v{width}f32", floats, left, right, builder.load(total)
            )
            builder.store(added, total)
    for r, total in enumerate(sums):
        target = builder.bitcast(row(out, _LONG(r)), floats.as_pointer())
        builder.store(builder.load(total), target, align=4)


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _load(builder: Any, address: Any, vector: Any) -> Any:
    return builder.load(builder.bitcast(address, vector.as_pointer()), align=2)


def _widen(builder: Any, address: Any, stored: Any, width: int) -> Any:
    """`width` stored numbers as float32. Bfloat16s come out as the even ones, then the odd."""
    floats = ir.VectorType(_FLOAT, width)
    if stored == FLOAT16:
        return builder.fpext(_load(builder, address, ir.VectorType(ir.HalfType(), width)), floats)
    if stored != BFLOAT16:
        return _load(builder, address, floats)
    # A bfloat16 is the top half of a float32, so one shift and one mask widen a pair.
    words = ir.VectorType(_INT, width // 2)
    pairs = _load(builder, address, words)
    even = builder.shl(pairs, words([16] * words.count))
    odd = builder.and_(pairs, words([-1 << 16] * words.count))
    both = builder.shuffle_vector(even, odd, ir.VectorType(_INT, width)(list(range(width))))
    return builder.bitcast(both, floats)


pointer = intrinsic(_pointer)
tile = intrinsic(prefer_literal=True)(_tile)
