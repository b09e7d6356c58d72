"""Matrix products over 8-bit and 4-bit weights.

A lone row only waits for memory, so it decodes the weights in registers. More rows share a piece
that is decoded into the L1 cache. Both add the same products in the same order.

The bytes are a header, and then for each panel and each group of inputs: the panel's scales, its
zeros, and a row of codes for each input. A 4-bit row has its first half in the bytes' low halves.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray
from torch.nn import functional

from actors.kernels.cpu.compiler import kernel
from actors.kernels.cpu.rowwise import Floats
from actors.kernels.cpu.tile import PANEL, ROWS, call, load, pointer, prefetch, splat, tile
from actors.kernels.weights import FORMATS, Quantized, split_nibbles

INT8, FP8, INT4, FP4 = range(len(FORMATS))
HEADER, TERMS = 64, 5 * PANEL  # bytes: the format and the group's size; the scales and the zeros
STREAMS = 4  # panels that a lone row reads at once
LEAD = 1536  # bytes by which each is prefetched
PIECE = 4096 // PANEL  # inputs that are decoded at once
SLAB_BYTES = 256 << 10  # of input, which stays in the L2 cache while the weights stream past
# A small float's bits are moved into a float16, whose exponent has a larger bias.
_REBIAS = {"fp8": 2.0**8, "fp4": 2.0**14}
_BYTE, _SHORT, _LONG = ir.IntType(8), ir.IntType(16), ir.IntType(64)
_FLOATS = ir.VectorType(ir.FloatType(), PANEL)

Bytes = NDArray[np.uint8]


def size_of(matrix: Quantized) -> int:
    row = matrix.codes.shape[1] + 5 * matrix.scales.shape[1]
    return HEADER + -(-len(matrix.codes) // PANEL) * PANEL * row


def pack(matrix: Quantized, memory: Bytes) -> None:
    memory[:16].view(np.int64)[:] = FORMATS.index(matrix.format), matrix.group
    groups, rows = matrix.scales.shape[1], PANEL * max(1, (1 << 15) // matrix.shape[1])
    panels = torch.from_numpy(memory[HEADER:]).view(-(-len(matrix.codes) // PANEL), groups, -1)
    for first in range(0, len(matrix.codes), rows):  # a few at a time, for small temporaries
        some, target = matrix[first : first + rows], panels[first // PANEL :][: rows // PANEL]
        some = some.map(lambda tensor: functional.pad(tensor, (0, 0, 0, -len(tensor) % PANEL)))
        scales = _by_panel(some.scales.float() * _REBIAS.get(matrix.format, 1))
        target[..., : 4 * PANEL] = scales.contiguous().view(torch.uint8)
        zeros = 0 if some.zeros is None else _by_panel(some.zeros.view(torch.uint8))
        target[..., 4 * PANEL : TERMS] = zeros
        codes = _by_panel(some.codes if matrix.format[-1] == "8" else split_nibbles(some.codes))
        if matrix.format[-1] == "4":
            codes = codes[..., : PANEL // 2] | codes[..., PANEL // 2 :] << 4
        target[..., TERMS:] = codes.reshape(len(codes), groups, -1)


def _by_panel(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1, PANEL, tensor.shape[1]).transpose(1, 2)


class _Decoder:
    """Emits the code that decodes one group of one panel."""

    def __init__(self, builder: Any, format: int, group: Any) -> None:
        self._builder, self._format, self._codes = (
            builder,
            format,
            builder.gep(group, [_LONG(TERMS)]),
        )
        self._scales = load(builder, group, _FLOATS)
        zeros = load(builder, builder.gep(group, [_LONG(4 * PANEL)]), ir.VectorType(_BYTE, PANEL))
        self._shifts = builder.fmul(builder.fneg(builder.sitofp(zeros, _FLOATS)), self._scales)

    def weights(self, index: Any, *, ahead: bool) -> Any:
        builder, width = self._builder, PANEL if self._format <= FP8 else PANEL // 2
        address = builder.gep(self._codes, [builder.mul(index, _LONG(width))])
        if ahead:
            prefetch(builder, builder.gep(address, [_LONG(LEAD)]))
        codes = load(builder, address, ir.VectorType(_BYTE, width))
        if self._format in (INT4, FP4):
            wide = ir.VectorType(ir.IntType(32) if self._format == INT4 else _SHORT, width)
            pairs, order = builder.zext(codes, wide), ir.VectorType(ir.IntType(32), PANEL)
            halves = builder.and_(pairs, _all(pairs, 15)), builder.lshr(pairs, _all(pairs, 4))
            codes = builder.shuffle_vector(*halves, order(list(range(PANEL))))
        if self._format in (INT8, INT4):
            return _fma(builder, builder.sitofp(codes, _FLOATS), self._scales, self._shifts)
        if self._format == FP8:
            shorts = builder.sext(codes, ir.VectorType(_SHORT, PANEL))
            bits = builder.and_(builder.shl(shorts, _all(shorts, 7)), _all(shorts, ~0x4000))
        else:  # Two copies, of which one gives the sign and the other the rest.
            both = builder.or_(*(builder.shl(codes, _all(codes, shift)) for shift in (9, 12)))
            bits = builder.and_(both, _all(codes, 0x0E00 - 0x8000))
        values = builder.fpext(builder.bitcast(bits, ir.VectorType(ir.HalfType(), PANEL)), _FLOATS)
        return _fma(builder, values, self._scales, self._shifts)


def _all(like: Any, value: int) -> Any:
    return like.type([value] * like.type.count)


def _fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{PANEL}f32", _FLOATS, a, b, c)


def _store(builder: Any, value: Any, address: Any) -> None:
    builder.store(value, builder.bitcast(address, _FLOATS.as_pointer()), align=4)


def _for_each_format(builder: Any, format: Any) -> Any:
    """Whatever the loop's body emits is run for that format alone."""
    switch = builder.switch(format, done := builder.append_basic_block())
    for number in range(len(FORMATS)):
        switch.add_case(_LONG(number), case := builder.append_basic_block())
        builder.position_at_end(case)
        yield number
        builder.branch(done)
    builder.position_at_end(done)


def _decode(_: Any, format: Any, group: Any, start: Any, stop: Any, out: Any) -> Any:
    """Write the group's inputs `start:stop` to `out`, as float32 `[inputs, PANEL]`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        format, group, start, stop, out = args
        for number in _for_each_format(builder, format):
            decoder = _Decoder(builder, number, group)
            with cgutils.for_range_slice(builder, start, stop, _LONG(1)) as (index, count):
                target = builder.gep(out, [builder.mul(count, _LONG(PANEL))])
                _store(builder, decoder.weights(index, ahead=True), target)
        return context.get_dummy_value()

    return types.void(types.int64, group, types.int64, types.int64, out), emit


def _add_row(_: Any, format: Any, depth: Any, x: Any, groups: Any, outs: Any) -> Any:
    """Add `x` times each of `groups` to its place in `outs`. A pair may be repeated."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        format, depth, x = args[:3]
        groups, outs = (cgutils.unpack_tuple(builder, each) for each in args[3:])
        for number in _for_each_format(builder, format):
            decoders = [_Decoder(builder, number, group) for group in groups]
            sums = [cgutils.alloca_once_value(builder, load(builder, o, _FLOATS)) for o in outs]
            with cgutils.for_range(builder, depth) as loop:
                left = splat(builder, builder.load(builder.gep(x, [loop.index])), PANEL)
                for decoder, total in zip(decoders, sums, strict=True):
                    weights = decoder.weights(loop.index, ahead=True)
                    builder.store(_fma(builder, left, weights, builder.load(total)), total)
            for out, total in zip(outs, sums, strict=True):
                _store(builder, builder.load(total), out)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, x, groups, outs), emit


decode, add_row = intrinsic(_decode), intrinsic(_add_row)


@kernel
def _layout(memory: Bytes, depth: int) -> tuple[int, int, int, int]:
    """The format, the inputs in a group, and the bytes of a group and of a panel."""
    format, group = memory[:16].view(np.int64)
    size = TERMS + group * (PANEL if format <= FP8 else PANEL // 2)
    return format, group, size, depth // group * size


@kernel
def _decode_piece(panel: Any, layout: Any, start: int, stop: int, out: Floats) -> None:
    format, group, size, _ = layout
    for number in range(start // group, -(-stop // group)):
        first, origin = max(start, number * group), number * group
        own, target = pointer(panel, number * size), pointer(out, (first - start) * PANEL)
        decode(format, own, first - origin, min(stop - origin, group), target)


@kernel
def _multiply_row(x: Floats, memory: Bytes, bias: Floats, y: Floats, start: int, stop: int) -> None:
    format, group, size, stride = _layout(memory, x.shape[1])
    apart = -(-(stop - start) // STREAMS)
    for column in range(start * PANEL, stop * PANEL):
        y[0, column] = bias[column]
    for a in range(start, start + apart):
        b = a + apart if a + apart < stop else a
        c = a + 2 * apart if a + 2 * apart < stop else a
        d = a + 3 * apart if a + 3 * apart < stop else a
        outs = (
            pointer(y, a * PANEL),
            pointer(y, b * PANEL),
            pointer(y, c * PANEL),
            pointer(y, d * PANEL),
        )
        for number in range(x.shape[1] // group):
            at = pointer(memory, HEADER + number * size)
            groups = (
                pointer(at, a * stride),
                pointer(at, b * stride),
                pointer(at, c * stride),
                pointer(at, d * stride),
            )
            add_row(format, group, pointer(x, number * group), groups, outs)


@kernel
def multiply(x: Floats, memory: Bytes, bias: Floats, y: Floats, start: int, stop: int) -> None:
    """Fill the columns of `y` that the panels `start:stop` give."""
    (rows, depth), width = x.shape, len(bias)
    if rows == 1:
        _multiply_row(x, memory, bias, y, start, stop)
        return
    layout, piece = _layout(memory, depth), np.empty((PIECE, PANEL), np.float32)
    slab = max(8, SLAB_BYTES // (4 * depth * ROWS)) * ROWS
    for top in range(0, rows, slab):
        for panel in range(start, stop):
            codes = pointer(memory, HEADER + panel * layout[3])
            for first in range(0, depth, PIECE):
                _decode_piece(codes, layout, first, min(first + PIECE, depth), piece)
                for row in range(top, min(top + slab, rows), ROWS):
                    sums = pointer(y, row * width + panel * PANEL), width
                    tile(
                        PANEL,
                        min(ROWS, rows - row),
                        min(PIECE, depth - first),
                        (pointer(x, row * depth + first), depth),
                        (pointer(piece, 0), PANEL),
                        sums if first else (pointer(bias, panel * PANEL), np.int64(0)),
                        sums,
                        (pointer(x, 0), 0),  # nothing more to fetch
                    )


@kernel
def take_rows(memory: Bytes, indices: NDArray[np.int64], out: Floats) -> None:
    depth = out.shape[1]
    layout, panel = _layout(memory, depth), np.empty((depth, PANEL), np.float32)
    for row, index in enumerate(indices):
        _decode_piece(pointer(memory, HEADER + index // PANEL * layout[3]), layout, 0, depth, panel)
        for column in range(depth):
            out[row, column] = panel[column, index % PANEL]
