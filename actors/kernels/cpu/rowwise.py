"""The kernels that treat each token alone. `Kernels` documents their arguments."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from actors.kernels.cpu.compiler import kernel
from actors.kernels.cpu.kv import as_floats, largest_code, write
from actors.kernels.cpu.tile import larger, pointer

Floats: TypeAlias = NDArray[np.float32]
Indices: TypeAlias = NDArray[np.int64]
Pages: TypeAlias = NDArray[Any]  # typed as `tile.widen` expects

EXP_LIMIT = np.float32(60)  # far enough to be negligible, near enough to avoid slow subnormals
LN2 = np.float32(np.log(2))
TAYLOR = tuple(np.float32(1 / factorial) for factorial in (720, 120, 24, 6, 2, 1, 1))


def first_block(pages: Pages) -> tuple[Pages, int]:
    """And the elements from one block to the next, by which kernels find the others.

    One block is always contiguous, so strided pages need no kernels compiled for them.
    """
    return pages[:1], pages.strides[0] // pages.itemsize


@kernel
def exp(x: Any) -> Any:
    """Good to a few float32 roundings, and unlike the C library's it vectorizes."""
    x = min(max(x, -EXP_LIMIT), EXP_LIMIT)
    power = np.floor(x / LN2 + np.float32(0.5))
    rest = x - power * LN2
    series = np.float32(0)
    for coefficient in TAYLOR:
        series = series * rest + coefficient
    return series * np.int32((np.int32(power) + 127) << 23).view(np.float32)


@kernel
def _normalize(source: Any, gain: Any, target: Any, size: int, eps: float) -> None:
    squares = np.float32(0)
    for i in range(size):
        squares += source[i] * source[i]
    scale = np.float32(1 / np.sqrt(squares / size + eps))
    for i in range(size):
        target[i] = source[i] * scale * gain[i]


@kernel
def add_norm(residual: Floats, x: Floats | None, gain: Floats, eps: float, out: Floats) -> None:
    rows, size = residual.shape
    for row in range(rows):
        if x is not None:
            for i in range(size):
                residual[row, i] += x[row, i]
        at = row * size
        _normalize(pointer(residual, at), pointer(gain, 0), pointer(out, at), size, eps)


@kernel
def norm_heads(qkv: Floats, gains: Floats, eps: float) -> None:
    (rows, width), (heads, size) = qkv.shape, gains.shape
    for row in range(rows):
        for head in range(heads):
            values = pointer(qkv, row * width + head * size)
            _normalize(values, pointer(gains, head * size), values, size, eps)


@kernel
def swiglu(gate_up: Floats, out: Floats) -> None:
    rows, width = out.shape
    for row in range(rows):
        gate, up = pointer(gate_up, 2 * row * width), pointer(gate_up, (2 * row + 1) * width)
        for i in range(width):
            bounded = max(gate[i], -EXP_LIMIT)  # as `exp` is, or a huge gate would leak through
            out[row, i] = bounded * up[i] / (np.float32(1) + exp(-bounded))


@kernel
def _store(source: Any, size: int, target: Any, stride: int, scale: Any) -> None:
    """One head's key or value, and in 8 bits its scale."""
    factor, largest = np.float32(1), largest_code(target)
    if largest > 0:
        peak = np.float32(1e-20)  # so that zeros have a scale too
        for i in range(size):
            peak = larger(peak, abs(source[i]))
        factor, scale[0] = largest / peak, peak / largest
    for i in range(size):
        write(pointer(target, i * stride), source[i] * factor)


@kernel
def rope_store(
    qkv: Floats, rotation: Floats | None, pages: Pages, stride: int, slots: Indices, queries: Floats
) -> None:
    """Keys are stored transposed, `[head_dim, block_size]`, as attention's tiles read them.

    `pages` and `stride` are what `first_block` gives.
    """
    _, _, kv_heads, block_size, page_width = pages.shape
    (rows, heads, head_dim), width = queries.shape, qkv.shape[1]
    half, page = head_dim // 2, block_size * page_width
    for row in range(rows):
        if rotation is not None:
            cos, sin = pointer(rotation, row * head_dim), pointer(rotation, row * head_dim + half)
            for head in range(heads + kv_heads):
                at = row * width + head * head_dim
                low, high = pointer(qkv, at), pointer(qkv, at + half)
                for i in range(half):
                    a, b = low[i], high[i]
                    low[i], high[i] = a * cos[i] - b * sin[i], b * cos[i] + a * sin[i]
        query = pointer(queries, row * heads * head_dim)
        for i in range(heads * head_dim):
            query[i] = qkv[row, i]
        if slots[row] < 0:
            continue
        block, offset = divmod(slots[row], block_size)
        for head in range(kv_heads):
            source = row * width + (heads + head) * head_dim
            key, value = pointer(qkv, source), pointer(qkv, source + kv_heads * head_dim)
            keys = pointer(pages, block * stride + head * page)
            values, codes = pointer(keys, kv_heads * page), block_size * head_dim
            scale = pointer(as_floats(pointer(keys, codes)), offset)
            _store(key, head_dim, pointer(keys, offset), block_size, scale)
            scale = pointer(as_floats(pointer(values, codes)), offset)
            _store(value, head_dim, pointer(values, offset * head_dim), np.int64(1), scale)  # type: ignore[arg-type]
