"""Plans one step: who runs, starts and is preempted, under one budget for all their tokens."""

import heapq
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import takewhile

from actors.engine.kv_cache_manager import KVCacheManager
from actors.engine.pacing import MIN_TOKENS, TILE_ROWS, Pacer
from actors.engine.plan import NewRequest, ScheduledRequest, StepPlan
from actors.engine.policy import HEAD_START, Policy, Rank
from actors.engine.request import RequestState
from actors.engine.resources import Holdings, Resource
from actors.engine.speculation import Speculator
from cache.keys import BlockHash

# In a step, from the least to the most. Each is as many floats as the vocabulary has tokens.
LEAST_SCORED_ROWS, SCORED_ROWS = 64, 256

Fetch = Callable[[RequestState], Future[None] | None]


@dataclass
class Parts:
    """What a scheduler plans with."""

    holdings: Holdings
    blocks: KVCacheManager
    policy: Policy
    pacer: Pacer
    speculator: Speculator
    may_preempt: bool
    requeue: Callable[[RequestState], None]
    locate: Callable[[RequestState], None]  # sets what is `fetchable` for one that may start
    fetch: Fetch  # what a request that has just started should wait for, if anything


class _VictimInFlightError(Exception):
    def __init__(self, short: Resource, candidates: list[RequestState]) -> None:
        self.short, self.candidates = short, candidates


class Planner:
    """Good for one step, which may follow one that is still in flight.

    A request in that step can't be preempted. When one would be, all who could be sit this step
    out instead, so that the next plan has its choice of them.
    """

    def __init__(self, parts: Parts, plan: StepPlan) -> None:
        self._plan, holdings, policy = plan, parts.holdings, parts.policy
        self._parts, self._blocks = parts, parts.blocks
        self._holdings, self._policy = holdings, policy
        self._ranks = policy.ranks(holdings.running)  # as they were before any was planned
        self._unplanned = sorted(self._ranks, key=self._ranks.__getitem__)
        self._sitting_out: set[RequestState] = set()
        self.admitted: list[RequestState] = []
        self.preempted: list[RequestState] = []
        # Once a request can't start, none behind it may, or small ones would pass it forever.
        self._admitting = True
        self._blocked: set[str] = set()  # the same, for a tenant that is at a limit of its own
        self._exhausted: set[Resource] = set()  # the same, for those who need an optional resource
        self._scorable = self._all_tokens = 0
        self._coming: dict[BlockHash, RequestState] = {}  # blocks next to be computed, and for whom
        for request in holdings.running:
            if request.computed < len(request.tokens) - 1:
                self._announce(request)

    def fill(self, tokens: int, bar: Rank | None = None) -> dict[str, int]:
        """Returns how many of the tokens each tenant got. Only those who rank below `bar` get any.

        A short prompt of a tenant with credit is computed whole, beside no other kind of prompt.
        """
        policy, pacer, chunks = self._policy, self._parts.pacer, self._plan.scheduled
        self._scorable = min(max(LEAST_SCORED_ROWS, tokens // 8), SCORED_ROWS)
        work, taken, served = pacer.budget, dict[RequestState, int](), defaultdict[str, int](int)
        express, self._all_tokens = False, tokens
        waiting = takewhile(lambda _: self._admitting, policy.waiting(self._blocked))
        for request in heapq.merge(list(self._unplanned), waiting, key=self._rank):
            if tokens < 1 or work < (1 if request.decoding else TILE_ROWS / 2):
                break
            if bar is not None and self._rank(request) >= bar:
                break
            if express and not (request.decoding or self._is_express(request)):
                self._admitting &= request in self._holdings.running
            elif request.schedulable and self._make_room(request):
                least = 1 if chunks else MIN_TOKENS
                if pacer.enabled and not express and (express := self._is_express(request)):
                    least = HEAD_START
                chunk = self._take(request, tokens, work, least)
                taken[request] = len(chunks)
                chunks.append(chunk)
                served[request.tenant] += (count := chunk.stop - chunk.start)
                tokens -= count
                work -= pacer.work(chunk.start, chunk.stop) if pacer.enabled else 0
        if self._parts.speculator.considers(self._plan):
            dearest = max(pacer.work(chunk.start, chunk.stop) for chunk in chunks)
            drafts = self._parts.speculator.drafts(
                [*taken], int(max(0, min(tokens, work / dearest)))
            )
            for (request, place), draft in zip(taken.items(), drafts, strict=True):
                if draft:
                    chunks[place] = self._with_draft(request, chunks[place], draft)
                    served[request.tenant] += len(chunks[place].draft)
        for request in self.admitted:
            policy.dequeue(request)
        for request in self.preempted:
            self._parts.requeue(request)
        unsated = (
            r
            for r in self._holdings.running
            if (r.computed + r.in_flight < len(r.tokens) if r in taken else r.schedulable)
        )
        policy.left_wanting(unsated, self._blocked)
        return served

    def _rank(self, request: RequestState) -> Rank:
        return self._ranks.get(request) or self._policy.rank(request)

    def _is_express(self, request: RequestState) -> bool:
        left = len(request.tokens) - request.computed - request.in_flight
        left = left if request in self._holdings.running else request.uncached
        return not request.decoding and left <= self._policy.credit(request.tenant)

    def _make_room(self, request: RequestState) -> bool:
        if request in self._sitting_out:
            return False
        if not self._scorable and request.unscored:
            self._blocked.add(request.tenant)
            return False
        try:
            if request not in self._holdings.running:
                return self._admit(request)
            return self._blocks.has_room(request) or self._keep(request)
        except _VictimInFlightError as wait:
            self._sitting_out.update(wait.candidates)
            self._close(request, wait.short)
            return False

    def _take(
        self, request: RequestState, tokens: int, work: float, least: int
    ) -> ScheduledRequest:
        if request.synced is None:
            known = list(request.tokens), len(request.prompt), request.sampling, request.lora_slot
            parts = request.encoder_tokens, request.second_segment
            self._plan.new.append(NewRequest(request.id, *known, *parts))
        kept, request.synced = request.synced or 0, len(request.blocks)
        start, blocks = request.computed + request.in_flight, request.blocks[kept:]
        if kept and start >= len(request.tokens) - 1 and not request.scores_prompt:  # a decode
            request.in_flight += 1
            chunk = ScheduledRequest(request.id, start, start + 1, kept, blocks)
            return self._blocks.schedule(request, chunk)
        if not request.in_flight:
            self._plan.kv_operations += self._blocks.skip(request)
        start, unscored = request.computed + request.in_flight, len(request.unscored)
        stop = request.runs[0].position if request.runs else max(len(request.tokens), start + 1)
        affordable = min(tokens + TILE_ROWS, work / self._parts.pacer.work(start, start + 1))
        before = self._all_tokens - tokens
        affordable = max(least, round((before + affordable) / TILE_ROWS) * TILE_ROWS - before)
        if unscored > self._scorable:
            stop = request.scored + self._scorable
        stop = start + int(min(stop - start, tokens, affordable))
        stop = self._blocks.chunk_stop(request, start, stop, len(self._holdings.running))
        scored = range(request.scored, min(stop, request.scored + unscored))
        request.in_flight += stop - start
        request.scored += len(scored)
        self._scorable -= len(scored)
        chunk = ScheduledRequest(request.id, start, stop, kept, blocks, scored)
        return self._blocks.schedule(request, chunk)

    def _with_draft(
        self, request: RequestState, chunk: ScheduledRequest, draft: list[int]
    ) -> ScheduledRequest:
        """As much of it as there are blocks for."""
        running = len(self._holdings.running)
        stop = self._blocks.draft_stop(request, chunk.start, chunk.stop + len(draft), running)
        draft, blocks = draft[: stop - chunk.stop], request.blocks[chunk.kept_blocks :]
        request.in_flight += len(draft)
        request.synced = len(request.blocks)
        chunk = chunk._replace(stop=stop, new_blocks=blocks, draft=draft)
        return self._blocks.schedule(request, chunk)

    def _admit(self, request: RequestState) -> bool:
        if not self._admitting or request.tenant in self._blocked:
            return False
        for leader in map(self._coming.get, self._blocks.awaited(request) if self._coming else ()):
            if leader and leader.service_tier <= request.service_tier:
                return False  # That one is computing its next block, which will then be free.
        if any(resource.size(request) for resource in self._exhausted):
            self._blocked.add(request.tenant)
            return False
        self._parts.locate(request)
        self._reclaim_share(request)
        while short := self._holdings.allocate_slots(request):
            if not self._displace(request, short):
                self._close(request, short)
                return False
        request.kv_loading = self._parts.fetch(request)
        request.started = True
        self.admitted.append(request)
        self._announce(request)
        return not request.kv_loading

    def _keep(self, request: RequestState) -> bool:
        """Make room for a running request to grow, by preempting the last in rank: maybe itself."""
        self._reclaim_share(request)
        while request in self._holdings.running and (
            short := self._holdings.allocate_slots(request)
        ):
            if not self._parts.may_preempt:  # Others' windows hold more until their step has run.
                return False
            candidates = self._victims(request, short)
            self._preempt([candidates[-1]], short, candidates)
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
            return self._free_adapter_slot(request, short, candidates)
        victim = self._policy.displace(request, candidates, [*self._holdings.running], short.size)
        if victim:
            self._preempt([victim], short, candidates)
        return victim is not None

    def _free_adapter_slot(
        self, request: RequestState, short: Resource, candidates: list[RequestState]
    ) -> bool:
        """A slot is free only once all its users are preempted, so their first stands for them."""
        users: dict[int, list[RequestState]] = {}
        for other in sorted(self._holdings.running, key=self._rank):
            if other.lora_slot is not None:
                users.setdefault(other.lora_slot, []).append(other)
        groups, preemptible = {group[0]: group for group in users.values()}, set(candidates)
        whole = [first for first, group in groups.items() if preemptible.issuperset(group)]
        victim = self._policy.displace(request, whole, [*groups], lambda _: 1)
        if victim:
            self._preempt(groups[victim], short, candidates)
        return victim is not None

    def _victims(self, request: RequestState, short: Resource) -> list[RequestState]:
        own, tenant = self._rank(request), request.tenant
        behind = self._unplanned[bisect_left(self._unplanned, own, key=self._rank) :]
        return [other for other in behind if other.tenant == tenant or not short.per_tenant]

    def _preempt(
        self, victims: list[RequestState], short: Resource, candidates: list[RequestState]
    ) -> None:
        if any(victim.in_flight for victim in victims):
            raise _VictimInFlightError(short, candidates)
        for victim in victims:
            self._holdings.free(victim)
            self._unplanned.remove(victim)
        self.preempted += victims
        self._sitting_out.update(victims)

    def _close(self, request: RequestState, short: Resource) -> None:
        if short.optional:
            self._exhausted.add(short)
        if short.per_tenant or short.optional:
            self._blocked.add(request.tenant)
        else:
            self._admitting = False

    def _announce(self, request: RequestState) -> None:
        for key in self._blocks.coming(request) if request.publishes else ():
            if request.service_tier <= self._coming.setdefault(key, request).service_tier:
                self._coming[key] = request
