"""Attention that reads the pages in place, for decodes and prefill chunks alike.

A task is a few consecutive tokens of one chunk. For each KV head, the tokens' query heads form the
rows of a matrix that meets the context one span at a time, under a running softmax.
"""

from typing import Any

import numpy as np
from numba import prange

from actors.kernels.cpu.compiler import kernel, parallel_kernel
from actors.kernels.cpu.rowwise import Floats, Indices, exp
from actors.kernels.cpu.tile import ROWS, pointer, tile
from actors.kernels.interface import Batch

TASK_TOKENS = 18
SPAN_TOKENS = 256
COLUMNS = 16  # in a tile; other block and head sizes leave a remainder to a plain loop
LOWEST = np.float32(-1e30)


def plan_tasks(batch: Batch) -> Indices:
    """`[tasks, 4]`: the chunk, first row, first position and number of tokens."""
    starts, positions = batch.starts.tolist(), batch.positions.tolist()
    tasks = [
        (chunk, row, positions[row], min(TASK_TOKENS, starts[chunk + 1] - row))
        for chunk in range(len(batch.lengths))
        for row in range(starts[chunk], starts[chunk + 1], TASK_TOKENS)
    ]
    return np.array(tasks, np.int64)


@kernel
def _add_product(
    out: Floats,
    out_column: int,
    left: Floats,
    left_column: int,
    pages: Floats,
    page: int,
    next_page: int,
    rows: int,
    depth: int,
    width: int,
) -> None:
    """Add `[rows, depth]` of `left`, times the `[depth, width]` at `page`, to a part of `out`."""
    out_stride, left_stride = out.shape[1], left.shape[1]
    tiled = width - width % COLUMNS
    for row in range(0, rows, ROWS):
        a = pointer(left, row * left_stride + left_column), left_stride
        for column in range(0, tiled, COLUMNS):
            b = pointer(pages, page + column), width
            sums = pointer(out, row * out_stride + out_column + column), out_stride
            ahead = pointer(pages, next_page + column * depth), COLUMNS
            tile(COLUMNS, min(ROWS, rows - row), depth, a, b, sums, sums, ahead)
    if tiled < width:
        for row in range(rows):
            target = pointer(out, row * out_stride + out_column + tiled)
            for k in range(depth):
                factor = left[row, left_column + k]
                source = pointer(pages, page + k * width + tiled)
                for i in range(width - tiled):
                    target[i] += factor * source[i]


@kernel
def _soften(scores: Floats, row: int, first: int, stop: int, used: int, peak: Any) -> Any:
    """Turn a row's scores `first:stop` into weights, and zero the rest of its `used` ones.

    Returns the new running maximum, which the weights are relative to, and their sum.
    """
    seen, total = pointer(scores, row * scores.shape[1] + first), np.float32(0)
    for i in range(stop - first):
        peak = seen[i] if seen[i] > peak else peak
    for i in range(stop - first):
        seen[i] = exp(seen[i] - peak)
        total += seen[i]
    for i in range(min(first, used)):
        scores[row, i] = 0
    for i in range(max(first, stop), used):
        scores[row, i] = 0
    return peak, total


@kernel
def attend(
    queries: Floats,
    pages: Floats,
    tables: Indices,
    tasks: Indices,
    scale: float,
    window: int,
    out: Floats,
    part: int,
    parts: int,
) -> None:
    """Fill one part of `out`, which is shaped as `queries`."""
    _, _, kv_heads, block_size, head_dim = pages.shape
    group, page = queries.shape[1] // kv_heads, block_size * head_dim
    span = max(1, SPAN_TOKENS // block_size)  # in blocks
    values = kv_heads * page  # from a page of keys to its page of values
    scaled = np.empty((TASK_TOKENS * group, head_dim), np.float32)
    sums = np.empty((TASK_TOKENS * group, head_dim), np.float32)
    scores = np.empty((TASK_TOKENS * group, span * block_size + COLUMNS), np.float32)
    peaks = np.empty(TASK_TOKENS * group, np.float32)
    totals = np.empty(TASK_TOKENS * group, np.float32)
    pages_at = np.empty(span + 1, np.int64)  # where a span's keys are, then what to prefetch

    for work in range(part, len(tasks) * kv_heads, parts):
        task, head = divmod(work, kv_heads)
        chunk, top, position, tokens = tasks[task]
        rows, length = tokens * group, position + tokens
        for row in range(rows):
            token, query_head = top + row // group, head * group + row % group
            peaks[row], totals[row] = LOWEST, 0
            for i in range(head_dim):
                scaled[row, i], sums[row, i] = queries[token, query_head, i] * np.float32(scale), 0

        # Spans start at fixed positions, so that chunking doesn't change the order of the sums.
        block, end = max(0, position + 1 - window) // block_size, -(-length // block_size)
        while block < end:
            count, origin = min(span - block % span, end - block), block * block_size
            used = min(count * block_size, length - origin)
            for i in range(count):
                pages_at[i] = tables[chunk, block + i] * 2 * values + head * page
            for row in range(rows):
                for i in range(count * block_size):
                    scores[row, i] = 0

            pages_at[count] = pages_at[0] + values
            for i in range(count):
                at, after = pages_at[i], pages_at[i + 1]
                _add_product(
                    scores, i * block_size, scaled, 0, pages, at, after, rows, head_dim, block_size
                )

            for row in range(rows):
                stop = position + row // group + 1 - origin
                first = max(0, stop - window)
                peak, total = _soften(scores, row, first, min(stop, used), used, peaks[row])
                fade = exp(peaks[row] - peak) if peak > peaks[row] else np.float32(1)
                peaks[row], totals[row] = peak, totals[row] * fade + total
                for i in range(head_dim):
                    sums[row, i] *= fade

            following = tables[chunk, min(block + count, end - 1)]
            pages_at[count] = following * 2 * values + head * page - values
            for i in range(count):
                at, after = pages_at[i] + values, pages_at[i + 1] + values
                filled = min(block_size, used - i * block_size)  # later slots may hold NaN
                _add_product(
                    sums, 0, scores, i * block_size, pages, at, after, rows, filled, head_dim
                )
            block += count

        for row in range(rows):
            token, query_head = top + row // group, head * group + row % group
            for i in range(head_dim):
                out[token, query_head, i] = sums[row, i] / totals[row]


@parallel_kernel
def attend_in_parts(
    queries: Floats,
    pages: Floats,
    tables: Indices,
    tasks: Indices,
    scale: float,
    window: int,
    out: Floats,
    parts: int,
) -> None:
    for part in prange(parts):
        attend(queries, pages, tables, tasks, scale, window, out, np.int64(part), parts)  # type: ignore[arg-type]
