"""What compiled threads need to share work without Python: atomics, waiting, raw addresses."""

import platform
from typing import Any

from llvmlite import ir
from numba import carray, types
from numba.extending import intrinsic

from actors.kernels.cpu.compiler import kernel
from actors.kernels.cpu.tile import call

# A thread that waits longer has a partner that lost its core. Sleeping lets it have this one.
SPINS = 4000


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


increment, peek, rest, address = map(intrinsic, (_increment, _peek, _rest, _address))


@kernel
def wait_for(counter: Any, value: int) -> None:
    spins = 0
    while peek(counter) < value:
        rest((spins := spins + 1) > SPINS)


@kernel
def like(array: Any, at: int) -> Any:
    """The array of the same type and shape that is at that address. Its owner must keep it."""
    return carray(address(array, at), array.shape)
