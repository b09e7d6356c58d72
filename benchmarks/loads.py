"""Loads for the routing benchmarks. Prompts are shrunk: a 16-token block stands for 512 tokens."""

import random
from collections import Counter, OrderedDict
from itertools import accumulate, count, islice
from pathlib import Path

from cluster.bench.loads import BLOCK as BLOCK
from cluster.bench.loads import Call as Call
from cluster.bench.loads import Load as Load
from cluster.bench.loads import read_trace

VOCABULARY = 1024
SECONDS = 3600  # that a made-up load lasts, like the trace
NAMES = "trace", "chat", "system"


def load_of(name: str, trace: Path, requests: int, seed: int = 0) -> Load:
    if name == "trace":
        return thinned(read_trace(trace), requests, seed)
    return {"chat": chat, "system": system_prompts}[name](requests, seed)


def chat(requests: int, seed: int = 0) -> Load:
    """Conversations of 2 to 10 turns, about two minutes apart, that share their first block."""
    rng, fresh, calls = random.Random(seed), count(1), list[Call]()
    while len(calls) < requests:
        at, history = rng.uniform(0, SECONDS), [0]
        for _ in range(rng.randint(2, 10)):
            history = [*history, *islice(fresh, rng.randint(1, 4))]
            calls.append(_call(rng, at, [*history, next(fresh)]))
            at += 20 + rng.expovariate(1 / 100)
    return sorted(calls)[:requests]


def system_prompts(requests: int, seed: int = 0) -> Load:
    """Short questions after system prompts of 8 to 16 blocks, whose popularity follows Zipf."""
    rng, fresh = random.Random(seed), count()
    heads = [list(islice(fresh, rng.randint(8, 16))) for _ in range(1 + requests // 8)]
    popularity = list(accumulate(1 / rank for rank in range(1, len(heads) + 1)))
    return sorted(
        _call(rng, rng.uniform(0, SECONDS), [*head, *islice(fresh, rng.randint(1, 3))])
        for head in rng.choices(heads, cum_weights=popularity, k=requests)
    )


def _call(rng: random.Random, at: float, ids: list[int]) -> Call:
    return Call(at, ids, len(ids) * BLOCK - rng.randrange(1, BLOCK), rng.randint(50, 600))


def thinned(load: Load, requests: int, seed: int = 0) -> Load:
    """Whole conversations, drawn at random. Its first minutes would hold few second turns."""
    turns = Counter(tuple(call.ids[:2]) for call in load)
    drawn, total = set(), 0
    for conversation in random.Random(seed).sample(list(turns), len(turns)):
        if total + turns[conversation] <= requests:
            drawn.add(conversation)
            total += turns[conversation]
    return [call for call in load if tuple(call.ids[:2]) in drawn]


def copied(load: Load, copies: int) -> Load:
    """Copies that share no block, each a second behind the last so that they aren't in step."""
    stride = 1 + max(max(call.ids) for call in load)
    calls = (
        call._replace(at=call.at + copy, ids=[id + copy * stride for id in call.ids])
        for copy in range(copies)
        for call in load
    )
    return sorted(calls, key=lambda call: call.at)


def pooled_reuse(load: Load, blocks: int) -> float:
    """The percentage of prompt tokens that one LRU cache of this size would spare."""
    cache, reused = OrderedDict[int, None](), 0
    for call in load:
        usable = (call.length - 1) // BLOCK  # A prompt's last token is always computed.
        reused += next((i for i in range(usable) if call.ids[i] not in cache), usable)
        for id in reversed(call.full_blocks):  # so that leaves are evicted first
            cache[id] = None
            cache.move_to_end(id)
        while len(cache) > blocks:
            cache.popitem(last=False)
    return 100 * reused * BLOCK / sum(call.length for call in load)
