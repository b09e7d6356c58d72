"""The real router, ledgers, schedulers and block pools, with a cost model and a simulated clock.

The scheduler plans each prefill. A request then keeps its blocks and its place for as long as its
output takes. There is one gateway, which takes in one request at a time. The directory is never
behind, and the router is told the replicas' true speed.
"""

import heapq
import math
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

from actors.config import SchedulerConfig
from actors.engine.kv_cache_manager import KVCacheManager
from actors.engine.plan import RequestResult, StepPlan, StepResult
from actors.engine.scheduler import Scheduler
from actors.protocol import EngineRequest
from actors.replica.standing import Standing
from cache.checkpoints import KVCacheSpec
from cache.keys import KEY_BYTES, NO_PARENT
from cache.tiers import Match
from cluster.bench.client import Answer
from cluster.bench.loads import BLOCK, TRACE_SCALE, Call, Load
from cluster.config import RoutingConfig
from cluster.routing import Outcome, Request
from cluster.routing.inflight import InflightTracker
from cluster.routing.returns import Returns
from cluster.routing.router import Router

TENANT = "default"
EPOCH = 1e6  # so that a priority which is put back is still positive
NEVER: Future[None] = Future()


@dataclass(frozen=True)
class Machine:
    """One replica. The defaults are round figures for an 8B model on one GPU, not measured ones."""

    blocks: int = 1000
    scale: int = (
        TRACE_SCALE  # the tokens that one of the load's stands for; all below are such tokens
    )
    step_tokens: int = 8192
    step_seconds: float = 0.01
    tokens_per_second: float = 20_000
    double_cost_context: float = 32_768
    max_running: int = 256
    # If it is given, outputs slow nobody. If not, each token of one is a row of a step.
    seconds_per_output: float | None = 0.02
    row_seconds: float = 0.0
    context_seconds: float = 0.0  # of such a row, for each token of its prompt
    gateway_seconds: float = 0.0  # for each request
    latency: float = 0.0  # there and back

    def prefill_seconds(self, start: int, stop: int) -> float:
        attention = self.scale * (start + stop) / 2 / self.double_cost_context
        return self.scale * (stop - start) * (1 + attention) / self.tokens_per_second


@dataclass
class Replica:
    id: str
    scheduler: Scheduler
    inflight: InflightTracker
    stepping: bool = False
    prefilling: int = 0
    steps: int = 0
    decoding: list[tuple[int, str, float, Callable[[], None]]] = field(default_factory=list)
    decode_seconds: float = 0  # that those add to a step. They are a heap, by their last step.


class Simulator:
    """Good for one run. The router sees prompts at full size, since its weights are in tokens."""

    def __init__(
        self, profile: str | list[Any], replicas: int, machine: Machine, *, learns: bool = True
    ) -> None:
        self._machine, self._now, self._gateway_free = machine, 0.0, 0.0
        self._returns = Returns() if learns else None
        self.peak_output = 0  # the most tokens that one replica's requests at once went on to make
        self._outputs = Counter[str]()
        self._router = Router(RoutingConfig.model_validate({"profile": profile}).profile)
        self._replicas = {str(id): self._replica(str(id)) for id in range(replicas)}
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._serial = count()
        self._waiting: dict[str, tuple[Call, Request, float]] = {}  # and when it was sent
        self._unsent: list[Call] = []
        self._answers: list[Answer] = []

    def run(self, load: Load) -> list[Answer]:
        """At the load's own times."""
        for call in load:
            self._after(call.at, partial(self._send, call))
        return self._run()

    def run_open(self, load: Load, utilization: float) -> list[Answer]:
        """At the load's own times, stretched to this share of what is prefilled with no cache."""
        work = sum(self._machine.prefill_seconds(0, call.length) for call in load)
        stretch = work / (utilization * len(self._replicas)) / (load[-1].at - load[0].at or 1)
        return self.run([call._replace(at=stretch * (call.at - load[0].at)) for call in load])

    def run_closed(self, load: Load, clients: int) -> list[Answer]:
        """In order, each client sending its next when its last has ended."""
        self._unsent = list(reversed(load[clients:]))
        for call in load[:clients]:
            self._send(call)
        return self._run()

    def _replica(self, id: str) -> Replica:
        machine, clock = self._machine, lambda: EPOCH + self._now
        config = SchedulerConfig(
            block_size=BLOCK,
            kv_blocks=machine.blocks,
            max_model_len=machine.blocks * BLOCK,
            max_step_tokens=max(1, machine.step_tokens // machine.scale),
            max_running=machine.max_running,
            max_step_ms=math.inf,
            speculation=False,
        )
        scheduler = Scheduler(config, KVCacheManager(KVCacheSpec(), config, clock, clock))
        return Replica(id, scheduler, InflightTracker(id, machine.blocks))

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (self._now + seconds, next(self._serial), action))

    def _run(self) -> list[Answer]:
        while self._events:
            self._now, _, action = heapq.heappop(self._events)
            action()
        if self._waiting:
            raise RuntimeError(f"{len(self._waiting)} requests were never answered")
        return self._answers

    def _send(self, call: Call) -> None:
        self._gateway_free = max(self._now, self._gateway_free) + self._machine.gateway_seconds
        self._after(self._gateway_free - self._now, partial(self._route, call, self._now))

    def _route(self, call: Call, sent: float) -> None:
        id, machine, scale = str(next(self._serial)), self._machine, self._machine.scale
        keys = [(1 + block).to_bytes(KEY_BYTES) for block in call.full_blocks]
        sizes = call.length * scale, call.output, BLOCK * scale
        request = Request(id, TENANT, *sizes, keys, double_cost_context=machine.double_cost_context)
        candidates = []
        for replica in self._replicas.values():
            room = {TENANT: replica.scheduler.pool.free}
            replica.inflight.hear(Standing(1 / machine.tokens_per_second, room=room))
            held = len(replica.scheduler.pool.match(keys))
            candidates.append(
                replica.inflight.candidate(request, Match(held, held, held), self._now)
            )
        choice = self._router.on_request(request, candidates)
        replica = self._replicas[choice.id]
        replica.inflight.open(request, request.prompt_tokens - choice.cached_tokens, self._now)
        prompt = [call.ids[-1]] * call.length  # Only its end is read, to see if it is a repeat.
        asked = EngineRequest(id, TENANT, prompt, NO_PARENT, keys, max_tokens=2)
        if self._returns:
            cached = max(each.cached_tokens for each in candidates) // request.block_size
            capacity = machine.blocks * len(candidates)
            asked.keep_seconds = -self._returns.observe(id, keys, cached, capacity, self._now)
        replica.scheduler.add(asked)
        replica.prefilling += 1
        self._waiting[id] = call, request, sent
        self._step(replica)

    def _step(self, replica: Replica) -> None:
        if replica.stepping:
            return
        plan = replica.scheduler.schedule() if replica.prefilling else StepPlan()
        if not (plan.scheduled or replica.decoding):
            return
        replica.stepping, machine = True, self._machine
        work = sum(machine.prefill_seconds(chunk.start, chunk.stop) for chunk in plan.scheduled)
        self._after(
            machine.step_seconds + work + replica.decode_seconds,
            partial(self._commit, replica, plan),
        )

    def _commit(self, replica: Replica, plan: StepPlan) -> None:
        replica.steps += 1
        while replica.decoding and replica.decoding[0][0] <= replica.steps:
            _, _, seconds, end = heapq.heappop(replica.decoding)
            replica.decode_seconds -= seconds
            end()
        if plan.scheduled:
            scheduler, results = replica.scheduler, {}
            for each in plan.scheduled:
                samples = each.stop >= len(scheduler.requests[each.id].tokens)
                results[each.id] = RequestResult(0 if samples else None)
            for output in scheduler.commit(plan, StepResult(results)):
                if output.token_ids:
                    self._start_decoding(replica, output.request_id, output.cached_tokens)
            scheduler.pool.take_events()
        replica.stepping = False
        self._step(replica)

    def _start_decoding(self, replica: Replica, id: str, cached: int) -> None:
        (call, request, sent), machine = self._waiting.pop(id), self._machine
        replica.scheduler.requests[id].kv_loading = NEVER
        replica.inflight.prefilled(request, self._now)
        replica.prefilling -= 1
        self._outputs[replica.id] += call.output
        self.peak_output = max(self.peak_output, self._outputs[replica.id])
        wait, left = self._now - sent + machine.latency, max(0, call.output - 1)
        self._answers.append(Answer(wait, [], call.length, cached, call.output))
        outcome = Outcome(replica.id, "length", cached * machine.scale, call.output, wait, wait)
        end: Callable[[], None] = partial(self._end, replica, request, outcome)
        if machine.seconds_per_output is not None or not left:
            self._after(left * (machine.seconds_per_output or 0), end)
        else:
            seconds = machine.row_seconds + machine.context_seconds * request.prompt_tokens
            replica.decode_seconds += seconds
            heapq.heappush(replica.decoding, (replica.steps + left, id, seconds, end))

    def _end(self, replica: Replica, request: Request, outcome: Outcome) -> None:
        replica.scheduler.abort(request.id)
        replica.inflight.close(request, request.keys, self._now)
        self._outputs[replica.id] -= outcome.completion_tokens
        self._router.on_response(request, outcome)
        self._step(replica)
        if self._unsent:
            self._send(self._unsent.pop())
