"""Who goes first. The scheduler serves in rank order, and preempts from the other end."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from actors.engine.request import RequestState

HEAD_START = 128  # tokens: a short prompt needn't take turns with a flood
MAX_LAG = 16_384  # behind the leader, for a tenant that has a queue and yet can't be served
COLD_DELAY = 4  # per uncached token: its tenant's tokens that later, warmer requests may get first
REMOTE_RATE = 8  # the most remote tokens charged per local one, so that no replica starves a tenant
REMOTE_MEMORY = 0.98  # of uncharged remote service, from one exchange to the next


Rank = tuple[Any, ...]
Requests = Sequence[RequestState]
Size = Callable[[RequestState], int]  # of what is short


class Policy:
    """First come, first served: it ignores tenants and tiers, and preempts none for another."""

    def __init__(self) -> None:
        self._queue: list[RequestState] = []

    def rank(self, request: RequestState) -> Rank:
        """Lower runs first. No two are equal."""
        return (request.arrival,)

    def ranks(self, requests: Collection[RequestState]) -> dict[RequestState, Rank]:
        return {request: self.rank(request) for request in requests}

    def enqueue(self, request: RequestState) -> None:
        insort(self._queue, request, key=self.rank)

    def dequeue(self, request: RequestState) -> None:
        self._queue.remove(request)

    def waiting(self, skip: Collection[str]) -> Iterator[RequestState]:
        """In rank order, lazily. Tenants may join `skip` along the way."""
        return (request for request in self._queue if request.tenant not in skip)

    def displace(
        self, request: RequestState, candidates: Requests, running: Requests, size: Size
    ) -> RequestState | None:
        """Whom to preempt so that `request` can start. The candidates rank after it, in order."""
        return None

    def bar(self, paused: Iterable[RequestState]) -> Rank:
        """The rank below which a request may interrupt the step that has these."""
        return ()

    def credit(self, tenant: str) -> float:
        """The tokens that it may have before any tenant with a backlog has its next."""
        return 0

    def left_wanting(self, running: Iterable[RequestState], blocked: Collection[str]) -> None:
        """A step was planned without all that `running` wanted. `blocked` hit their own limits."""

    def charge(self, computed: Mapping[str, int]) -> None:
        """Each tenant's tokens in a step that was just planned."""

    def charge_remote(self, computed: Mapping[str, int]) -> None:
        """Each tenant's tokens on the pool's other replicas, since the last call."""

    def forget(self, tenant: str) -> None:
        """It is no longer a tenant here, and has no request."""


class FairShare(Policy):
    """Weighted fair shares: higher tiers first, then the tenant that has been served the least.

    A tenant's level is the tokens computed for it, over its weight. The replica's clock follows
    the lowest level among the tenants that a step left wanting. Any other tenant is carried along
    a little behind the clock, so it goes first when it returns, and banks nothing more.
    """

    def __init__(self, weight: Callable[[str], float]) -> None:
        self._weight = weight
        self._clock = 0.0
        self._laggard: float | None = None
        self._levels: dict[str, float] = {}
        self._computed: Counter[str] = Counter()
        self._remote: dict[str, float] = {}
        self._queues: dict[tuple[int, str], list[RequestState]] = {}  # by tier and tenant

    def rank(self, request: RequestState) -> Rank:
        return self.ranks([request])[request]

    def ranks(self, requests: Collection[RequestState]) -> dict[RequestState, Rank]:
        turns = {name: self._turn(name) for name in {(r.service_tier, r.tenant) for r in requests}}
        return {r: turns[r.service_tier, r.tenant] + (not r.decoding, *_place(r)) for r in requests}

    def enqueue(self, request: RequestState) -> None:
        if request.deadline is None:
            request.deadline = self._computed[request.tenant] + COLD_DELAY * request.uncached
        insort(
            self._queues.setdefault((request.service_tier, request.tenant), []), request, key=_place
        )

    def dequeue(self, request: RequestState) -> None:
        name = request.service_tier, request.tenant
        queue = self._queues[name]
        del queue[bisect_left(queue, _place(request), key=_place)]
        if not queue:
            del self._queues[name]

    def waiting(self, skip: Collection[str]) -> Iterator[RequestState]:
        for name in sorted(self._queues, key=self._turn):
            for request in self._queues[name]:
                if request.tenant in skip:
                    break
                yield request

    def displace(
        self, request: RequestState, candidates: Requests, running: Requests, size: Size
    ) -> RequestState | None:
        """A lower tier's, or that of a tenant which would still have more for its weight.

        Neither can come back by displacing `request`, so no two preempt each other in turn.
        """
        tenant, weight = request.tenant, self._weight
        if candidates and candidates[-1].service_tier > request.service_tier:
            return candidates[-1]
        usage: Counter[str] = Counter()
        for other in running:
            usage[other.tenant] += size(other)

        def left_with(victim: RequestState) -> float:
            return (usage[victim.tenant] - size(victim)) / weight(victim.tenant)

        ours = (usage[tenant] + size(request)) / weight(tenant)
        richer = [victim for victim in reversed(candidates) if left_with(victim) >= ours]
        return max(richer, key=left_with, default=None)

    def bar(self, paused: Iterable[RequestState]) -> Rank:
        return min(map(self._turn, {(r.service_tier, r.tenant) for r in paused}), default=())

    def credit(self, tenant: str) -> float:
        if self._laggard is None:
            return HEAD_START
        return (self._clock - self._level(tenant)) * self._weight(tenant)

    def left_wanting(self, running: Iterable[RequestState], blocked: Collection[str]) -> None:
        wanting = [(request.service_tier, request.tenant) for request in running]
        wanting += [(tier, tenant) for tier, tenant in self._queues if tenant not in blocked]
        # A lower tier that isn't being served says nothing about how far service has come.
        self._laggard = min(map(self._turn, set(wanting)))[1] if wanting else None

    def charge(self, computed: Mapping[str, int]) -> None:
        before = {tenant: self._level(tenant) for tenant in computed}
        leader = max(before.values(), default=0.0)
        laggard = leader if self._laggard is None else self._laggard
        self._clock = max(self._clock, laggard, leader - MAX_LAG)
        self._computed.update(computed)
        for tenant, tokens in computed.items():
            if remote := min(self._remote.get(tenant, 0), REMOTE_RATE * tokens):
                self._remote[tenant] -= remote
            self._levels[tenant] = before[tenant] + (tokens + remote) / self._weight(tenant)

    def charge_remote(self, computed: Mapping[str, int]) -> None:
        self._remote = {
            tenant: owed
            for tenant in {*self._remote, *computed}
            if (owed := self._remote.get(tenant, 0) * REMOTE_MEMORY + computed.get(tenant, 0)) >= 1
        }

    def forget(self, tenant: str) -> None:
        for each in self._levels, self._computed, self._remote:
            each.pop(tenant, None)

    def _level(self, tenant: str) -> float:
        floor = self._clock - HEAD_START / self._weight(tenant)
        return max(self._levels.get(tenant, floor), floor)

    def _turn(self, queue: tuple[int, str]) -> Rank:
        tier, tenant = queue
        return tier, self._level(tenant), tenant


def _place(request: RequestState) -> Rank:
    return request.priority, request.deadline, request.arrival
