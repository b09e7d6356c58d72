"""A replica's requests, from arrival to their end. `Planner` decides each step."""

import math
from collections import Counter
from collections.abc import Mapping
from itertools import count

from actors.config import SchedulerConfig
from actors.engine.kv_cache_manager import KVCacheManager
from actors.engine.pacing import Pacer
from actors.engine.plan import CopyBlock, RequestResult, ShiftBlocks, StepPlan, StepResult
from actors.engine.planner import Fetch, Parts, Planner
from actors.engine.policy import FairShare, Policy
from actors.engine.request import RequestState
from actors.engine.resources import Allowance, Holdings, LoRASlots, Resource, Units
from actors.protocol import FLEX, EngineError, EngineOutput, EngineRequest
from cache.shares import Share


class Scheduler:
    def __init__(
        self, config: SchedulerConfig, kv: KVCacheManager, double_cost_context: int = 4096
    ) -> None:
        self.config, self.kv, self.pool, self.clock = config, kv, kv.pool, kv.clock
        self.requests: dict[str, RequestState] = {}
        self.computed = Counter[str]()  # tokens since the start, by tenant
        self.hits = Counter[tuple[str, str]]()  # prompt tokens, by tenant and where they were found
        self.preemptions = Counter[str]()
        self.adapters = LoRASlots(config.max_adapters)
        self.pacer = Pacer(config.max_step_ms / 1000, double_cost_context)
        self.fetch: Fetch = lambda request: None
        self._fair = config.scheduling == "fair"
        self._may_preempt = config.capacity_policy == "max_utilization"
        self.policy = FairShare(self.pool.accounts.weight) if self._fair else Policy()
        self._holdings = Holdings(self._resources())
        self.running = self._holdings.running
        # The last token of a sequence needs no KV.
        self._max_length = min(config.max_model_len, config.kv_blocks * config.block_size + 1)
        self._step_tokens = config.max_step_tokens  # fewer for a while after memory ran out
        self._tenants = self._flex_requests = 0
        self._arrivals, self._next_plan, self._outputs = count(), StepPlan(), list[EngineOutput]()

    def add(self, asked: EngineRequest, *, preparing: bool = False) -> RequestState:
        longest = min(len(asked.prompt) + asked.max_tokens, self._max_length)
        self.requests[asked.id] = request = RequestState(
            **vars(asked), arrival=next(self._arrivals), arrived_at=self.clock(), longest=longest
        )
        request.preparing = True
        request.publishes = self.kv.keeps_blocks_of(request.tenant, request.generation)
        self._pace(request.service_tier == FLEX)
        if not 0 < len(request.tokens) < self._max_length:
            problem = f"it takes 1 to {self._max_length - 1} tokens, not {len(request.tokens)}"
            self.abort(request.id, EngineError("replica", "refused", problem))
        elif not preparing:
            self.enqueue(request)
        return request

    def enqueue(self, request: RequestState) -> None:
        request.preparing, request.uncached = False, self.kv.uncached(request)
        self.policy.enqueue(request)

    def abort(self, request_id: str, error: EngineError | None = None) -> None:
        """End a request at any stage. One in a step under way lets go when that is committed."""
        if (request := self.requests.get(request_id)) and not request.finish_reason:
            request.finish_reason, request.error = "error" if error else "aborted", error
            if not request.in_flight:
                self._outputs.append(request.standing())
                self._remove(request)

    def expire(self) -> None:
        """End the requests that have waited out their time without ever starting."""
        now = self.clock()
        for request in [request for request in self.requests.values() if not request.started]:
            if now - request.arrived_at >= request.queue_seconds:
                self.abort(request.id, EngineError("request", "expired"))

    def set_shares(self, shares: Mapping[str, Share]) -> None:
        """Take all the pool's tenants' terms."""
        known = set(self.pool.shares)
        self.kv.set_shares(shares)
        for request in self.requests.values():
            request.publishes &= self.kv.keeps_blocks_of(request.tenant, request.generation)
        for tenant in known:
            self._forget_if_gone(tenant)
        self._tenants = len(shares)
        self._pace()

    def schedule(self) -> StepPlan:
        parts = self._holdings, self.kv, self.policy, self.pacer, self._may_preempt, self._requeue
        Planner(Parts(*parts, self.fetch), plan := self._next_plan).fill(self._step_tokens)
        self._next_plan = StepPlan()
        return plan

    def commit(self, plan: StepPlan, result: StepResult) -> list[EngineOutput]:
        """Apply a step that ran, and return all new outputs. Only now are its blocks published."""
        requests, computed = [self.requests[each.id] for each in plan.scheduled], Counter[str]()
        for request, scheduled in zip(requests, plan.scheduled, strict=True):
            computed[request.tenant] += request.in_flight
            request.in_flight, request.scored = 0, request.scored + len(scheduled.scored)
            self._advance(request, scheduled.stop, result.results[request.id])
        if computed:
            self.policy.charge(computed)
            self.computed.update(computed)
            grown = math.ceil(1.02 * self._step_tokens)
            self._step_tokens = min(self.config.max_step_tokens, grown)
        for request in requests:
            if request.finish_reason:
                self._remove(request)
        outputs, self._outputs = self._outputs, []
        return outputs

    def shrink(self, plan: StepPlan) -> None:
        """Take back a step that ran out of memory, to try half of it."""
        self._step_tokens = plan.tokens // 2
        copies = (op for op in plan.kv_operations if isinstance(op, CopyBlock | ShiftBlocks))
        unsure = {op.request_id for op in copies}  # which may not have been done
        for request in (self.requests[each.id] for each in plan.scheduled):
            request.in_flight = 0
            if request.id in unsure:
                self._holdings.free(request)
                self._requeue(request)

    def _advance(self, request: RequestState, stop: int, result: RequestResult) -> None:
        token, logprobs, error = result
        if error:
            request.finish_reason, request.error, token = "error", error, None
        else:
            request.computed, request.reached = stop, max(stop, request.reached)
            self.kv.cache_blocks(request)
        if request.finish_reason:
            self._outputs.append(request.standing())
        elif token is not None or logprobs:
            if token is not None:
                self._append(request, token)
            self._outputs.append(output := request.standing())
            output.token_ids, output.logprobs = () if token is None else [token], logprobs

    def _append(self, request: RequestState, token: int) -> None:
        if request.generated == len(request.output):  # Its first here tells where its hits were.
            left, size = request.cached_tokens, self.config.block_size
            for source, blocks in Counter(request.fetched[: left // size]).items():
                self.hits[request.tenant, source] += blocks * size
                left -= blocks * size
            self.hits[request.tenant, "device"] += left
        request.tokens.append(token)
        if token in request.stop_ids:
            request.finish_reason = "stop"
        elif len(request.tokens) >= request.longest:
            request.finish_reason = "length"

    def _requeue(self, request: RequestState) -> None:
        """It was preempted, and holds nothing."""
        self._next_plan.preempted.append(request.id)
        self.preemptions[request.tenant] += 1
        request.synced, request.runs = None, request.runs and []  # found for where it then stood
        self.policy.enqueue(request)

    def _remove(self, request: RequestState) -> None:
        if request not in self.running and not request.preparing:
            self.policy.dequeue(request)
        self._holdings.free(request)
        del self.requests[request.id]
        self._next_plan.finished.append(request.id)
        self._forget_if_gone(request.tenant)
        self._pace(-(request.service_tier == FLEX))

    def _forget_if_gone(self, tenant: str) -> None:
        if tenant not in self.pool.shares and all(
            r.tenant != tenant for r in self.requests.values()
        ):
            self.policy.forget(tenant)
            del self.computed[tenant]

    def _resources(self) -> list[Resource]:
        resources: list[Resource] = [Units(self.config.max_running, lambda _: 1), self.adapters]
        if not self._may_preempt:
            resources.append(Units(self.pool.total, lambda r: self.kv.blocks_for(r.longest - 1)))
        if self._fair:
            resources.insert(0, Allowance(self.kv, on_growth=self._may_preempt))
        return [*resources, self.kv]  # last, since taking blocks evicts others for good

    def _pace(self, more_flex: int = 0) -> None:
        """Steps are kept short when someone may arrive who should go first."""
        self._flex_requests += more_flex
        self.pacer.enabled = self._fair and (self._tenants > 1 or self._flex_requests > 0)
