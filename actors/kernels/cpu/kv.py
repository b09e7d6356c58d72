"""Reading and writing one number of the KV pages, whatever their type.

The pointer's type says what they hold, as for `tile`. A tile of 8-bit codes ends with their scales.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from actors.kernels.cpu.tile import BFLOAT16, FLOAT16, FP8, INT8, call, widen

_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
_LARGEST = {INT8: 127.0, FP8: 448 / 256}  # as `widen` reads them


def _largest_code(_: Any, pages: Any) -> Any:
    """A constant, which is 0 if the pages have no scales."""
    return types.float32(pages), lambda *_: _FLOAT(_LARGEST.get(pages.dtype, 0.0))


def _as_floats(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], _FLOAT.as_pointer())

    return types.CPointer(types.float32)(address), emit


def _read(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.extract_element(widen(builder, args[0], address.dtype, 1), _INT(0))

    return types.float32(address), emit


def _write(_: Any, address: Any, value: Any) -> Any:
    """Round to the nearest, and ties to even. A code must be within `largest_code`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        target, x = args
        if address.dtype == FLOAT16:
            x = call(builder, "llvm.maxnum.f32", _FLOAT, x, _FLOAT(-65504.0))
            x = call(builder, "llvm.minnum.f32", _FLOAT, x, _FLOAT(65504.0))
            x = builder.bitcast(builder.fptrunc(x, ir.HalfType()), target.type.pointee)
        elif address.dtype in (BFLOAT16, INT8, FP8):
            x = builder.trunc(_code(builder, x, address.dtype), target.type.pointee)
        builder.store(x, target)
        return context.get_dummy_value()

    return types.void(address, types.float32), emit


def _code(builder: Any, x: Any, stored: Any) -> Any:
    def nearest(x: Any) -> Any:
        return builder.fptosi(call(builder, "llvm.rint.f32", _FLOAT, x), _INT)

    def without(bits: Any, count: int) -> Any:
        odd = builder.and_(builder.lshr(bits, _INT(count)), _INT(1))
        raised = builder.add(bits, builder.add(odd, _INT((1 << count - 1) - 1)))
        return builder.lshr(raised, _INT(count))

    if stored == INT8:
        return nearest(x)
    bits = builder.bitcast(x, _INT)
    if stored == BFLOAT16:
        return without(bits, 16)
    size = call(builder, "llvm.fabs.f32", _FLOAT, x)
    normal = builder.sub(without(builder.bitcast(size, _INT), 20), _INT(127 - 15 << 3))
    subnormal = nearest(builder.fmul(size, _FLOAT(2.0**17)))
    code = builder.select(builder.fcmp_ordered("<", size, _FLOAT(2.0**-14)), subnormal, normal)
    return builder.or_(code, builder.and_(builder.lshr(bits, _INT(24)), _INT(128)))


largest_code, as_floats = intrinsic(_largest_code), intrinsic(_as_floats)
read, write = intrinsic(_read), intrinsic(_write)
