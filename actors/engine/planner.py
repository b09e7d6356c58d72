"""Plans one step: who runs, starts and is preempted, under one budget for all their tokens."""

import heapq
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import takewhile

from actors.engine.kv_cache_manager import KVCacheManager
from actors.engine.pacing import MIN_TOKENS, Pacer
from actors.engine.plan import NewRequest, ScheduledRequest, StepPlan
from actors.engine.policy import Policy
from actors.engine.request import RequestState
from actors.engine.resources import Holdings, Resource
from cache.keys import BlockHash

SCORED_ROWS = 256  # in a step: each is as many floats as the vocabulary has tokens


Fetch = Callable[[RequestState], Future[None] | None]


@dataclass
class Parts:
    """What a scheduler plans with."""

    holdings: Holdings
    blocks: KVCacheManager
    policy: Policy
    pacer: Pacer
    may_preempt: bool
    requeue: Callable[[RequestState], None]
    fetch: Fetch  # what a request that has just started should wait for, if anything


class Planner:
    """Good for one step. Requests in a step under way are neither planned nor preempted."""

    def __init__(self, parts: Parts, plan: StepPlan) -> None:
        self._plan, holdings, policy = plan, parts.holdings, parts.policy
        self._parts, self._blocks = parts, parts.blocks
        self._holdings, self._policy = holdings, policy
        self._unplanned = sorted((r for r in holdings.running if not r.in_flight), key=policy.rank)
        self._admitted: list[RequestState] = []
        self.preempted: list[RequestState] = []
        # Once a request can't start, none behind it may, or small ones would pass it forever.
        self._admitting = True
        self._blocked: set[str] = set()  # the same, for a tenant that is at a limit of its own
        self._exhausted: set[Resource] = set()  # the same, for those who need an optional resource
        self._scorable = SCORED_ROWS
        self._coming: dict[
            BlockHash | None, int
        ] = {}  # blocks next to be computed, and at what tier
        for request in holdings.running:
            self._announce(request)

    def fill(self, tokens: int) -> None:
        policy, work, chunks = self._policy, self._parts.pacer.budget, self._plan.scheduled
        waiting = takewhile(lambda _: self._admitting, policy.waiting(self._blocked))
        for request in heapq.merge(list(self._unplanned), waiting, key=policy.rank):
            if tokens < 1 or work < 1:
                break
            if (
                request.waiting_for_kv
                or request in self.preempted
                or self._must_wait_to_score(request)
            ):
                continue
            prepare = self._keep if request in self._holdings.running else self._admit
            if prepare(request):
                chunk = self._take(request, tokens, work, 1 if chunks else MIN_TOKENS)
                chunks.append(chunk)
                tokens -= chunk.stop - chunk.start
                work -= self._parts.pacer.work(chunk.start, chunk.stop)
        for request in self._admitted:
            policy.dequeue(request)
        for request in self.preempted:
            self._parts.requeue(request)
        running = (r for r in self._holdings.running if not r.waiting_for_kv)
        unsated = (r for r in running if r.computed + r.in_flight < len(r.tokens))
        policy.left_wanting(unsated, self._blocked)

    def _take(
        self, request: RequestState, tokens: int, work: float, least: int
    ) -> ScheduledRequest:
        if request.synced is None:
            known = list(request.tokens), len(request.prompt), request.sampling, request.lora_slot
            self._plan.new.append(NewRequest(request.id, *known))
        self._plan.kv_operations += self._blocks.skip(request)
        start, unscored = request.computed, len(request.unscored)
        stop = request.runs[0].position if request.runs else len(request.tokens)
        affordable = max(least, work / self._parts.pacer.work(start, start + 1))
        if unscored > self._scorable:
            stop = request.scored + self._scorable
        request.in_flight = int(min(stop - start, tokens, affordable))
        stop, kept, request.synced = (
            start + request.in_flight,
            request.synced or 0,
            len(request.blocks),
        )
        scored = range(request.scored, min(stop, request.scored + unscored))
        self._scorable -= len(scored)
        blocks = request.blocks[kept:]
        return ScheduledRequest(request.id, start, stop, kept, blocks, scored, request.continues)

    def _must_wait_to_score(self, request: RequestState) -> bool:
        if waits := bool(request.unscored) and not self._scorable:
            self._blocked.add(request.tenant)
        return waits

    def _admit(self, request: RequestState) -> bool:
        if not self._admitting or request.tenant in self._blocked:
            return False
        tier = request.service_tier
        if self._coming.get(self._blocks.next_key(request), tier + 1) <= tier:
            return False  # Another request is computing its next block, which will then be free.
        if any(resource.size(request) for resource in self._exhausted):
            self._blocked.add(request.tenant)
            return False
        self._reclaim_share(request)
        while short := self._holdings.allocate_slots(request):
            if not self._displace(request, short):
                self._close(request, short)
                return False
        request.kv_loading = self._parts.fetch(request)
        request.started = True
        self._admitted.append(request)
        self._announce(request)
        return not request.kv_loading

    def _keep(self, request: RequestState) -> bool:
        """Make room for a running request to grow, by preempting the last in rank: maybe itself."""
        self._reclaim_share(request)
        while request in self._holdings.running and (
            short := self._holdings.allocate_slots(request)
        ):
            self._preempt(self._victims(request, short)[-1])
            self._close(request, short)
        return request in self._holdings.running

    def _reclaim_share(self, request: RequestState) -> None:
        """Rather than evict within a share, take back what others' running requests borrowed."""
        while self._blocks.crowded(request) and self._displace(request, self._blocks, lent=True):
            pass

    def _displace(self, request: RequestState, short: Resource, *, lent: bool = False) -> bool:
        candidates = self._victims(request, short) if self._parts.may_preempt else []
        candidates = [c for c in candidates if not lent or c.tenant != request.tenant]
        if short.optional:
            return self._free_adapter_slot(request, candidates)
        victim = self._policy.displace(request, candidates, [*self._holdings.running], short.size)
        if victim:
            self._preempt(victim)
        return victim is not None

    def _free_adapter_slot(self, request: RequestState, candidates: list[RequestState]) -> bool:
        """A slot is free only once all its users are preempted, so their first stands for them."""
        users: dict[int, list[RequestState]] = {}
        for other in sorted(self._holdings.running, key=self._policy.rank):
            if other.lora_slot is not None:
                users.setdefault(other.lora_slot, []).append(other)
        groups, preemptible = {group[0]: group for group in users.values()}, set(candidates)
        whole = [first for first, group in groups.items() if preemptible.issuperset(group)]
        victim = self._policy.displace(request, whole, [*groups], lambda _: 1)
        for other in groups[victim] if victim else ():
            self._preempt(other)
        return victim is not None

    def _victims(self, request: RequestState, short: Resource) -> list[RequestState]:
        tenant, rank = request.tenant, self._policy.rank
        own = rank(request)
        return [
            other
            for other in self._unplanned
            if not other.in_flight
            and rank(other) >= own
            and (other.tenant == tenant or not short.per_tenant)
        ]

    def _preempt(self, request: RequestState) -> None:
        self._holdings.free(request)
        self._unplanned.remove(request)
        self.preempted.append(request)

    def _close(self, request: RequestState, short: Resource) -> None:
        if short.optional:
            self._exhausted.add(short)
        if short.per_tenant or short.optional:
            self._blocked.add(request.tenant)
        else:
            self._admitting = False

    def _announce(self, request: RequestState) -> None:
        if request.publishes and (key := self._blocks.next_key(request)):
            tier = request.service_tier
            self._coming[key] = min(tier, self._coming.get(key, tier))
