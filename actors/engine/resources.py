"""What a request must hold in order to run. All of it is acquired and released the same way."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Protocol

from actors.engine.request import RequestState
from cache.blocks import BlockPool
from cache.keys import BlockHash, block_keys


class Resource(Protocol):
    per_tenant: bool  # whether only the tenant's own requests can free it
    optional: bool  # whether some requests take none of it

    def size(self, request: RequestState) -> int:
        """How much of it the request takes."""

    def acquire(self, request: RequestState) -> bool:
        """Hold all that the request needs at its present length, or change nothing."""

    def release(self, request: RequestState) -> None:
        """Give up whatever the request holds, which may be nothing."""


class Units:
    """A counted resource, of which a request takes a fixed amount: slots, or reservations."""

    per_tenant = optional = False

    def __init__(self, total: int, size: Callable[[RequestState], int]) -> None:
        self.left, self._size = total, size
        self._holders: set[RequestState] = set()

    def size(self, request: RequestState) -> int:
        return self._size(request)

    def acquire(self, request: RequestState) -> bool:
        if request not in self._holders and self.size(request) <= self.left:
            self._holders.add(request)
            self.left -= self.size(request)
        return request in self._holders

    def release(self, request: RequestState) -> None:
        if request in self._holders:
            self._holders.remove(request)
            self.left += self.size(request)


class KVCacheManager:
    """KV blocks, starting with those that are already cached."""

    per_tenant = optional = False

    def __init__(self, pool: BlockPool, block_size: int, *, ahead: bool) -> None:
        """With `ahead`, a request also holds a place for the token that it has yet to sample."""
        self.pool, self._size, self._ahead = pool, block_size, ahead

    def size(self, request: RequestState) -> int:
        return -(-(len(request.tokens) + (self._ahead and request.continues)) // self._size)

    def cost(self, request: RequestState) -> int:
        """How many more blocks would be held after `acquire`."""
        return self.pool.cost(request.blocks, self.size(request), self._match(request))

    def crowded(self, request: RequestState) -> bool:
        """Whether `acquire` would evict blocks that are within their tenant's share."""
        new = self.size(request) - len(request.blocks) - len(self._match(request))
        free, accounts, tenant = self.pool.free, self.pool.accounts, request.order.tenant
        if new <= free or accounts.tenants() <= {tenant}:
            return False
        return new > free + accounts.spare(tenant, new, self.cost(request) - new)

    def acquire(self, request: RequestState) -> bool:
        fresh, matched = not request.blocks, self._match(request)
        if not self.pool.grow(request.order.tenant, request.blocks, self.size(request), matched):
            return False
        if fresh:
            self.pool.came_back(() if request.started else matched)
            request.start_from(len(matched) * self._size)
        return True

    def release(self, request: RequestState) -> None:
        self.pool.release(request.order.tenant, request.blocks, request.order.keep_seconds)
        request.blocks, request.computed, request.cached_before = [], 0, request.cached_tokens

    def uncached(self, request: RequestState) -> int:
        """The tokens that the request has yet to compute, if it started now."""
        return len(request.tokens) - request.computed - len(self._match(request)) * self._size

    def next_key(self, request: RequestState) -> BlockHash | None:
        """Of the first block that the request has yet to compute, if it could reuse it instead."""
        index = (len(request.tokens) - self.uncached(request)) // self._size
        return self._keys(request)[index] if index < self._reusable(request) else None

    def publish(self, request: RequestState, start: int, stop: int) -> None:
        """Share the blocks that were filled by computing `tokens[start:stop]`."""
        for index in range(start // self._size, stop // self._size) if request.publishes else ():
            key = self._keys(request)[index]
            self.pool.publish(request.order.tenant, request.blocks, index, key)

    def reusable_keys(self, request: RequestState) -> list[BlockHash]:
        return self._keys(request)[: self._reusable(request)]

    def _reusable(self, request: RequestState) -> int:
        return request.reusable // self._size  # so nothing is computed into a shared block

    def _match(self, request: RequestState) -> list[int]:
        if request.blocks:
            return []
        return self.pool.match(islice(self._keys(request), self._reusable(request)))

    def _keys(self, request: RequestState) -> list[BlockHash]:
        keys, hashed = request.keys, len(request.keys) * self._size
        if len(request.tokens) - hashed >= self._size:
            parent = keys[-1] if keys else request.order.root
            keys += block_keys(parent, request.tokens[hashed:], self._size)
        return keys


class Allowance:
    """Keeps a tenant's running requests within its cap, and out of other tenants' shares.

    Eviction alone can't protect a share from requests that hold the whole pool at once. A tenant's
    only request is always let through.
    """

    per_tenant, optional = True, False

    def __init__(
        self, blocks: KVCacheManager, clock: Callable[[], float], *, on_growth: bool
    ) -> None:
        self._blocks, self._clock, self._on_growth = blocks, clock, on_growth
        self._holders: set[RequestState] = set()
        self._by_tenant: Counter[str] = Counter()

    def size(self, request: RequestState) -> int:
        return self._blocks.size(request)

    def acquire(self, request: RequestState) -> bool:
        tenant, holds = request.order.tenant, request in self._holders
        self._blocks.pool.accounts.touch(tenant, self._clock())
        checked = self._by_tenant[tenant] > holds and (self._on_growth or not holds)
        if checked and (cost := self._blocks.cost(request)) and not self._allows(request, cost):
            return False
        if not holds:
            self._holders.add(request)
            self._by_tenant[tenant] += 1
        return True

    def release(self, request: RequestState) -> None:
        if request in self._holders:
            self._holders.remove(request)
            self._by_tenant[request.order.tenant] -= 1

    def _allows(self, request: RequestState, cost: int) -> bool:
        pool, tenant = self._blocks.pool, request.order.tenant
        wanted = pool.accounts.held[tenant] + cost
        if 0 < pool.accounts.cap(tenant) < wanted:  # A cap of 0 is about keeping, not running.
            return False
        return not self._blocks.crowded(request)


class Holdings:
    """The running requests, and the one path by which they take and give up resources."""

    def __init__(self, resources: Sequence[Resource]) -> None:
        self.running: set[RequestState] = set()
        self._resources = resources

    def acquire(self, request: RequestState) -> Resource | None:
        """Returns the resource that is short, if any. A waiting request then holds nothing."""
        short = next((each for each in self._resources if not each.acquire(request)), None)
        if not short:
            self.running.add(request)
        elif request not in self.running:
            self.release(request)
        return short

    def release(self, request: RequestState) -> None:
        for resource in self._resources:
            resource.release(request)
        self.running.discard(request)
