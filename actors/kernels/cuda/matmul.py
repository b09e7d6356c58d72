"""The Triton kernel for products with quantized weights, and with each row's own expert."""

import triton
import triton.language as tl

from actors.kernels.cuda.kv import widen_fp8


@triton.jit
def _values(codes, columns, first, inside, IN: tl.constexpr, K: tl.constexpr, FORMAT: tl.constexpr):
    """`[columns, K]` codes from the input `first` on, as float32. `FORMAT` indexes `FORMATS`.

    A small float's bits are moved into a float16, since only sm_89 and later can convert it.
    """
    if FORMAT >= 2:
        halves = first // 2 + tl.arange(0, K // 2)[None, :]
        pairs = tl.load(codes + columns * (IN // 2) + halves, inside & (halves < IN // 2), other=0)
        raw = tl.interleave(pairs & 15, pairs >> 4)
    else:
        inputs = first + tl.arange(0, K)[None, :]
        raw = tl.load(codes + columns * IN + inputs, inside & (inputs < IN), other=0)
    if FORMAT == 0:
        values = raw.to(tl.int8, bitcast=True).to(tl.float32)
    elif FORMAT == 1:
        values = widen_fp8(raw)
    elif FORMAT == 3:
        bits = (raw.to(tl.int32) & 7) << 9 | (raw.to(tl.int32) & 8) << 12
        values = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0
    else:
        values = raw.to(tl.float32)
    return values


@triton.jit(do_not_specialize=["rows"])
def matmul(
    x,
    codes,
    scales,
    zeros,
    bias,
    ends,
    result,
    rows,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    GROUP: tl.constexpr,
    FORMAT: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_LANES: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
):
    """Write `M` rows and `N` columns of `result`. The grid is `(tiles of rows, of columns)`.

    Without `scales`, the `FORMAT` is -1 and `codes` are floats. With `ends`, the experts' matrices
    lie one under another, and each expert's rows start a new tile. Spare tiles return at once.
    """
    expert, top, stop = 0, tl.program_id(0) * M, rows
    if ends is not None:
        numbers = tl.arange(0, EXPERT_LANES)
        stops = tl.load(ends + numbers, numbers < EXPERTS, other=0).to(tl.int32)
        starts = tl.load(ends + numbers - 1, (numbers > 0) & (numbers < EXPERTS), other=0)
        padded = tl.cdiv(stops - starts.to(tl.int32), M) * M
        before = tl.cumsum(padded, 0) - padded
        own = (before <= top) & (top < before + padded)
        expert, stop = tl.sum(tl.where(own, numbers, 0)), tl.sum(tl.where(own, stops, 0))
        top = tl.sum(tl.where(own, starts.to(tl.int32) + top - before, 0))
    if top >= stop:
        return
    lines = (top + tl.arange(0, M)).to(tl.int64)[:, None]
    outputs = tl.program_id(1) * N + tl.arange(0, N)
    stacked = (outputs + expert * OUT).to(tl.int64)
    columns, inside = stacked[:, None], (outputs < OUT)[:, None]
    total = tl.zeros([M, N], tl.float32)
    for first in range(0, IN, K):
        inputs = first + tl.arange(0, K)[None, :]
        left = tl.load(x + lines * IN + inputs, (lines < stop) & (inputs < IN), other=0.0)
        weights = _values(codes, columns, first, inside, IN, K, FORMAT)
        if scales is not None:
            if GROUP % K == 0 or GROUP == IN:
                terms = columns * (IN // GROUP) + first // GROUP
            else:
                terms = columns * (IN // GROUP) + tl.minimum(inputs, IN - 1) // GROUP
            if zeros is not None:
                weights -= tl.load(zeros + terms, inside, other=0).to(tl.float32)
            weights *= tl.load(scales + terms, inside, other=0.0).to(tl.float32)
        total = tl.dot(left, tl.trans(weights.to(left.dtype)), total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + stacked, outputs < OUT, other=0.0).to(tl.float32)[None, :]
    wanted = (lines < stop) & (outputs < OUT)[None, :]
    tl.store(result + lines * OUT + outputs[None, :], total.to(result.dtype.element_ty), wanted)
