"""The Triton kernels for paged attention. `tiles` says what spans, tiles and splits are."""

import triton
import triton.language as tl

from actors.kernels.cuda import kv

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit(do_not_specialize=["table_width", "window", "chunk", "distances"])
def attend(
    queries,
    pages,
    result,
    log_sums,
    spans,
    tables,
    visible,
    sinks,
    bias,
    table_width,
    window,
    chunk,
    distances,
    scale,
    softcap,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    LATENT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    TILES: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    LANES: tl.constexpr,
    REST: tl.constexpr,
    MIN_SPLIT: tl.constexpr,
):
    """Write one tile of `result`, `[rows, heads, VALUE_DIM]`.

    The grid is `(spans * TILES, KV_HEADS, splits)`. `spans` is int64 and `tables` int32. Every
    offset into `queries` and `pages` is 64 bits wide. `scale` gives scores in base 2, and
    `softcap` is in that base too. A variant's options are None if unused, and compile to nothing.

    `LANES` covers a value. A `LATENT` key may be longer, and its end then has `REST` lanes.

    Without `log_sums` there is one split. With it, spans have one token at most, and the outputs
    are for `merge`: float32 `[spans, heads, splits, VALUE_DIM]` and `[spans, heads, splits]`.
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
    real = (numbers <= last)[:, None]
    own = position + tokens
    start = tl.maximum(position + first // GROUP + 1 - window, 0)
    if chunk is not None:
        start = tl.maximum(start, (position + first // GROUP) // chunk * chunk)
    stop = position + last // GROUP + 1
    if visible is not None:
        ends = tl.load(visible + row + tokens).to(tl.int32)
        stop = tl.max(ends, 0) + 1
    if log_sums is not None:
        split, splits = tl.program_id(2), tl.num_programs(2)
        share = tl.cdiv(tl.maximum(tl.cdiv(stop - start, splits), MIN_SPLIT), KEYS) * KEYS
        start += split * share
        stop = tl.minimum(start + share, stop)
        owner = (tl.program_id(0) // TILES).to(tl.int64)
        parts = ((owner * KV_HEADS + kv_head) * GROUP + numbers) * splits + split
        if start >= stop:
            tl.store(log_sums + parts, float("-inf"), mask=numbers <= last)
            return
    sources, head = queries + heads[:, None] * HEAD_DIM, kv_head * GROUP + numbers % GROUP
    q = tl.load(sources + lanes, mask=real & (lanes < HEAD_DIM), other=0.0)
    if REST:
        rest = LANES + tl.arange(0, REST)[None, :]
        q_rest = tl.load(sources + rest, mask=real & (rest < HEAD_DIM), other=0.0)

    # The peak starts finite: a window can hide a whole round of keys, and -inf - -inf is NaN.
    peak = tl.full([QUERIES], -1e30, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    if sinks is not None:
        counted = tl.program_id(2) == 0  # by the first split alone
        peak = tl.where(counted, tl.load(sinks + head) * LOG2_E, peak)
        total = tl.where(counted, 1.0, total)
    mixed = tl.zeros([QUERIES, LANES], tl.float32)
    for base in range(start, stop, KEYS):
        seen = base + tl.arange(0, KEYS)
        blocks = tl.load(table + seen // BLOCK_SIZE, mask=seen < stop, other=0).to(tl.int64)
        at, places = (pages + blocks * STRIDE)[:, None], (seen % BLOCK_SIZE)[:, None]
        # Masking the scores is not enough, since a weight of 0 times a stale NaN is NaN.
        stored = (seen < stop)[:, None]
        k = kv.load(at, kv_head, places, lanes, stored, BLOCK_SIZE, HEAD_DIM).to(q.dtype)
        if LATENT:
            v = k
        else:
            tile = KV_HEADS + kv_head
            v = kv.load(at, tile, places, lanes, stored, BLOCK_SIZE, HEAD_DIM).to(q.dtype)

        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if REST:
            k_rest = kv.load(at, kv_head, places, rest, stored, BLOCK_SIZE, HEAD_DIM).to(q.dtype)
            scores = tl.dot(q_rest, tl.trans(k_rest), scores, input_precision="ieee")
        scores *= scale
        distance = own[:, None] - seen[None, :]
        if softcap is not None:
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)  # tanh
        if bias is not None:
            columns = tl.minimum(tl.maximum(distance, 0), distances - 1)
            scores += tl.load(bias + head[:, None] * distances + columns) * LOG2_E
        # A split ends with a whole round or at the last key, so no other split's is let in.
        allowed = distance >= 0
        if visible is not None:
            allowed = seen[None, :] <= ends[:, None]
        if chunk is not None:
            allowed &= distance <= (own % chunk)[:, None]
        scores = tl.where(allowed & (distance < window), scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * decay[:, None], input_precision="ieee")
        peak = new_peak
    mixed /= total[:, None]
    wanted = real & (lanes < VALUE_DIM)
    if log_sums is not None:
        tl.store(result + parts[:, None] * VALUE_DIM + lanes, mixed, mask=wanted)
        tl.store(log_sums + parts, peak + tl.log2(total), mask=numbers <= last)
    else:
        tl.store(result + heads[:, None] * VALUE_DIM + lanes, mixed.to(q.dtype), mask=wanted)


@triton.jit(do_not_specialize=["splits"])
def merge(
    partials,
    log_sums,
    result,
    spans,
    splits,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    LANES: tl.constexpr,
):
    """Average a head's splits by their shares of the softmax. The grid is `(spans, HEADS)`.

    The row of a span without tokens becomes zero.
    """
    span, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row = tl.load(spans + 4 * span + 1)
    count = tl.load(spans + 4 * span + 3)
    numbers = tl.arange(0, MAX_SPLITS)
    parts = (span * HEADS + head) * splits + numbers
    logs = tl.load(log_sums + parts, mask=numbers < splits * count, other=float("-inf"))
    lanes = tl.arange(0, LANES)
    written = (logs != float("-inf"))[:, None] & (lanes < HEAD_DIM)[None, :]
    values = tl.load(partials + parts[:, None] * HEAD_DIM + lanes[None, :], mask=written, other=0.0)
    weights = tl.exp2(logs - tl.maximum(tl.max(logs, 0), -1e30))
    total = tl.maximum(tl.sum(weights, 0), 1.0)  # the heaviest split, if any, weighs 1
    mixed = tl.sum(values * weights[:, None], 0) / total
    target = result + (row * HEADS + head) * HEAD_DIM + lanes
    tl.store(target, mixed.to(result.dtype.element_ty), mask=lanes < HEAD_DIM)
