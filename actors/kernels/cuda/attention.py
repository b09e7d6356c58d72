"""The Triton kernel for paged attention. `tiles` says what spans and tiles are."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["table_width", "window"])
def attend(
    queries,
    pages,
    result,
    spans,
    tables,
    table_width,
    window,
    scale,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILES: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    LANES: tl.constexpr,
):
    """Write one tile of `result`, which is shaped as `queries`: `[rows, heads, HEAD_DIM]`.

    The grid is `(spans * TILES, KV_HEADS)`. `spans` and `tables` are int64, which makes every
    offset into `queries` and `pages` 64 bits wide. `scale` gives scores in base 2.
    """
    span = spans + 4 * (tl.program_id(0) // TILES)
    kv_head = tl.program_id(1)
    table = tables + tl.load(span) * table_width
    row = tl.load(span + 1)
    position = tl.load(span + 2).to(tl.int32)
    count = tl.load(span + 3).to(tl.int32)

    # The span's queries are numbered token * GROUP + head, so no group size needs padding.
    first = tl.program_id(0) % TILES * QUERIES
    if first >= count * GROUP:
        return
    last = tl.minimum(first + QUERIES, count * GROUP) - 1
    numbers = first + tl.arange(0, QUERIES)
    tokens = tl.minimum(numbers, last) // GROUP  # spare queries see keys too, and so avoid 0 / 0
    heads = ((row + tokens) * KV_HEADS + kv_head) * GROUP + numbers % GROUP
    lanes = tl.arange(0, LANES)[None, :]
    offsets = heads[:, None] * HEAD_DIM + lanes
    wanted = (numbers <= last)[:, None] & (lanes < HEAD_DIM)
    q = tl.load(queries + offsets, mask=wanted, other=0.0)

    # The peak starts finite: a window can hide a whole round of keys, and -inf - -inf is NaN.
    peak = tl.full([QUERIES], -1e30, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    mixed = tl.zeros([QUERIES, LANES], tl.float32)
    start = tl.maximum(position + first // GROUP + 1 - window, 0)
    stop = position + last // GROUP + 1
    for base in range(start, stop, KEYS):
        seen = base + tl.arange(0, KEYS)
        blocks = tl.load(table + seen // BLOCK_SIZE, mask=seen < stop, other=0)
        slots = (blocks * 2 * KV_HEADS + kv_head) * BLOCK_SIZE + seen % BLOCK_SIZE
        keys = pages + slots[:, None] * HEAD_DIM + lanes
        # Masking the scores is not enough, since a weight of 0 times a stale NaN is NaN.
        stored = (seen < stop)[:, None] & (lanes < HEAD_DIM)
        k = tl.load(keys, mask=stored, other=0.0)
        v = tl.load(keys + KV_HEADS * BLOCK_SIZE * HEAD_DIM, mask=stored, other=0.0)

        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        distance = (position + tokens)[:, None] - seen[None, :]
        scores = tl.where((distance >= 0) & (distance < window), scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * decay[:, None], input_precision="ieee")
        peak = new_peak
    tl.store(result + offsets, (mixed / total[:, None]).to(q.dtype), mask=wanted)
