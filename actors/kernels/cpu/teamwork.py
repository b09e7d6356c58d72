"""What compiled threads need to share work without Python: atomics, waiting, raw addresses."""

import platform
import time
from typing import Any

from llvmlite import ir
from numba import carray, types
from numba.core import cgutils
from numba.extending import intrinsic

from actors.kernels.cpu.compiler import kernel
from actors.kernels.cpu.tile import call, pointer

# A thread that waits longer has a partner that lost its core. Sleeping lets it have this one.
SPINS = 4000
NEVER = 1 << 62  # nanoseconds


def _increment(_: Any, counter: Any) -> Any:
    """Returns the value before."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", args[0], ir.IntType(64)(1), "acq_rel")

    return types.int64(counter), emit


def _peek(_: Any, counter: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(args[0], "acquire", 8)

    return types.int64(counter), emit


def _rest(_: Any, sleep: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        with builder.if_then(args[0]):
            call(builder, "usleep", ir.IntType(32), ir.IntType(32)(1))
        if platform.machine() == "x86_64":
            call(builder, "llvm.x86.sse2.pause", ir.VoidType())
        return context.get_dummy_value()

    return types.void(types.boolean), emit


def _address(_: Any, array: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[1], context.get_value_type(signature.return_type))

    return types.CPointer(array.dtype)(array, types.int64), emit


def _nanoseconds(_: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        long, short = ir.IntType(64), ir.IntType(32)
        parts = cgutils.alloca_once(builder, long, size=2)
        call(builder, "clock_gettime", short, short(time.CLOCK_MONOTONIC), parts)
        whole, part = (builder.load(builder.gep(parts, [long(index)])) for index in (0, 1))
        return builder.add(builder.mul(whole, long(10**9)), part)

    return types.int64(), emit


def _borrowed(_: Any, items: Any) -> Any:
    """The tuple, with arrays that count no references. Threads would contend for those counts."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = cgutils.unpack_tuple(builder, args[0])
        for index, kind in enumerate(items):
            if isinstance(kind, types.Array):
                array = context.make_array(kind)(context, builder, values[index])
                array.meminfo = cgutils.get_null_value(array.meminfo.type)
                values[index] = array._getvalue()
        return context.make_tuple(builder, items, values)

    return items(items), emit


increment, peek, rest, address = map(intrinsic, (_increment, _peek, _rest, _address))
nanoseconds, borrowed = intrinsic(_nanoseconds), intrinsic(_borrowed)


@kernel
def claim(board: Any, pieces: int, first: int, patience: int) -> int:
    """A piece of work to do, or -1 once all are finished.

    The `board` counts each piece's takers, then each one's finishers, and then the pieces that are
    finished. After `patience` nanoseconds, a piece that is still out gets a second taker.
    """
    began, takers, spins = 0, 0, 0
    while peek(pointer(board, 2 * pieces)) < pieces:
        for turn in range(first, first + pieces if takers or not spins else 0):
            own = pointer(board, turn % pieces)
            if peek(own) == takers and not peek(pointer(own, pieces)) and increment(own) == takers:
                return turn % pieces
        began = began or nanoseconds()
        takers = int(nanoseconds() - began > patience)
        rest((spins := spins + 1) > SPINS)
    return -1


@kernel
def like(array: Any, at: Any) -> Any:
    """The array of the same type and shape that is at that address. Its owner must keep it."""
    return carray(address(array, at), array.shape)
