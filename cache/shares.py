"""How tenants share a store of blocks, and whose block goes next."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Any, Generic, NamedTuple, TypeVar

Item = TypeVar("Item", int, bytes)
Rank = tuple[float, int]  # the lowest goes first

ACTIVE_SECONDS = 300.0  # after its last request, a tenant's share is lent even if it has blocks


class Share(NamedTuple):
    """A tenant's terms on one replica."""

    weight: float = 1.0
    cap: float = 1.0  # the most of a cache that it may keep
    generation: str = ""  # a new one purges its blocks


_USUAL = Share()


def count_down(counts: Counter[Any], key: object) -> None:
    """Keeps no zeros, so that what is gone is forgotten."""
    counts[key] -= 1
    if not counts[key]:
        del counts[key]


class Accounts(Generic[Item]):
    """Each tenant's blocks in a store of `total`: a count of held ones, and the evictable ones."""

    def __init__(self, total: int, shares: dict[str, Share]) -> None:
        self.held: Counter[str] = Counter()
        self._total, self._shares = total, shares
        self._evictable: dict[str, dict[Item, Rank]] = {}
        self._heaps: dict[str, list[tuple[Rank, Item]]] = {}  # may also hold outdated pairs
        self._last_active: dict[str, float] = {}  # the longest idle first
        self._now = 0.0

    def weight(self, tenant: str) -> float:
        return self._shares.get(tenant, _USUAL).weight

    def cap(self, tenant: str) -> int:
        return int(self._total * self._shares.get(tenant, _USUAL).cap)

    def evictable(self, tenant: str) -> int:
        return len(self._evictable.get(tenant, ()))

    def usage(self, tenant: str) -> int:
        return self.held[tenant] + self.evictable(tenant)

    def tenants(self) -> set[str]:
        return {*self._evictable, *self.held}

    def add(self, tenant: str, item: Item, rank: Rank) -> None:
        items, heap = self._evictable.setdefault(tenant, {}), self._heaps.setdefault(tenant, [])
        items[item] = rank
        heapq.heappush(heap, (rank, item))
        if len(heap) > 2 * len(items) + 64:
            heap[:] = sorted((rank, item) for item, rank in items.items())

    def discard(self, tenant: str, item: Item) -> None:
        if items := self._evictable.get(tenant):
            items.pop(item, None)
            if not items:
                del self._evictable[tenant], self._heaps[tenant]

    def first(self, tenant: str) -> Item:
        """The tenant's next to go."""
        items, heap = self._evictable[tenant], self._heaps[tenant]
        while items.get(heap[0][1]) != heap[0][0]:
            heapq.heappop(heap)
        return heap[0][1]

    def touch(self, tenant: str, now: float) -> None:
        self._last_active.pop(tenant, None)
        self._last_active[tenant] = self._now = now

    def meet(self, tenant: str, now: float) -> None:
        """Start the idle time of a tenant whose blocks came before any request of its own."""
        if tenant not in self._last_active:
            self.touch(tenant, now)

    def forget(self, tenant: str) -> None:
        self._last_active.pop(tenant, None)

    def furthest_over(self) -> str:
        """Whose block to evict: a tenant over its share, else an idle one, else the fullest."""
        if len(self._evictable) == 1:
            return next(iter(self._evictable))
        return next(self.victims(1))

    def victims(self, count: int, *others: str) -> Iterator[str]:
        """`furthest_over` for `count` evictions in a row, ranking all tenants only for the first.

        Meanwhile only the victims and `others` may change.
        """
        weights, idle, held = self._weights(), self._idle(), self.held
        per_weight = self._total / sum(weights.values())

        def excess(tenant: str) -> tuple[bool, bool, float]:
            weight = weights.get(tenant) or self.weight(tenant)
            used = (held.get(tenant, 0) + len(self._evictable[tenant])) / weight
            return used > per_weight, tenant in idle, used

        leaders = [*heapq.nlargest(count, self._evictable, key=excess), *others]
        while True:
            yield max((tenant for tenant in leaders if tenant in self._evictable), key=excess)

    def spare(self, tenant: str, new: int, revived: int) -> int:
        """What can be evicted with nobody going below a share, as `tenant` takes more blocks."""
        active = self._weights()
        for each in self._idle():
            active.pop(each, None)
        active[tenant] = self.weight(tenant)
        per_weight, spare = self._total / sum(active.values()), 0.0
        for each, items in self._evictable.items():
            over, left = self.held[each] + len(items) - per_weight * active.get(each, 0), len(items)
            if each == tenant:
                over, left = over + new, left - revived
            if over > 0:
                spare += min(left, over)
        return int(spare)

    def rooms(self, tenants: Iterable[str], free: int) -> dict[str, int]:
        """How many blocks each could add before it evicts its own."""
        weights, idle, rooms = self._weights(), self._idle(), {}
        active = {tenant: weight for tenant, weight in weights.items() if tenant not in idle}
        total = sum(active.values())
        for tenant in tenants:
            weight, used = self.weight(tenant), self.usage(tenant)
            share = int(self._total * weight / (total - active.get(tenant, 0) + weight))
            rooms[tenant] = max(0, min(self.cap(tenant) - used, max(free, share - used)))
        return rooms

    def _weights(self) -> dict[str, float]:
        return {tenant: self._shares.get(tenant, _USUAL).weight for tenant in self.tenants()}

    def _idle(self) -> set[str]:
        return {
            *takewhile(
                lambda t: self._now - self._last_active[t] >= ACTIVE_SECONDS, self._last_active
            )
        }
