"""Reading and writing the KV pages in Triton, as `actors.kernels.kv` does in torch.

`pages` points at a block, or is a column of such pointers. `tiles` and `offsets` say which of the
block's tiles each head or token is in, and its place there. Fp8 goes by its bits, since only sm_89
and later can convert it.
"""

import triton
import triton.language as tl


@triton.jit
def _addresses(pages, tiles, offsets, BLOCK_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr):
    """Of each row's first element, and of its scale if the pages have scales."""
    WIDTH: tl.constexpr = HEAD_DIM + 4 * (pages.dtype.element_ty.primitive_bitwidth == 8)
    starts = tiles * (BLOCK_SIZE * WIDTH)
    scales = pages.to(tl.pointer_type(tl.float32)) + (starts + BLOCK_SIZE * HEAD_DIM) // 4 + offsets
    return pages + starts + offsets * HEAD_DIM, scales


@triton.jit
def widen_fp8(codes):
    """Bytes as float32. Their bits are moved into a float16, whose exponent has a larger bias."""
    bits = (codes.to(tl.int32) & 127) << 7 | (codes.to(tl.int32) & 128) << 8
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def load(pages, tiles, offsets, lanes, wanted, BLOCK_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr):
    """The `wanted` rows, and zeros elsewhere, as floats of some type."""
    rows, scales = _addresses(pages, tiles, offsets, BLOCK_SIZE, HEAD_DIM)
    x = tl.load(rows + lanes, mask=wanted & (lanes < HEAD_DIM), other=0)
    if pages.dtype.element_ty == tl.uint8:
        x = widen_fp8(x)
    if pages.dtype.element_ty.primitive_bitwidth == 8:
        x = x.to(tl.float32) * tl.load(scales, mask=wanted, other=0.0)
    return x


@triton.jit
def _nearest(x):
    """The integer, with ties to even: a sum this large has no bits left for a fraction."""
    return (x + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000


@triton.jit
def _fp8(x):
    size = tl.abs(x)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    return tl.where(size < 0.015625, _nearest(size * 512.0), normal) | tl.where(x < 0, 128, 0)


@triton.jit
def store(
    x, pages, tiles, offsets, lanes, wanted, BLOCK_SIZE: tl.constexpr, HEAD_DIM: tl.constexpr
):
    """Write the `wanted` rows of `x`."""
    rows, scales = _addresses(pages, tiles, offsets, BLOCK_SIZE, HEAD_DIM)
    if pages.dtype.element_ty.primitive_bitwidth == 8:
        x = tl.where(lanes < HEAD_DIM, x.to(tl.float32), 0.0)
        peaks = tl.maximum(tl.max(tl.abs(x), 1), 1e-20)[:, None]
        if pages.dtype.element_ty == tl.int8:
            x = _nearest(x * (127.0 / peaks))
            tl.store(scales, peaks / 127.0, mask=wanted)
        else:
            x = _fp8(x * (448.0 / peaks))
            tl.store(scales, peaks / 448.0, mask=wanted)
    elif pages.dtype.element_ty == tl.float16 and x.dtype != tl.float16:
        x = tl.minimum(tl.maximum(x.to(tl.float32), -65504.0), 65504.0)
    tl.store(rows + lanes, x.to(pages.dtype.element_ty), mask=wanted & (lanes < HEAD_DIM))
