"""Prefixes as chains of keys, and how they are copied from one holder to another."""

import heapq
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from cache.blocks import Entry
from cache.keys import BlockHash


class Chain(NamedTuple):
    """A prefix, from its first block."""

    tenant: str
    generation: str
    keys: list[BlockHash]
    priority: float | None = None  # None: it is wanted now


class Holder(Protocol):
    """A replica's blocks, here or behind a call."""

    async def export(self, keys: Sequence[BlockHash], start: int) -> Sequence[bytes | memoryview]:
        """One batch of sealed blocks from `keys[start]` on, from whichever tier has them."""

    async def insert(self, chain: Chain, start: int, sealed: Sequence[bytes | memoryview]) -> int:
        """Cache blocks from `start` on, as far as they fit. Returns how many of `chain` it has."""

    async def hottest(self, tenant: str | None, blocks: int) -> list[Chain]:
        """The prefixes that the device would keep longest, of one tenant or of all, best first."""


async def copy_chain(chain: Chain, source: Holder, target: Holder) -> int:
    """Copy the blocks that `target` lacks, and return how many it took."""
    first = held = await target.insert(chain, 0, [])
    while held < len(chain.keys) and (sealed := await source.export(chain.keys, held)):
        if (reached := await target.insert(chain, held, sealed)) <= held:
            break
        held = reached
    return held - first


def hottest_chains(entries: Iterable[Entry], blocks: int) -> list[Chain]:
    """The best `blocks` of `entries`, best first, as a chain to each that outranks its children."""
    best = {entry.key: entry for entry in heapq.nlargest(blocks, entries, key=lambda e: e.rank)}
    heirs: dict[BlockHash, float] = {}  # the best priority among each block's children
    for entry in best.values():
        heirs.setdefault(entry.parent, entry.priority)
    chains = []
    for leaf in (e for e in best.values() if e.priority > heirs.get(e.key, -math.inf)):
        path = [leaf]
        while path[-1].parent in best:
            path.append(best[path[-1].parent])
        if not path[-1].depth:
            keys = [entry.key for entry in reversed(path)]
            chains.append(Chain(leaf.tenant, leaf.generation, keys, leaf.priority))
    return chains
