"""The inner loop of every matrix product, written as LLVM vectors so that it stays in registers.

An operand is a `(pointer, stride)` pair: a matrix's first element, and the elements from one of
its rows to the next. LLVM splits each vector into the host's own registers.
"""

from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from actors.kernels.cpu.compiler import X86_FEATURES

WIDENS_FLOAT16 = not X86_FEATURES or bool(X86_FEATURES.get("f16c"))
PANEL = 32 if X86_FEATURES.get("avx512f") else 16  # outputs in a tile: two vectors on x86
ROWS = 6  # at 16 columns, the sums take 12 of AVX2's 16 registers, or 24 of Arm's 32
UNROLL = 4  # steps of depth in one pass of the loop; a power of two
LEAD = 24  # steps by which a row prefetches a `b` of its own

# numpy has no bfloat16 and Numba no float16, so a pointer's integer type says which it holds.
BFLOAT16, FLOAT16, INT8, FP8 = types.int16, types.uint16, types.int8, types.uint8

_FLOAT, _INT, _LONG = ir.FloatType(), ir.IntType(32), ir.IntType(64)


def _pointer(_: Any, array: Any, offset: Any) -> Any:
    """The address `offset` elements into a contiguous array, or past another address.

    Unlike a slice, it counts no references, so it doesn't keep the array alive.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        start = args[0]
        if isinstance(array, types.Array):
            start = context.make_array(array)(context, builder, start).data
        return builder.gep(start, [args[1]])

    return types.CPointer(array.dtype)(array, types.int64), emit


def _larger(_: Any, a: Any, b: Any) -> Any:
    """The `max` of two float32s. Unlike Numba's, a running one vectorizes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return call(builder, "llvm.maxnum.f32", _FLOAT, *args)

    return types.float32(types.float32, types.float32), emit


def _fetch(_: Any, address: Any) -> Any:
    """Into the L2 cache. The address may be anywhere."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        prefetch(builder, args[0], locality=2)
        return context.get_dummy_value()

    return types.void(address), emit


def _tile(
    _: Any, width: Any, rows: Any, depth: Any, a: Any, b: Any, base: Any, out: Any, ahead: Any
) -> Any:
    """`out = base + a @ b`, for `[rows, depth]` times `[depth, width]`.

    `width` is a constant, and `rows` is 1 to `ROWS`. All are float32 but `b`, which may be 16-bit.
    Of bfloat16s, the even columns come first, and then the odd.
    If `b` has a third item, each row has a `b` of its own, that many elements after the last.

    `ahead` is any number of pointers, which may point anywhere, and then their stride. Each step
    of `depth` also prefetches a row of one of them, in turn.
    """
    return _typed_tile(_widen_pairs, width, a, b, base, out, ahead)


def _page_tile(
    _: Any, width: Any, rows: Any, depth: Any, a: Any, b: Any, base: Any, out: Any, ahead: Any
) -> Any:
    """A `tile` whose `b` is in the KV pages: of any type that `widen` reads, and in order."""
    return _typed_tile(widen, width, a, b, base, out, ahead)


def _typed_tile(widen: Any, width: Any, a: Any, b: Any, base: Any, out: Any, ahead: Any) -> Any:
    if not isinstance(width, types.IntegerLiteral):
        return None
    read = partial(widen, stored=b[0].dtype, width=width.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = [cgutils.unpack_tuple(builder, operand) for operand in args[3:]]
        done = builder.append_basic_block()
        switch = builder.switch(args[1], done)
        for height in range(1, ROWS + 1):
            case = builder.append_basic_block()
            switch.add_case(_LONG(height), case)
            builder.position_at_end(case)
            _emit_tile(builder, height, width.literal_value, args[2], read, operands)
            builder.branch(done)
        builder.position_at_end(done)
        return context.get_dummy_value()

    return types.void(width, types.int64, types.int64, a, b, base, out, ahead), emit


def _emit_tile(builder: Any, rows: int, width: int, depth: Any, read: Any, operands: Any) -> None:
    a, b, base, out, ahead = operands
    floats = ir.VectorType(_FLOAT, width)

    def row(operand: Any, index: Any) -> Any:
        return builder.gep(operand[0], [builder.mul(operand[1], index)])

    starts = [load(builder, row(base, _LONG(r)), floats) for r in range(rows)]
    sums = [cgutils.alloca_once_value(builder, start) for start in starts]
    lefts = [_register(builder, a[0], builder.mul(a[1], _LONG(r))) for r in range(rows)]
    rights, *streams = (cgutils.alloca_once_value(builder, each) for each in (b[0], *ahead[:-1]))

    def step(index: Any) -> None:
        own, due, *waiting = map(builder.load, (rights, *streams))
        prefetch(builder, due)
        builder.store(_register(builder, own, b[1]), rights)
        turns = *waiting, _register(builder, due, ahead[-1])
        for address, stream in zip(turns, streams, strict=True):
            builder.store(address, stream)
        for r, total in enumerate(sums):
            if len(b) > 2:
                own = builder.gep(own, [b[2]]) if r else own
                prefetch(builder, row((own, b[1]), _LONG(LEAD)))
            right = read(builder, own)  # LLVM merges any repeats
            left = splat(builder, builder.load(builder.gep(lefts[r], [index])), width)
            added = call(
                builder, f"llvm.fmuladd.v{width}f32", floats, left, right, builder.load(total)
            )
            builder.store(added, total)
        # A barrier, as loads moved up from later steps would push the sums out of registers.
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)

    # Unrolling helps a tall tile. A short one waits for memory, and reads it slower unrolled.
    whole = builder.and_(depth, _LONG(-UNROLL)) if rows > ROWS // 2 else _LONG(0)
    for start, stop, steps in (_LONG(0), whole, UNROLL), (whole, depth, 1):
        with cgutils.for_range_slice(builder, start, stop, _LONG(steps)) as (index, _):
            for turn in range(steps):
                step(builder.add(index, _LONG(turn)))
    for r, total in enumerate(sums):
        target = builder.bitcast(row(out, _LONG(r)), floats.as_pointer())
        builder.store(builder.load(total), target, align=4)


def _register(builder: Any, address: Any, offset: Any) -> Any:
    """`address + offset`, opaque so that LLVM keeps it rather than derive it again at each step."""
    signature = ir.FunctionType(address.type, [address.type])
    return builder.asm(signature, "", "=r,0", [builder.gep(address, [offset])], side_effect=False)


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def splat(builder: Any, value: Any, width: int) -> Any:
    vector = builder.insert_element(ir.VectorType(value.type, width)(None), value, _INT(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT, width)([0] * width))


def prefetch(builder: Any, address: Any, locality: int = 3) -> None:
    address = builder.bitcast(address, cgutils.voidptr_t)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _INT(0), _INT(locality), _INT(1))


def load(builder: Any, address: Any, vector: Any) -> Any:
    return builder.load(builder.bitcast(address, vector.as_pointer()), align=1)


def widen(builder: Any, address: Any, stored: Any, width: int) -> Any:
    """`width` stored numbers as float32. An fp8 comes out as a 256th of its usual value."""
    floats, words = ir.VectorType(_FLOAT, width), ir.VectorType(_INT, width)
    numbers = load(builder, address, ir.VectorType(address.type.pointee, width))
    if stored == INT8:
        return builder.sitofp(numbers, floats)
    if stored == BFLOAT16:
        tops = builder.shl(builder.zext(numbers, words), words([16] * width))
        return builder.bitcast(tops, floats)
    if stored == FP8:  # Its bits are moved into a float16, whose exponent has a larger bias.
        shorts = ir.VectorType(ir.IntType(16), width)
        moved = builder.shl(builder.sext(numbers, shorts), shorts([7] * width))
        numbers = builder.and_(moved, shorts([~0x4000] * width))
    if stored in (FLOAT16, FP8):
        return builder.fpext(builder.bitcast(numbers, ir.VectorType(ir.HalfType(), width)), floats)
    return numbers


def _widen_pairs(builder: Any, address: Any, stored: Any, width: int) -> Any:
    if stored != BFLOAT16:
        return widen(builder, address, stored, width)
    # A bfloat16 is the top half of a float32, so one shift and one mask widen a pair.
    words = ir.VectorType(_INT, width // 2)
    pairs = load(builder, address, words)
    even = builder.shl(pairs, words([16] * words.count))
    odd = builder.and_(pairs, words([-1 << 16] * words.count))
    both = builder.shuffle_vector(even, odd, ir.VectorType(_INT, width)(list(range(width))))
    return builder.bitcast(both, ir.VectorType(_FLOAT, width))


pointer, larger, fetch = map(intrinsic, (_pointer, _larger, _fetch))
tile, page_tile = map(intrinsic(prefer_literal=True), (_tile, _page_tile))
