"""Who runs this step and who is paused, under one token budget for decodes and prefill chunks."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count, takewhile

from actors.plan import Chunk, StepPlan
from actors.policy import FirstComeFirstServed, Policy
from actors.request import FinishReason, Order, RefusedError, Request, Update
from actors.resources import Blocks, Resource, Slots
from cache.blocks import BlockPool
from cache.keys import Key


@dataclass(frozen=True)
class Limits:
    block_size: int
    max_model_len: int
    max_step_tokens: int
    max_running: int


@dataclass
class _Draft:
    """A step being planned."""

    budget: int
    unplanned: list[Request]  # running, in rank order: the last is the first to be paused
    chunks: list[Chunk] = field(default_factory=list)
    filling: set[Key] = field(default_factory=set)  # the blocks that `chunks` complete
    admitted: list[Request] = field(default_factory=list)
    paused: list[Request] = field(default_factory=list)
    admitting: bool = True


class Scheduler:
    def __init__(self, pool: BlockPool, limits: Limits, policy: Policy | None = None) -> None:
        self.pool = pool
        self.requests: dict[str, Request] = {}
        self.running: set[Request] = set()
        self._limits = limits
        self._policy = policy or FirstComeFirstServed()
        self._blocks = Blocks(pool, limits.block_size)
        self._resources: list[Resource] = [Slots(limits.max_running), self._blocks]
        # The last token of a sequence needs no KV.
        self._max_length = min(limits.max_model_len, self._blocks.capacity + 1)
        self._arrivals = count()

    def check(self, order: Order) -> None:
        """Refuse an order that could never run. Safe to call from any thread."""
        length = len(order.prompt) + len(order.output)
        if not 0 < length < self._max_length:
            raise RefusedError(
                f"the prompt has {length} tokens, and this replica takes 1 to "
                f"{self._max_length - 1} (see engine.max_model_len and engine.kv_blocks)"
            )

    def add(self, order: Order) -> Request:
        self.check(order)
        request = self.requests[order.id] = Request(order, next(self._arrivals))
        self._policy.enqueue(request)
        return request

    def cancel(self, request_id: str) -> None:
        """Stop a request at any stage. One in a step under way lets go when that is committed."""
        if request := self.requests.get(request_id):
            request.finish_reason = "cancelled"
            if not request.in_flight:
                self._remove(request)

    def schedule(self) -> StepPlan:
        rank = self._policy.rank
        running = sorted((r for r in self.running if not r.in_flight), key=rank)
        draft = _Draft(self._limits.max_step_tokens, unplanned=list(running))
        waiting = takewhile(lambda _: draft.admitting, self._policy.waiting())
        for request in heapq.merge(running, waiting, key=rank):
            if not draft.budget:
                break
            if request.parked:
                continue
            prepare = self._keep if request in self.running else self._admit
            if prepare(request, draft):
                self._plan(request, draft)
        for request in draft.admitted:
            self._policy.dequeue(request)
        for request in draft.paused:
            self._policy.enqueue(request)
        return StepPlan(draft.chunks)

    def commit(self, plan: StepPlan, sampled: Sequence[int]) -> list[Update]:
        """Apply a step that ran. Only now are its blocks published."""
        tokens, updates = iter(sampled), []
        for chunk in plan.chunks:
            request = self.requests[chunk.request_id]
            request.computed, request.in_flight = chunk.stop, 0
            self._blocks.publish(request, chunk.start, chunk.stop)
            token = next(tokens) if chunk.samples else None
            if token is not None and not request.finish_reason:
                request.tokens.append(token)
                request.finish_reason = self._finish_reason(request)
                updates.append(
                    Update(chunk.request_id, token, request.finish_reason, request.cached_tokens)
                )
            if request.finish_reason:
                self._remove(request)
        return updates

    def fail(self, plan: StepPlan) -> list[Update]:
        """End the requests of a step that didn't run. Nothing of that step is published."""
        for chunk in plan.chunks:
            self._remove(self.requests[chunk.request_id])
        return [Update(chunk.request_id, None, "error", 0) for chunk in plan.chunks]

    def _admit(self, request: Request, draft: _Draft) -> bool:
        if not draft.admitting or self._blocks.first_missing(request) in draft.filling:
            return False  # In the second case it gets that block for free after this step.
        if not self._acquire(request):
            self._release(request)
            draft.admitting = False  # Or small requests would pass a large one forever.
            return False
        self.running.add(request)
        draft.admitted.append(request)
        return True

    def _keep(self, request: Request, draft: _Draft) -> bool:
        """Make room for a running request to grow, by pausing the last in rank: maybe itself."""
        while request in self.running and not self._acquire(request):
            victim = draft.unplanned.pop()
            self._release(victim)
            draft.paused.append(victim)
            draft.admitting = False
        return request in self.running

    def _plan(self, request: Request, draft: _Draft) -> None:
        order, tokens, start = request.order, request.tokens, request.computed
        stop = min(len(tokens), start + draft.budget)
        request.in_flight = stop - start
        draft.budget -= stop - start
        draft.filling.update(self._blocks.keys_between(request, start, stop))
        draft.chunks.append(
            Chunk(order.id, tokens, len(order.prompt), start, stop, request.blocks, order.sampling)
        )

    def _finish_reason(self, request: Request) -> FinishReason | None:
        if request.tokens[-1] in request.order.stop_ids:
            return "stop"
        if request.generated >= request.order.max_tokens or len(request.tokens) >= self._max_length:
            return "length"
        return None

    def _acquire(self, request: Request) -> bool:
        return all(resource.acquire(request) for resource in self._resources)

    def _release(self, request: Request) -> None:
        for resource in self._resources:
            resource.release(request)
        self.running.discard(request)

    def _remove(self, request: Request) -> None:
        if request not in self.running:
            self._policy.dequeue(request)
        self._release(request)
        del self.requests[request.order.id]
