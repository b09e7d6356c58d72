"""Owns the KV cache of a device. Others may read its block pool, but only this writes to it."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from actors.config import SchedulerConfig
from actors.engine.plan import CopyBlock, ShiftBlocks
from actors.engine.request import RequestState
from actors.engine.reuse import ChunkReuse, Tails
from cache.blocks import BlockEvent, BlockPool, BlockTable
from cache.chains import Chain
from cache.checkpoints import KVCacheSpec
from cache.keys import BlockHash, block_keys
from cache.shares import Share


class FullAttention(NamedTuple):
    """The KV of every position is kept, also for a layer that sees only a window of them."""

    block_size: int

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def longest_hit(self, pool: BlockPool, keys: Iterable[BlockHash]) -> list[int]:
        return pool.match(keys)


class KVCacheGroup(NamedTuple):
    """Layers that keep the same kind of state. All of a request's groups share its block table."""

    layers: Sequence[int]


class KVCacheManager:
    """Implements `Resource`. A request starts with the blocks that are already cached."""

    per_tenant = optional = False

    def __init__(
        self,
        spec: KVCacheSpec,
        config: SchedulerConfig,
        clock: Callable[[], float] = time.monotonic,
        wall_clock: Callable[[], float] = time.time,
    ) -> None:
        self.pool, self.clock = BlockPool(config.kv_blocks, wall_clock), clock
        self._specs, self._size = [FullAttention(config.block_size)], config.block_size
        self._reuse, self._tails = ChunkReuse(self.pool, self._size), Tails(self.pool, self._size)
        self._briefed = False

    def get_computed_blocks(self, request: RequestState) -> list[int]:
        """For a request that holds none, the longest hit that is valid in every group."""
        if request.blocks:
            return []
        keys, most = self._keys(request), self._reusable(request)
        return min((s.longest_hit(self.pool, islice(keys, most)) for s in self._specs), key=len)

    def allocate_slots(self, request: RequestState) -> bool:
        if len(request.blocks) >= (size := self.size(request)):
            return True
        fresh, hit = not request.blocks, self.get_computed_blocks(request)
        if not self.pool.grow(request.tenant, request.blocks, size, hit):
            return False
        if fresh:
            self.pool.came_back(() if request.started else hit)
            request.start_from(len(hit) * self._size)
            request.published = len(hit)
        return True

    def skip(self, request: RequestState) -> list[CopyBlock | ShiftBlocks]:
        """Count as computed what can be copied from cached blocks, and return those copies."""
        return [op for op in (self._reuse.skip(request), self._tails.skip(request)) if op]

    def cache_blocks(
        self, request: RequestState, priority: Callable[[BlockHash], float] = lambda key: 0
    ) -> None:
        """Publish the blocks that its computed tokens have newly filled."""
        for index in range(request.published, request.computed // self._size * request.publishes):
            key, own = self._keys(request)[index], request.blocks[index]
            self.pool.publish(request.tenant, request.blocks, index, key, priority(key))
            request.published += 1
            if request.blocks[index] != own and request.synced:  # It has its published twin now.
                request.synced = min(request.synced, index)
            if request.cache_reuse:
                self._reuse.index(request, index)

    def cache_loaded(
        self,
        request: RequestState,
        blocks: int,
        priority: Callable[[BlockHash], float],
        came_back: bool,
    ) -> None:
        """That many more of its blocks were filled from another tier or replica."""
        first = request.computed // self._size
        request.start_from((first + blocks) * self._size)
        self.cache_blocks(request, priority)
        self.pool.came_back(request.blocks[first : first + blocks] if came_back else ())

    def free(self, request: RequestState) -> None:
        if request.finish_reason:
            self._tails.remember(request)
        self.pool.release(request.tenant, request.blocks, request.keep_seconds)
        request.computed, request.cached_before = 0, request.cached_tokens

    def insert(
        self, chain: Chain, start: int, stop: int, write: Callable[[list[int], int], bool]
    ) -> int:
        """Cache what fits of another holder's blocks `start` to `stop`. Returns how many it has.

        `write` is given the places for them, and the index of the first. It says if it could.
        """
        pool, tenant, table = self.pool, chain.tenant, BlockTable()
        if not self.keeps_blocks_of(tenant, chain.generation):
            return 0
        pool.accounts.meet(tenant, self.clock())
        matched = pool.match(chain.keys)
        revived = pool.cost(table, len(matched), matched)
        room = pool.free + pool.accounts.spare(tenant, stop - len(matched), revived)
        if chain.priority is not None and chain.priority <= pool.coldest():
            room = min(room, pool.free)
        stop = min(stop, len(chain.keys), len(matched) + room)
        if not start <= len(matched) < stop:
            return len(matched)
        pool.grow(tenant, table, stop, matched)
        written = write(table[len(matched) :], len(matched))
        for index in range(len(matched), stop) if written else ():
            pool.publish(tenant, table, index, chain.keys[index])
        pool.release(tenant, table, priority=chain.priority)
        return len(pool.match(chain.keys))

    def take_events(self) -> list[BlockEvent]:
        return self.pool.take_events()

    def touch(self, tenant: str) -> None:
        if tenant in self.pool.shares:
            self.pool.accounts.touch(tenant, self.clock())

    def keeps_blocks_of(self, tenant: str, generation: str) -> bool:
        if not self._briefed:  # A new replica warms up before it hears of its tenants.
            self.pool.shares.setdefault(tenant, Share(generation=generation))
        return tenant in self.pool.shares and self.pool.shares[tenant].generation == generation

    def set_shares(self, shares: Mapping[str, Share]) -> None:
        """A tenant that has left, or has a new generation, is purged."""
        pool, self._briefed = self.pool, True
        for tenant, old in pool.shares.items():
            if tenant not in shares or shares[tenant].generation != old.generation:
                pool.purge(tenant)
        pool.shares.update(shares)  # Never emptied on the way, since other threads read it.
        for tenant in pool.shares.keys() - shares.keys():
            del pool.shares[tenant]
            pool.accounts.forget(tenant)
        for tenant in shares:
            pool.trim(tenant)

    def size(self, request: RequestState) -> int:
        """With a place for the token that a step in flight samples, unless that is its last."""
        following = min(request.computed + request.in_flight + 1, request.longest - 1)
        return self.blocks_for(max(len(request.tokens), following))

    def has_room(self, request: RequestState) -> bool:
        """Whether it holds the blocks for all that it could compute next."""
        room = len(request.blocks) * self._size
        return len(request.tokens) <= room > request.computed + request.in_flight

    def blocks_for(self, tokens: int) -> int:
        return max([spec.blocks_for(tokens) for spec in self._specs])

    def cost(self, request: RequestState) -> int:
        """How many more blocks would be held after `allocate_slots`."""
        return self.pool.cost(request.blocks, self.size(request), self.get_computed_blocks(request))

    def crowded(self, request: RequestState) -> bool:
        """Whether `allocate_slots` would evict blocks that are within their tenant's share."""
        new = self.size(request) - len(request.blocks) - len(self.get_computed_blocks(request))
        free, accounts = self.pool.free, self.pool.accounts
        if new <= free or accounts.tenants() <= {request.tenant}:
            return False
        return new > free + accounts.spare(request.tenant, new, self.cost(request) - new)

    def uncached(self, request: RequestState) -> int:
        """The tokens that the request has yet to compute, if it started now."""
        hit = len(self.get_computed_blocks(request)) * self._size
        return len(request.tokens) - request.computed - hit

    def next_key(self, request: RequestState) -> BlockHash | None:
        """Of the first block that the request has yet to compute, if it could reuse it instead."""
        index = (len(request.tokens) - self.uncached(request)) // self._size
        return self._keys(request)[index] if index < self._reusable(request) else None

    def reusable_keys(self, request: RequestState) -> list[BlockHash]:
        return self._keys(request)[: self._reusable(request)]

    def _reusable(self, request: RequestState) -> int:
        return request.reusable // self._size  # so nothing is computed into a shared block

    def _keys(self, request: RequestState) -> list[BlockHash]:
        keys, hashed = request.keys, len(request.keys) * self._size
        if len(request.tokens) - hashed >= self._size:
            parent = keys[-1] if keys else request.root
            keys += block_keys(parent, request.tokens[hashed:], self._size)
        return keys
