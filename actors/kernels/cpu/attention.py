"""Attention that reads the pages in place, for decodes and prefill chunks alike.

A task is a few tokens that share their leading blocks: neighbours in one chunk, or the decodes of
requests with a common prefix. For each KV head, the tokens' query heads form the rows of a matrix
that meets the shared context one span at a time, under a running softmax. Each token then goes on
through its own blocks. Spans start at fixed positions, so neither chunking nor sharing changes the
order of the sums. The scales of 8-bit KV are applied to the scores and to their weights.

A task reads only blocks that one of its tokens sees, so stale entries that are equal by accident
do no harm.
"""

from itertools import takewhile
from operator import eq
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numba import prange

from actors.kernels.cpu import pair_attention
from actors.kernels.cpu.compiler import kernel, parallel_kernel
from actors.kernels.cpu.kv import as_floats, largest_code, read
from actors.kernels.cpu.rowwise import Floats, Indices, Pages, exp
from actors.kernels.cpu.tile import ROWS, larger, page_tile, pointer
from actors.kernels.interface import ForwardBatch, Variant

TASK_TOKENS = 18
SHARING_TOKENS = 8  # few, so that the threads have enough tasks between them
SPAN_TOKENS = 256
COLUMNS = 16  # in a tile; other block and head sizes leave a remainder to a plain loop
LOWEST = np.float32(-1e30)
EVERY_BLOCK = NO_WINDOW = 1 << 40
NOTHING = np.empty((1, 0), np.float32)
# True for `pair_attention`'s products. Otherwise None, for which Numba doesn't compile them.
InPairs: TypeAlias = bool | None


class Tasks(NamedTuple):
    bounds: Indices  # [tasks, 3]: the first and the stop of its `tokens`, and its shared blocks
    tokens: Indices  # [rows, 4]: the row, its position, its chunk and the last that it sees
    tables: Indices


class Scoring(NamedTuple):
    """`Kernels.attend`'s options, always of the same types so that they compile once."""

    scale: float
    window: int
    chunk: int
    softcap: float  # or 0
    sinks: Floats  # or empty
    bias: Floats  # or empty

    @classmethod
    def of(cls, scale: float, window: int | None, variant: Variant) -> Self:
        chunk, softcap, sinks, bias = variant
        return cls(
            float(scale),
            window or NO_WINDOW,
            chunk or NO_WINDOW,
            float(softcap or 0),
            NOTHING[0] if sinks is None else sinks,
            NOTHING if bias is None else bias,
        )


def plan_tasks(batch: ForwardBatch, block_size: int) -> Tasks:
    starts, span = batch.query_start_loc.tolist(), max(1, SPAN_TOKENS // block_size)
    groups: list[tuple[list[int], int]] = []
    decodes: list[tuple[list[bytes], int]] = []
    for chunk, length in enumerate((batch.last_seen[starts[:-1]] + 1).tolist()):
        rows, whole = range(starts[chunk], starts[chunk + 1]), length // block_size // span * span
        if len(rows) == 1:
            spans = [
                batch.block_table[chunk, at : at + span].tobytes() for at in range(0, whole, span)
            ]
            decodes.append((spans, rows[0]))
        else:
            groups += [
                ([*rows[i : i + TASK_TOKENS]], EVERY_BLOCK)
                for i in range(0, len(rows), TASK_TOKENS)
            ]
    common: list[bytes] = []
    for spans, row in sorted(decodes):
        shared = sum(takewhile(bool, map(eq, common, spans)))
        if shared and len(groups[-1][0]) < SHARING_TOKENS:
            common = spans[:shared]
            groups[-1] = [*groups[-1][0], row], shared * span
        else:
            common = spans
            groups.append(([row], EVERY_BLOCK))
    order = np.array([row for rows, _ in groups for row in rows])
    stops = np.cumsum([0, *(len(rows) for rows, _ in groups)])
    chunks = np.repeat(np.arange(len(batch.seq_lens)), np.diff(batch.query_start_loc))
    return Tasks(
        np.stack([stops[:-1], stops[1:], [shared for _, shared in groups]], axis=1),
        np.stack([order, batch.positions[order], chunks[order], batch.last_seen[order]], axis=1),
        batch.block_table,
    )


@kernel
def _add_product(
    out: Any, left: Any, pages: Any, at: Any, quarter: int, rows: int, depth: int, width: int
) -> None:
    """Add `left` times the `[depth, width]` at `pages[at[0]]` to `out`. Both are tile operands.

    Meanwhile fetch a `quarter` of each of the next four pages in `at`, so that each is whole when
    its turn comes. Memory serves several streams faster than one.
    """
    tiled = width - width % COLUMNS
    for row in range(0, rows, ROWS):
        a = pointer(left[0], row * left[1]), left[1]
        for column in range(0, tiled, COLUMNS):
            b, fetched = (pointer(pages, at[0] + column), width), column * depth // 4
            sums = pointer(out[0], row * out[1] + column), out[1]
            ahead = (
                pointer(pages, at[1] + fetched + 3 * quarter),
                pointer(pages, at[2] + fetched + 2 * quarter),
                pointer(pages, at[3] + fetched + quarter),
                pointer(pages, at[4] + fetched),
                COLUMNS,
            )
            page_tile(COLUMNS, min(ROWS, rows - row), depth, a, b, sums, sums, ahead)
    if tiled < width:
        for row in range(rows):
            target = pointer(out[0], row * out[1] + tiled)
            for k in range(depth):
                factor = left[0][row * left[1] + k]
                source = pointer(pages, at[0] + k * width + tiled)
                for i in range(width - tiled):
                    target[i] += factor * read(pointer(source, i))


@kernel
def _score(
    scores: Any, queries: Any, rows: int, keys: Any, head_dim: int, size: int, page: int
) -> None:
    """`keys` are the pages, the offset of each of a span's blocks in them, and how many."""
    pages, at, count = keys
    for row in range(rows):
        for i in range(count * size):
            scores[0][row * scores[1] + i] = 0
    for i in range(count):
        own = pointer(scores[0], i * size), scores[1]
        _add_product(own, queries, pages, pointer(at, i), page // 4, rows, head_dim, size)


@kernel
def _mix(
    sums: Any, weights: Any, rows: int, values: Any, head_dim: int, size: int, page: int, used: int
) -> None:
    pages, at, count = values
    for i in range(count):
        filled = min(size, used - i * size)  # later slots may hold NaN
        own = pointer(weights[0], i * size), weights[1]
        _add_product(sums, own, pages, pointer(at, i), page // 4, rows, filled, head_dim)


@kernel
def _scale(
    scores: Any, rows: int, scales: Any, at: Any, blocks: int, size: int, spare: Any
) -> None:
    """Multiply each token's column by its scale. Those of block `i` start at `scales[at[i]]`."""
    for block in range(blocks):
        source, target = as_floats(pointer(scales, at[block])), pointer(spare, block * size)
        for i in range(size):
            target[i] = source[i]
    for row in range(rows):
        own = pointer(scores[0], row * scores[1])
        for i in range(blocks * size):
            own[i] *= spare[i]


@kernel
def _earliest(position: int, window: int, chunk: int) -> int:
    return max(position + 1 - window, position - position % chunk)


@kernel
def _cap(scores: Any, count: int, softcap: Any) -> None:
    for i in range(count):
        grown = exp(np.float32(2) * scores[i] / softcap)
        scores[i] = softcap * ((grown - np.float32(1)) / (grown + np.float32(1)))


@kernel
def _soften(scores: Floats, row: int, first: int, stop: int, used: int, peak: Any) -> Any:
    """Turn a row's scores `first:stop` into weights, and zero the rest of its `used` ones.

    Returns the new running maximum, which the weights are relative to, and their sum.
    """
    seen, total = pointer(scores, row * scores.shape[1] + first), np.float32(0)
    for i in range(stop - first):
        peak = larger(peak, seen[i])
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
    pages: Pages,
    stride: int,
    tasks: Tasks,
    scoring: Scoring,
    out: Floats,
    in_pairs: InPairs,
    part: int,
    parts: int,
) -> None:
    """Fill one part of `out`, which is shaped as `queries`. For `stride`, see `first_block`."""
    scale, window, local, softcap, sinks, bias = scoring
    (_, heads, head_dim), (_, _, kv_heads, block_size, width) = queries.shape, pages.shape
    group, page = heads // kv_heads, block_size * width
    span = max(1, SPAN_TOKENS // block_size)  # in blocks
    values = kv_heads * page  # from a page of keys to its page of values
    (bounds, tokens, tables), most = tasks, TASK_TOKENS * group
    scaled, sums = np.empty((most, head_dim), np.float32), np.empty((most, head_dim), np.float32)
    memory, wide = pointer(pages, 0), span * block_size + COLUMNS
    scores = np.empty((most + 1, wide), np.float32)
    scales, spare = pointer(pages, block_size * head_dim), pointer(scores, most * wide)
    peaks, totals = np.empty(most, np.float32), np.empty(most, np.float32)
    at = np.empty(2 * span + 4, np.int64)  # a span's keys, its values, and four keys more
    if in_pairs is not None:
        scratch = pair_attention.scratch_for(most, SPAN_TOKENS, head_dim)

    for work in range(part, len(bounds) * kv_heads, parts):
        task, head = divmod(work, kv_heads)
        first, stop, shared = bounds[task]
        for row in range((stop - first) * group):
            query = pointer(
                queries, _place(queries, tokens[first + row // group, 0], head, group, row)
            )
            peaks[row], totals[row] = LOWEST, 0
            if sinks.size:
                peaks[row], totals[row] = sinks[head * group + row % group], 1
            for i in range(head_dim):
                scaled[row, i], sums[row, i] = query[i] * np.float32(scale), 0

        for turn in range(first - 1, first if shared == EVERY_BLOCK else stop):
            low, high = (first, stop) if turn < first else (turn, turn + 1)
            top, bottom, chunk = (low - first) * group, (high - first) * group, tokens[low, 2]
            earliest, length = tokens[low, 1], 0
            for token in range(low, high):
                earliest = min(earliest, _earliest(tokens[token, 1], window, local))
                length = max(length, tokens[token, 3] + 1)
            block, end = earliest // block_size, -(-length // block_size)
            block, end = (block, min(end, shared)) if turn < first else (max(block, shared), end)
            own_queries = pointer(scaled, top * head_dim), head_dim
            own_sums = pointer(sums, top * head_dim), head_dim
            own_scores = pointer(scores, top * wide), wide
            wanted = block
            if in_pairs is not None and block < end:  # Their sums run over fixed pairs of blocks.
                block -= block % 2
            while block < end:
                count, origin = min(span - block % span, end - block), block * block_size
                used = min(count * block_size, length - origin)
                for i in range(count):
                    at[i] = tables[chunk, max(block + i, wanted)] * stride + head * page
                    at[count + i] = at[i] + values
                for i in range(4):
                    following = tables[chunk, min(block + count + i, end - 1)]
                    at[2 * count + i] = following * stride + head * page
                keys, rows = (memory, pointer(at, 0), count), bottom - top
                if in_pairs is None:
                    _score(own_scores, own_queries, rows, keys, head_dim, block_size, page)
                else:
                    pair_attention.score(own_scores, own_queries, rows, keys, head_dim, scratch)
                if largest_code(pages):
                    _scale(own_scores, rows, scales, pointer(at, 0), count, block_size, spare)
                for row in range(top, bottom):
                    position = tokens[first + row // group, 1]
                    seen = min(tokens[first + row // group, 3] + 1 - origin, used)
                    hidden = max(0, _earliest(position, window, local) - origin)
                    if softcap:
                        _cap(
                            pointer(scores, row * wide + hidden), seen - hidden, np.float32(softcap)
                        )
                    for i in range(hidden, seen if bias.size else 0):
                        distance = min(max(position - origin - i, 0), bias.shape[1] - 1)
                        scores[row, i] += bias[head * group + row % group, distance]
                    peak, total = _soften(scores, row, hidden, seen, used, peaks[row])
                    fade = exp(peaks[row] - peak) if peak > peaks[row] else np.float32(1)
                    peaks[row], totals[row] = peak, totals[row] * fade + total
                    for i in range(head_dim):
                        sums[row, i] *= fade
                if largest_code(pages):
                    _scale(own_scores, rows, scales, pointer(at, count), count, block_size, spare)
                mixed = own_sums, own_scores, rows, (memory, pointer(at, count), count), head_dim
                if in_pairs is None:
                    _mix(*mixed, block_size, page, used)
                else:
                    pair_attention.mix(*mixed, max(0, wanted - block) * block_size, used, scratch)
                block += count

        for row in range((stop - first) * group):
            result = pointer(out, _place(out, tokens[first + row // group, 0], head, group, row))
            for i in range(head_dim):
                result[i] = sums[row, i] / totals[row]


@kernel
def _place(queries: Floats, token: int, head: int, group: int, row: int) -> int:
    place: int = (token * queries.shape[1] + head * group + row % group) * queries.shape[2]
    return place


@parallel_kernel
def attend_in_parts(
    queries: Floats,
    pages: Pages,
    stride: int,
    tasks: Tasks,
    scoring: Scoring,
    out: Floats,
    in_pairs: InPairs,
    parts: int,
) -> None:
    (bounds, tokens, tables), (scale, window, chunk, softcap, sinks, bias) = tasks, scoring
    for part in prange(parts):  # It can't take a named tuple of arrays in.
        own, options = (
            Tasks(bounds, tokens, tables),
            Scoring(scale, window, chunk, softcap, sinks, bias),
        )
        attend(queries, pages, stride, own, options, out, in_pairs, np.int64(part), parts)  # type: ignore[arg-type]
