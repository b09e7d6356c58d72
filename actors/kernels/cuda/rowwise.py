"""The Triton kernels that treat each row alone. `Kernels` documents their arrays.

Rows are the grid's first axis, the only one that may pass 65,535. Arithmetic is in float32.
"""

import triton
import triton.language as tl

from actors.kernels.cuda import kv


@triton.jit
def _rms_norm(x, gain, eps, WIDTH: tl.constexpr):
    """Normalize each row of the tile `x`, which is zero past `WIDTH`."""
    wide = x.to(tl.float32)
    wide *= tl.rsqrt(tl.sum(wide * wide, 1) / WIDTH + eps)[:, None]
    return (wide.to(x.dtype).to(tl.float32) * gain).to(x.dtype)  # transformers rounds twice too


@triton.jit
def add_norm(residual, x, gain, result, eps, WIDTH: tl.constexpr, LANES: tl.constexpr):
    """Update `residual` unless `x` is None, and write `result`. The grid is `(rows,)`."""
    lanes = tl.arange(0, LANES)[None, :]
    inside = lanes < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + lanes
    total = tl.load(residual + offsets, mask=inside, other=0.0)
    if x is not None:
        addend = tl.load(x + offsets, mask=inside, other=0.0)
        total = (total.to(tl.float32) + addend).to(total.dtype)
        tl.store(residual + offsets, total, mask=inside)
    normed = _rms_norm(total, tl.load(gain + lanes, mask=inside, other=0.0), eps, WIDTH)
    tl.store(result + offsets, normed, mask=inside)


@triton.jit
def norm_heads(
    qkv,
    gains,
    eps,
    WIDTH: tl.constexpr,
    NORMED_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    LANES: tl.constexpr,
):
    """Update `qkv`, whose rows are `WIDTH` long. The grid is `(rows, tiles of heads)`."""
    heads = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    lanes = tl.arange(0, LANES)[None, :]
    inside = (heads < NORMED_HEADS) & (lanes < HEAD_DIM)
    columns = heads * HEAD_DIM + lanes
    cells = qkv + tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(cells, mask=inside, other=0.0)
    gain = tl.load(gains + columns, mask=inside, other=0.0)
    tl.store(cells, _rms_norm(x, gain, eps, HEAD_DIM), mask=inside)


@triton.jit
def swiglu(gate_up, result, WIDTH: tl.constexpr, LANES: tl.constexpr):
    """Write `result`, whose rows are `WIDTH` long. The grid is `(rows, tiles of columns)`."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * LANES + tl.arange(0, LANES)
    inside = columns < WIDTH
    gates = gate_up + row * 2 * WIDTH + columns
    gate = tl.load(gates, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(gates + WIDTH, mask=inside, other=0.0)
    tl.store(result + row * WIDTH + columns, (gate * tl.sigmoid(gate) * up).to(up.dtype), inside)


@triton.jit
def rope_store(
    qkv,
    rotation,
    queries,
    pages,
    slots,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    LANES: tl.constexpr,
):
    """Write `queries` and `pages`. The grid is `(rows, tiles of heads)`, and `slots` is int64.

    A row with a negative slot is padding, and stores no KV.
    """
    row = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    lanes = tl.arange(0, LANES)[None, :]
    inside = (heads < HEADS + 2 * KV_HEADS) & (lanes < HEAD_DIM)
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + heads) * HEAD_DIM
    x = tl.load(source + lanes, mask=inside, other=0.0)
    if rotation is not None:
        HALF: tl.constexpr = HEAD_DIM // 2
        cosines = rotation + row * HEAD_DIM + lanes % HALF
        cos, sin = tl.load(cosines), tl.load(cosines + HALF)
        partner = tl.load(source + (lanes + HALF) % HEAD_DIM, mask=inside, other=0.0)
        turned = x * cos + partner * tl.where(lanes < HALF, -sin, sin)
        x = tl.where(heads < HEADS + KV_HEADS, turned.to(x.dtype), x)
    tl.store(queries + (row * HEADS + heads) * HEAD_DIM + lanes, x, mask=inside & (heads < HEADS))

    # A block holds its key heads and then its value heads, in the order that `qkv` has them.
    slot = tl.load(slots + row)
    block = pages + slot // BLOCK_SIZE * STRIDE
    wanted = (heads >= HEADS) & (heads < HEADS + 2 * KV_HEADS)
    if slot >= 0:
        kv.store(x, block, heads - HEADS, slot % BLOCK_SIZE, lanes, wanted, BLOCK_SIZE, HEAD_DIM)


@triton.jit
def store_latent(
    latents,
    pages,
    slots,
    DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    LANES: tl.constexpr,
):
    """Write `pages`. The grid is `(rows,)`."""
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)[None, :]
    x, slot = (
        tl.load(latents + row * DIM + lanes, mask=lanes < DIM, other=0.0),
        tl.load(slots + row),
    )
    block, tile = pages + slot // BLOCK_SIZE * STRIDE, tl.zeros([1, 1], tl.int32)
    if slot >= 0:
        kv.store(x, block, tile, slot % BLOCK_SIZE, lanes, tile == 0, BLOCK_SIZE, DIM)
