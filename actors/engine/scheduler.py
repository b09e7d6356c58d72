"""A replica's requests, from arrival to their end. `Planner` decides each step."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import count, islice

from actors.config import SchedulerConfig
from actors.engine.kv_cache_manager import KVCacheManager
from actors.engine.pacing import Pacer
from actors.engine.plan import CopyBlock, RequestResult, ShiftBlocks, StepPlan, StepResult
from actors.engine.planner import Fetch, Parts, Planner
from actors.engine.policy import FairShare, Policy
from actors.engine.request import RequestState
from actors.engine.resources import Allowance, Holdings, LoRASlots, Resource, Units
from actors.engine.speculation import Speculator
from actors.protocol import FLEX, EngineError, EngineOutput, EngineRequest
from actors.timing import DECODE, LOADING, PREEMPTED, PREFILL
from cache.shares import Share

# After the last arrival that differed from the one before in tenant or tier.
CONTENDED_SECONDS = 60.0
COMPARED_ARRIVALS = 32  # with a new one, for a place where their prompts branch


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
        self.locate: Callable[[RequestState], None] = lambda request: None
        self.fetch: Fetch = lambda request: None
        self._pools = config.task in ("embed", "rerank")  # Its answer takes no position.
        # A recurrent state can't take back a draft that was wrong.
        self.speculator = Speculator(
            not (self._pools or kv.spec.state_blocks) and config.speculation
        )
        self._fair = config.scheduling == "fair"
        self._may_preempt = config.capacity_policy == "max_utilization"
        self.policy = FairShare(self.pool.accounts.weight) if self._fair else Policy()
        self._holdings = Holdings(self._resources())
        self.running = self._holdings.running
        # The last token of a sequence needs no KV.
        self._max_length = kv.spec.longest(config.kv_blocks) * config.block_size + 1
        self._step_tokens = config.max_step_tokens  # fewer for a while after memory ran out
        self._tenants = self._flex_requests = 0
        self._last_sender: tuple[str, int] | None = None
        self._contended_until = -math.inf
        self._arrivals, self._next_plan, self._outputs = count(), StepPlan(), list[EngineOutput]()

    def add(self, asked: EngineRequest, *, preparing: bool = False) -> RequestState:
        encoded = asked.unsplit[0][1] if asked.encoder_tokens else 0  # has positions of its own
        limit = min(encoded + self.config.max_model_len + self._pools, self._max_length)
        longest = min(len(asked.prompt) + asked.max_tokens, limit)
        self.requests[asked.id] = request = RequestState(
            **vars(asked), arrival=next(self._arrivals), arrived_at=self.clock(), longest=longest
        )
        request.preparing = True
        request.publishes = self.kv.keeps_blocks_of(request.tenant, request.generation)
        self._pace(request.service_tier == FLEX)
        if self._last_sender not in (None, sender := (request.tenant, request.service_tier)):
            self._contended_until = self.clock() + CONTENDED_SECONDS
        self._last_sender = sender
        if not 0 < len(request.tokens) < limit:
            problem = f"it takes 1 to {limit - 1} tokens, not {len(request.tokens)}"
            self.abort(request.id, EngineError("replica", "refused", problem))
        elif self.kv.most_held(request) > self.pool.total:
            problem = "with them, the request is too long for a replica's KV cache"
            self.abort(request.id, EngineError("request", "image", problem))
        elif not preparing:
            self.enqueue(request)
        return request

    def enqueue(self, request: RequestState) -> None:
        request.preparing, request.uncached = False, self.kv.uncached(request)
        if self.kv.spec.branches:
            latest = islice(reversed(self.requests.values()), COMPARED_ARRIVALS)
            self.kv.follow(request, [*self.running, *latest])
        self.policy.enqueue(request)

    def abort(self, request_id: str, error: EngineError | None = None) -> None:
        """End a request at any stage. It keeps its blocks until no step in flight has it."""
        if (request := self.requests.get(request_id)) and not request.finish_reason:
            request.finish_reason, request.error = "error" if error else "aborted", error
            self._report(request, request.standing())
            if request.preparation:
                request.preparation.cancel()
            if not request.in_flight:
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
        self.speculator.recent.keep(shares)
        for request in self.requests.values():
            request.publishes &= self.kv.keeps_blocks_of(request.tenant, request.generation)
        for tenant in known:
            self._forget_if_gone(tenant)
        self._tenants = len(shares)
        self._pace()

    def schedule(self, *, interrupting: bool = False) -> StepPlan:
        """Plan a step. The one before it may be in flight, and must be committed first.

        One that is `interrupting` those in flight has only requests that outrank all of theirs.
        """
        bar = self.policy.bar(r for r in self.running if r.in_flight) if interrupting else None
        self.pacer.contended = self.clock() < self._contended_until
        parts = self._holdings, self.kv, self.policy, self.pacer, self.speculator, self._may_preempt
        plan = self._next_plan
        planner = Planner(Parts(*parts, self._requeue, self.locate, self.fetch), plan)
        if served := planner.fill(self._step_tokens, bar):
            self.policy.charge(served)  # now, so that the next plan knows of this one
        for request in planner.admitted:
            if request.generated == len(request.output):  # or it is preempted until its next token
                phase = LOADING if request.kv_loading else PREFILL
                request.timing = request.timing.enter(phase, self.clock())
        for request in (self.requests[each.id] for each in plan.new):
            if request.timing.phase == LOADING:
                request.timing = request.timing.enter(PREFILL, self.clock())
        self._next_plan = StepPlan()
        return plan

    def commit(self, plan: StepPlan, result: StepResult) -> list[EngineOutput]:
        """Apply a step that ran, and return all new outputs. Only now are its blocks published."""
        ended = []
        self.speculator.observe(plan, result.seconds)
        for id, start, stop, _, _, scored, _, _, draft in plan.scheduled:
            request, own = self.requests[id], result.results[id]
            self.computed[request.tenant] += stop - start
            request.in_flight -= stop - start
            if own.void or request.spoiled:  # or planned on a step that was
                request.spoiled, request.scored = True, request.scored - len(scored)
            elif draft:
                self.speculator.drafted[request.tenant] += len(draft)
                self.speculator.accepted[request.tenant] += own.accepted
                self._advance(request, start, start + 1 + own.accepted, own, draft[: own.accepted])
            else:
                self._advance(request, start, stop, own)
            if (request.finish_reason or request.spoiled) and not request.in_flight:
                ended.append(request)
        for request in ended:
            if request.finish_reason:
                self._remove(request)
            elif not self.kv.rewind(request):
                self.restart(request)
        if plan.scheduled:
            grown = math.ceil(1.02 * self._step_tokens)
            self._step_tokens = min(self.config.max_step_tokens, grown)
        outputs, self._outputs = self._outputs, []
        return outputs

    def shrink(self, plan: StepPlan) -> None:
        """Take back the only step in flight, which ran out of memory, to try half of it."""
        allowed, self._step_tokens = self._step_tokens, plan.tokens // 2
        copies = (op for op in plan.kv_operations if isinstance(op, CopyBlock | ShiftBlocks))
        unsure = {op.request_id for op in copies}  # which may not have been done
        for each in plan.scheduled:
            request = self.requests[each.id]
            request.in_flight, request.scored = 0, request.scored - len(each.scored)
            if request.finish_reason:
                self._remove(request)
            elif request.unsplit and each.stop - each.start > allowed <= self._step_tokens:
                self.abort(request.id, EngineError("request", "failed", "MemoryError"))
            elif request.id in unsure or (
                self.kv.spec.state_blocks and not self.kv.rewind(request)
            ):
                self.restart(request)

    def restart(self, request: RequestState) -> None:
        """Preempt a running request that no step has, so that it goes on from what is cached."""
        self._holdings.free(request)
        self._requeue(request)
        request.spoiled = False

    def abandon(self, error: Callable[[str], EngineError]) -> list[EngineOutput]:
        """End every request with the error for its id. No step in flight will be committed."""
        for request in list(self.requests.values()):
            request.in_flight = 0
            if request.finish_reason:
                self._remove(request)
            self.abort(request.id, error(request.id))
        return self.commit(StepPlan(), StepResult())

    def _advance(
        self,
        request: RequestState,
        start: int,
        stop: int,
        result: RequestResult,
        accepted: Sequence[int] = (),
    ) -> None:
        token, logprobs, error, late_mask, _, pooled, _, request.forced = result
        request.late_mask = late_mask
        for each in () if request.finish_reason else accepted:  # None of them ends it.
            self._append(request, each)
        if late_mask:  # Its last position is computed again, for the logits.
            token, logprobs, stop, request.synced = None, logprobs[:-1], stop - 1, None
            request.spoiled = self.kv.spec.state_blocks > 0
        # The KV is no good after a chunk that failed, nor for a token that was dropped.
        if not error and start == request.computed and stop <= len(request.tokens):
            request.computed = stop
            if stop > request.reached:
                request.reached = stop
            if stop >= (request.published + 1) * self.config.block_size:
                self.kv.cache_blocks(request)
        if request.finish_reason:  # Its last output has gone.
            return
        if error:
            request.finish_reason, request.error = "error", error
            self._report(request, request.standing())
        elif pooled:
            self._count_hits(request)
            request.finish_reason, request.pooled = "stop", pooled
            self._report(request, request.standing())
        elif token is not None:
            self._append(request, token)
            output = request.standing([*accepted, token], logprobs)
            if request.timing.phase == DECODE:
                self._outputs.append(output)
            else:
                self._report(request, output, DECODE)
        elif logprobs:
            self._outputs.append(request.standing((), logprobs))

    def _report(
        self, request: RequestState, output: EngineOutput, phase: int | None = None
    ) -> None:
        """Send the output with the request's timing, as it ends or enters the phase."""
        phase = request.timing.phase if phase is None else phase
        output.timing = request.timing = request.timing.enter(phase, self.clock())
        self._outputs.append(output)

    def _append(self, request: RequestState, token: int) -> None:
        if request.generated == len(request.output):  # Its first here tells where its hits were.
            self._count_hits(request)
        request.tokens.append(token)
        if token in request.stop_ids:
            request.finish_reason = "stop"
        elif len(request.tokens) >= request.longest:
            request.finish_reason = "length"

    def _count_hits(self, request: RequestState) -> None:
        left, size = request.cached_tokens, self.config.block_size
        for source, blocks in Counter(request.fetched[: left // size]).items():
            self.hits[request.tenant, source] += blocks * size
            left -= blocks * size
        self.hits[request.tenant, "device"] += left

    def _requeue(self, request: RequestState) -> None:
        """It was preempted, and holds nothing."""
        self._next_plan.preempted.append(request.id)
        self.preemptions[request.tenant] += 1
        if request.timing.phase == DECODE:  # or the gateway would take it to be decoding still
            self._report(request, request.standing(), PREEMPTED)
        request.timing = request.timing.enter(PREEMPTED, self.clock())
        request.synced, request.runs = None, request.runs and []  # found for where it then stood
        self.policy.enqueue(request)

    def _remove(self, request: RequestState) -> None:
        if request not in self.running and not request.preparing:
            self.policy.dequeue(request)
        self._holdings.free(request)
        share = self.pool.shares.get(request.tenant)
        self.speculator.forget(request, may_cache=bool(request.publishes and share and share.cap))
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
            resources.append(Units(self.pool.total, self.kv.most_held))
        if self._fair:
            resources.insert(0, Allowance(self.kv, on_growth=self._may_preempt))
        return [*resources, self.kv]  # last, since taking blocks evicts others for good

    def _pace(self, more_flex: int = 0) -> None:
        """Steps are kept short when someone may arrive who should go first."""
        self._flex_requests += more_flex
        self.pacer.enabled = self._fair and (self._tenants > 1 or self._flex_requests > 0)
