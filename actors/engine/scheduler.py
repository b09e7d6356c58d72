"""A replica's requests, from arrival to their end. `Planner` decides each step."""

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import count

from actors.config import ModelInfo
from actors.engine.counts import Counts
from actors.engine.fairness import FairShare
from actors.engine.lora_slots import LoRASlots
from actors.engine.pacing import Pacer
from actors.engine.plan import StepPlan, StepResult
from actors.engine.planner import Fetch, Parts, Planner
from actors.engine.policy import FirstComeFirstServed, Policy
from actors.engine.request import Equipment, RequestState, Update
from actors.engine.resources import Allowance, Holdings, KVCacheManager, Resource, Units
from actors.engine.reuse import ChunkReuse
from actors.engine.tails import Tails
from actors.protocol import FLEX, EngineRequest, FinishReason, RefusedError
from cache.blocks import BlockPool
from cache.shares import Share


@dataclass(frozen=True)
class SchedulerConfig:
    block_size: int
    max_model_len: int
    max_step_tokens: int
    max_running: int
    max_step_ms: float = math.inf
    double_cost_context: int = 4096
    scheduling: str = "fair"
    capacity_policy: str = "max_utilization"
    max_adapters: int = 4
    cuda_graphs: bool = False  # with them, decodes run a step ahead

    @classmethod
    def of(cls, info: ModelInfo) -> "SchedulerConfig":
        return cls(**{name: getattr(info, name) for name in cls.__dataclass_fields__})


class Scheduler:
    def __init__(
        self, pool: BlockPool, limits: SchedulerConfig, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.pool, self.limits, self.clock = pool, limits, clock
        self.requests: dict[str, RequestState] = {}
        self.computed: Counter[str] = Counter()  # tokens since the start, by tenant
        self.counts = Counts()
        self._step_tokens = limits.max_step_tokens  # fewer for a while after memory ran out
        self.blocks = KVCacheManager(pool, limits.block_size, ahead=limits.cuda_graphs)
        self.adapters = LoRASlots(limits.max_adapters)
        self.pacer = Pacer(limits.max_step_ms / 1000, limits.double_cost_context)
        self._tenants = self._flex_requests = 0
        self._briefed = False
        self._fair = limits.scheduling == "fair"
        self._may_preempt = limits.capacity_policy == "max_utilization"
        self.policy: Policy = (
            FairShare(pool.accounts.weight) if self._fair else FirstComeFirstServed()
        )
        # The last token of a sequence needs no KV.
        self._max_length = min(limits.max_model_len, pool.total * limits.block_size + 1)
        self._holdings = Holdings(self._resources())
        self.running = self._holdings.running
        self.fetch: Fetch = lambda request: None
        self._reuse = ChunkReuse(pool, limits.block_size)
        self._tails = Tails(pool, limits.block_size)
        self._arrivals = count()

    def check(self, order: EngineRequest) -> None:
        """Refuse an order that could never run. Safe to call from any thread."""
        length = len(order.prompt) + len(order.output)
        if not 0 < length < self._max_length:
            raise RefusedError(
                f"has {length} tokens, and this replica takes 1 to "
                f"{self._max_length - 1} (see engine.max_model_len and engine.kv_blocks)"
            )

    def add(self, order: EngineRequest, equipment: Equipment | None = None) -> RequestState:
        self.check(order)
        longest = min(len(order.prompt) + order.max_tokens, self._max_length)
        arrival = next(self._arrivals), self.clock()
        request = RequestState(order, *arrival, longest, equipment or Equipment())
        self.requests[order.id] = request
        request.publishes = self.keeps_blocks_of(order.tenant, order.generation)
        request.uncached = self.blocks.uncached(request)
        self.policy.enqueue(request)
        self._pace(order.service_tier == FLEX)
        return request

    def cancel(self, request_id: str) -> None:
        """Stop a request at any stage. One in a step under way lets go when that is committed."""
        if request := self.requests.get(request_id):
            request.finish_reason = "cancelled"
            if not request.in_flight:
                self._remove(request)

    def expire(self, request_id: str) -> bool:
        """Cancel a request only if it has never started."""
        expired = request_id in self.requests and not self.requests[request_id].started
        if expired:
            self.cancel(request_id)
        return expired

    def keeps_blocks_of(self, tenant: str, generation: str) -> bool:
        if not self._briefed:  # A new replica warms up before it hears of its tenants.
            self.pool.shares.setdefault(tenant, Share(generation=generation))
        return tenant in self.pool.shares and self.pool.shares[tenant].generation == generation

    def set_shares(self, shares: Mapping[str, Share]) -> None:
        """Take all the pool's tenants' terms. One that left or has a new generation is purged."""
        for tenant, old in self.pool.shares.items():
            if tenant not in shares or shares[tenant].generation != old.generation:
                self.pool.purge(tenant)
                for request in self.requests.values():
                    request.publishes &= request.order.tenant != tenant
        self.pool.shares.update(shares)  # Never emptied on the way, since other threads read it.
        for tenant in self.pool.shares.keys() - shares.keys():
            del self.pool.shares[tenant]
        for tenant in shares:
            self.pool.trim(tenant)
        self._tenants, self._briefed = len(shares), True
        self._pace()

    def schedule(self) -> StepPlan:
        parts = self._holdings, self.blocks, self.policy, self.pacer, self._reuse, self._tails
        planner = Planner(Parts(*parts, self._may_preempt, self.fetch))
        plan = planner.plan(self._step_tokens)
        self.counts.preemptions.update(request.order.tenant for request in planner.preempted)
        return plan

    def commit(self, plan: StepPlan, result: StepResult) -> list[Update]:
        """Apply a step that ran. Only now are its blocks published."""
        tokens, updates, computed = iter(result.tokens), [], Counter[str]()
        for chunk in plan.chunks:
            request = self.requests[chunk.request_id]
            computed[request.order.tenant] += request.in_flight
            request.computed, request.in_flight = chunk.stop, 0
            shifted = len(chunk.shift.blocks) * self.limits.block_size if chunk.shift else 0
            self.blocks.publish(request, chunk.start - shifted, chunk.stop)
            if request.order.cache_reuse and request.publishes:
                self._reuse.index(request, chunk.start - shifted, chunk.stop)
            request.scored += len(chunk.scored)
            token = next(tokens) if chunk.samples else None
            scores = result.scores.get(chunk.request_id, ())
            if (token is not None or scores) and not request.finish_reason:
                if token is not None:
                    request.tokens.append(token)
                    request.finish_reason = self._finish_reason(request)
                    self.counts.add_hits(request, self.limits.block_size)
                reason, cached = request.finish_reason, request.cached_tokens
                updates.append(Update(chunk.request_id, token, reason, cached, scores))
            if request.finish_reason:
                self._remove(request)
        self.policy.charge(computed)
        self.computed.update(computed)
        self._step_tokens = min(self.limits.max_step_tokens, math.ceil(1.02 * self._step_tokens))
        return updates

    def fail(self, plan: StepPlan) -> list[Update]:
        """End the requests of a step that didn't run. Nothing of that step is published."""
        for chunk in plan.chunks:
            self._remove(self.requests[chunk.request_id])
        return [Update(chunk.request_id, None, "error", 0) for chunk in plan.chunks]

    def shrink(self, plan: StepPlan) -> list[Update]:
        """Take back a step that ran out of memory, to try half of it. One token can only fail."""
        tokens = sum(chunk.stop - chunk.start for chunk in plan.chunks)
        if tokens == 1:
            return self.fail(plan)
        self._step_tokens = tokens // 2
        for chunk in plan.chunks:
            request = self.requests[chunk.request_id]
            request.in_flight = 0
            if chunk.shift or chunk.copied is not None:  # which may not have been done
                self._holdings.release(request)
                request.runs = []
                self.policy.enqueue(request)
                self.counts.preemptions[request.order.tenant] += 1
        return []

    def _resources(self) -> list[Resource]:
        resources: list[Resource] = [Units(self.limits.max_running, lambda _: 1), self.adapters]
        if not self._may_preempt:
            resources.append(Units(self.pool.total, self._blocks_at_end))
        if self._fair:
            resources.insert(0, Allowance(self.blocks, self.clock, on_growth=self._may_preempt))
        return [*resources, self.blocks]  # last, since taking blocks evicts others for good

    def _blocks_at_end(self, request: RequestState) -> int:
        return -(-(request.longest - 1) // self.limits.block_size)

    def _finish_reason(self, request: RequestState) -> FinishReason | None:
        if (matcher := request.equipment.matcher) and matcher.error:
            return "grammar"
        if request.tokens[-1] in request.order.stop_ids:
            return "stop"
        return "length" if len(request.tokens) >= request.longest else None

    def _remove(self, request: RequestState) -> None:
        if request not in self.running:
            self.policy.dequeue(request)
        self._tails.remember(request)
        self._holdings.release(request)
        del self.requests[request.order.id]
        self._pace(-(request.order.service_tier == FLEX))

    def _pace(self, more_flex: int = 0) -> None:
        """Steps are kept short when someone may arrive who should go first."""
        self._flex_requests += more_flex
        self.pacer.enabled = self._fair and (self._tenants > 1 or self._flex_requests > 0)
