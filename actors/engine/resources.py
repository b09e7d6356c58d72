"""What a request must hold in order to run. All of it is acquired and released the same way."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from typing import Protocol

from actors.engine.kv_cache_manager import KVCacheManager
from actors.engine.request import RequestState
from cache.shares import count_down


class Resource(Protocol):
    per_tenant: bool  # whether only the tenant's own requests can free it
    optional: bool  # whether some requests take none of it

    def size(self, request: RequestState) -> int:
        """How much of it the request takes."""

    def allocate_slots(self, request: RequestState) -> bool:
        """Hold all that the request needs at its present length, or change nothing."""

    def free(self, request: RequestState) -> None:
        """Give up whatever the request holds, which may be nothing."""


class Units:
    """A counted resource, of which a request takes a fixed amount: slots, or reservations."""

    per_tenant = optional = False

    def __init__(self, total: int, size: Callable[[RequestState], int]) -> None:
        self.left, self._size = total, size
        self._holders: set[RequestState] = set()

    def size(self, request: RequestState) -> int:
        return self._size(request)

    def allocate_slots(self, request: RequestState) -> bool:
        if request not in self._holders and self.size(request) <= self.left:
            self._holders.add(request)
            self.left -= self.size(request)
        return request in self._holders

    def free(self, request: RequestState) -> None:
        if request in self._holders:
            self._holders.remove(request)
            self.left += self.size(request)


class Allowance:
    """Keeps a tenant's running requests within its cap, and out of other tenants' shares.

    Eviction alone can't protect a share from requests that hold the whole pool at once. A tenant's
    only request is always let through.
    """

    per_tenant, optional = True, False

    def __init__(self, blocks: KVCacheManager, *, on_growth: bool) -> None:
        self._blocks, self._on_growth = blocks, on_growth
        self._holders: set[RequestState] = set()
        self._by_tenant: Counter[str] = Counter()

    def size(self, request: RequestState) -> int:
        return self._blocks.size(request)

    def allocate_slots(self, request: RequestState) -> bool:
        tenant, holds = request.tenant, request in self._holders
        self._blocks.touch(tenant)
        checked = self._by_tenant[tenant] > holds and (self._on_growth or not holds)
        if checked and (cost := self._blocks.cost(request)) and not self._allows(request, cost):
            return False
        if not holds:
            self._holders.add(request)
            self._by_tenant[tenant] += 1
        return True

    def free(self, request: RequestState) -> None:
        if request in self._holders:
            self._holders.remove(request)
            count_down(self._by_tenant, request.tenant)

    def _allows(self, request: RequestState, cost: int) -> bool:
        pool, tenant = self._blocks.pool, request.tenant
        wanted = pool.accounts.held[tenant] + cost
        if 0 < pool.accounts.cap(tenant) < wanted:  # A cap of 0 is about keeping, not running.
            return False
        return not self._blocks.crowded(request)


class Holdings:
    """The running requests, and the one path by which they take and give up resources."""

    def __init__(self, resources: Sequence[Resource]) -> None:
        self.running: set[RequestState] = set()
        self._resources = resources

    def allocate_slots(self, request: RequestState) -> Resource | None:
        """Returns the resource that is short, if any. A waiting request then holds nothing."""
        short = next((each for each in self._resources if not each.allocate_slots(request)), None)
        if not short:
            self.running.add(request)
        elif request not in self.running:
            self.free(request)
        return short

    def free(self, request: RequestState) -> None:
        for resource in self._resources:
            resource.free(request)
        self.running.discard(request)


class LoRASlots:
    """Implements `Resource`."""

    per_tenant, optional = False, True

    def __init__(self, total: int) -> None:
        self._total = total
        self._slots: OrderedDict[str, int] = OrderedDict()  # by digest, least recently used first
        self._users: Counter[str] = Counter()

    @property
    def loaded(self) -> int:
        return len(self._slots)

    def size(self, request: RequestState) -> int:
        return int(request.adapter is not None)

    def allocate_slots(self, request: RequestState) -> bool:
        if request.lora_slot is not None or not request.adapter:
            return True
        digest = request.adapter.digest
        if digest not in self._slots:
            if (slot := self._vacant()) is None:
                return False
            self._slots[digest] = slot
        self._users[digest] += 1
        request.lora_slot = self._slots[digest]
        return True

    def free(self, request: RequestState) -> None:
        if request.adapter and request.lora_slot is not None:
            self._users -= Counter([request.adapter.digest])
            self._slots.move_to_end(request.adapter.digest)
            request.lora_slot = None

    def _vacant(self) -> int | None:
        if len(self._slots) < self._total:
            return len(self._slots)
        idle = next((digest for digest in self._slots if digest not in self._users), None)
        return None if idle is None else self._slots.pop(idle)
