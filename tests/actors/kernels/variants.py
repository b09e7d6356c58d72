"""Cases of attention that every back end must pass, and their results by the definition."""

import math
from dataclasses import replace

import numpy as np
import torch

from actors.kernels.check import relative_error
from actors.kernels.interface import Chunk, ForwardBatch, Variant
from actors.kernels.kv import decode, encode
from actors.protocol import SamplingParams
from cache.pages import PageShape

BLOCK, HEADS, KV_HEADS, SCALE = 4, 4, 2, 0.4
KV_TYPES = [torch.float32, torch.bfloat16, torch.float16, torch.int8, torch.uint8]
CASES = {
    "plain": {},
    "window": {"window": 9},
    "chunk": {"chunk": 13},
    "softcap": {"softcap": 1.5},
    "sinks": {"sinks": True, "window": 150},
    "bias": {"bias": True},
    "later": {"visible": lambda own, stop: np.minimum(own // 7 * 7 + 6, stop - 1), "window": 5},
    "earlier": {"visible": lambda own, stop: np.full_like(own, stop // 3)},
    "together": {
        "window": 11,
        "chunk": 16,
        "softcap": 2,
        "sinks": True,
        "bias": True,
        "visible": lambda own, stop: np.minimum(own | 3, stop - 1),
    },
}


def strided_pages(kernels, blocks, halves, kv_heads, head_dim, dtype):
    """Full of NaN, and the bytes around each block."""
    shape = halves, kv_heads, BLOCK, PageShape(1, 1, 1, head_dim, dtype).width
    size = math.prod(shape) * dtype.itemsize
    memory = torch.full((blocks, size // 64 * 64 + 192), 255, dtype=torch.uint8)
    memory = memory.to(kernels.device)
    pages = memory[:, 64 : 64 + size].view(dtype).unflatten(1, shape)
    return kernels.pages(pages), [memory[:, :64], memory[:, 64 + size :], memory[0], memory[-1]]


def pack(ranges):
    """Blocks are interleaved, and none is the first or the last."""
    chunks = [
        Chunk("", [0] * b, b, a, b, range(1 + n, 10**6, len(ranges)), SamplingParams())
        for n, (a, b) in enumerate(ranges)
    ]
    return ForwardBatch.pack(chunks, BLOCK)


def noise(kernels, *shape):
    return torch.randn(shape).to(kernels.dtype)


def assert_agrees(kernels, actual, expected, dtype):
    exact = kernels.dtype == dtype == torch.float32
    tolerance = 1e-5 if exact else 3e-2 if torch.bfloat16 in (dtype, kernels.dtype) else 1e-2
    assert relative_error(kernels.tensor(actual), torch.stack(expected)) < tolerance


def check_variant(kernels, ranges, dtype, head_dim=20, **case):
    """What no row of a chunk sees is never stored, and its blocks' entries point at NaN."""
    torch.manual_seed(0)
    window, chunk, softcap = (case.get(name) for name in ("window", "chunk", "softcap"))
    sinks = 2 * torch.randn(HEADS) if "sinks" in case else None
    bias = torch.randn(HEADS, 6) if "bias" in case else None
    whole, batch = pack([(0, stop) for _, stop in ranges]), pack(ranges)
    qkv = noise(kernels, len(whole.tokens), HEADS + 2 * KV_HEADS, head_dim)
    stored = decode(encode(qkv[:, HEADS:], dtype), torch.float64)
    queries, expected, lasts = [], [], []
    for number, (start, stop) in enumerate(ranges):
        origin, own = whole.query_start_loc[number], np.arange(start, stop)
        last = case["visible"](own, stop) if "visible" in case else own
        first = np.maximum(own + 1 - (window or stop), own - own % (chunk or stop))
        for position, low, high in zip(own, first, last, strict=True):
            kv = stored[origin + low : origin + high + 1].repeat_interleave(HEADS // KV_HEADS, 1)
            queries.append(qkv[origin + position, :HEADS])
            scores = torch.einsum("hd,thd->ht", queries[-1].double(), kv[:, :HEADS]) * SCALE
            scores = softcap * (scores / softcap).tanh() if softcap else scores
            if bias is not None:
                scores += bias[:, (position - np.arange(low, high + 1)).clip(0, 5)]
            total = scores.exp().sum(1) + (0 if sinks is None else sinks.exp())
            weights = scores.exp() / total[:, None]
            expected.append(torch.einsum("ht,thd->hd", weights, kv[:, HEADS:]).flatten())
        lasts.append(last)
        table = batch.block_table[number]
        table[: first.min() // BLOCK] = table[last.max() // BLOCK + 1 :] = 0
        whole.slot_mapping[origin + last.max() + 1 : origin + stop] = -1

    blocks = whole.block_table.max() + 2
    pages, around = strided_pages(kernels, blocks, 2, KV_HEADS, head_dim, dtype)
    kernels.rope_store(kernels.array(qkv.flatten(1).clone()), None, pages, kernels.prepare(whole))
    assert all((each == 255).all() for each in around)
    batch = replace(batch, visible=np.concatenate(lasts) if "visible" in case else None)
    arrays = (None if each is None else kernels.array(each) for each in (sinks, bias))
    given = kernels.array(torch.stack(queries)), pages, kernels.prepare(batch)
    actual = kernels.attend(*given, SCALE, window, Variant(chunk, softcap, *arrays))
    assert_agrees(kernels, actual, expected, dtype)


def check_latent(kernels, ranges, dtype, heads=3, dim=28, value_dim=20):
    torch.manual_seed(0)
    whole, batch = pack([(0, stop + 1) for _, stop in ranges]), pack(ranges)
    whole.slot_mapping[whole.query_start_loc[1:] - 1] = -1
    latents = noise(kernels, len(whole.tokens), dim)
    queries, scale = noise(kernels, len(batch.tokens), heads, dim), dim**-0.5
    pages, around = strided_pages(kernels, whole.block_table.max() + 2, 1, 1, dim, dtype)
    kernels.store_latent(kernels.array(latents), pages, kernels.prepare(whole))
    assert all((each == 255).all() for each in around)
    stored, expected = decode(encode(latents, dtype), torch.float64), []
    origins = whole.query_start_loc[:-1].repeat(np.diff(batch.query_start_loc))
    for query, origin, position in zip(queries, origins, batch.positions, strict=True):
        seen = stored[origin : origin + position + 1]
        weights = (query.double() @ seen.T * scale).softmax(1)
        expected.append((weights @ seen[:, :value_dim]).flatten())
    step = kernels.prepare(batch)
    actual = kernels.attend_latent(kernels.array(queries), pages, step, scale, value_dim)
    assert_agrees(kernels, actual, expected, dtype)
