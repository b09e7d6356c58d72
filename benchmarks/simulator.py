"""The real router, ledgers, schedulers and block pools, with a cost model and a simulated clock.

Prefill runs step by step. Decoding doesn't: a request keeps its blocks and its place for as long as
its output takes, and slows nobody. There is one gateway, which takes in one request at a time.
The directory is never behind, and the router is told the replicas' true speed.
"""

import heapq
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import count, repeat

from actors.engine.plan import StepPlan
from actors.engine.scheduler import Scheduler
from actors.protocol import EngineRequest
from actors.replica.standing import Standing
from benchmarks.cluster import Answer
from benchmarks.loads import BLOCK, SHRINK, Call, Load
from benchmarks.peers import profile_of
from benchmarks.scheduling import bare_scheduler, result_of
from cache.keys import KEY_BYTES, NO_PARENT
from cache.tiers import Match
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
    scale: int = SHRINK  # the tokens that one of the load's stands for; all below are such tokens
    step_tokens: int = 8192
    step_seconds: float = 0.01
    tokens_per_second: float = 20_000
    double_cost_context: float = 32_768
    seconds_per_output: float = 0.02
    gateway_seconds: float = 0.0  # for each request

    def prefill_seconds(self, start: int, stop: int) -> float:
        attention = self.scale * (start + stop) / 2 / self.double_cost_context
        return self.scale * (stop - start) * (1 + attention) / self.tokens_per_second


@dataclass
class Replica:
    id: str
    scheduler: Scheduler
    inflight: InflightTracker
    stepping: bool = False


class Simulator:
    """Good for one run. The router sees prompts at full size, since its weights are in tokens."""

    def __init__(
        self, profile: str, replicas: int, machine: Machine, *, learns: bool = True
    ) -> None:
        self._machine, self._now, self._gateway_free = machine, 0.0, 0.0
        self._returns = Returns() if learns else None
        plugins = profile_of(profile, machine.blocks * BLOCK * machine.scale)
        self._router = Router(RoutingConfig.model_validate({"profile": plugins}).profile)
        self._replicas = {str(id): self._replica(str(id)) for id in range(replicas)}
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._serial = count()
        self._waiting: dict[str, tuple[Call, Request, float]] = {}  # and when it was sent
        self._unsent: list[Call] = []
        self._answers: list[Answer] = []

    def run_open(self, load: Load, utilization: float) -> list[Answer]:
        """At the load's own times, stretched to this share of what is prefilled with no cache."""
        work = sum(self._machine.prefill_seconds(0, call.length) for call in load)
        stretch = work / (utilization * len(self._replicas)) / (load[-1].at - load[0].at or 1)
        for call in load:
            self._after(stretch * (call.at - load[0].at), partial(self._send, call))
        return self._run()

    def run_closed(self, load: Load, clients: int) -> list[Answer]:
        """In order, each client sending its next when its last has ended."""
        self._unsent = list(reversed(load[clients:]))
        for call in load[:clients]:
            self._send(call)
        return self._run()

    def _replica(self, id: str) -> Replica:
        machine, clock = self._machine, lambda: EPOCH + self._now
        scheduler = bare_scheduler(
            clock,
            block_size=BLOCK,
            kv_blocks=machine.blocks,
            max_model_len=machine.blocks * BLOCK,
            max_step_tokens=machine.step_tokens // machine.scale,
            max_running=256,
        )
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
        self._waiting[id] = call, request, sent
        self._step(replica)

    def _step(self, replica: Replica) -> None:
        if replica.stepping or not (plan := replica.scheduler.schedule()).scheduled:
            return
        replica.stepping, machine = True, self._machine
        work = sum(machine.prefill_seconds(chunk.start, chunk.stop) for chunk in plan.scheduled)
        self._after(machine.step_seconds + work, partial(self._commit, replica, plan))

    def _commit(self, replica: Replica, plan: StepPlan) -> None:
        scheduler = replica.scheduler
        outputs = scheduler.commit(plan, result_of(scheduler, plan, repeat(0)))
        for update in (output for output in outputs if output.token_ids):
            call, request, sent = self._waiting.pop(update.request_id)
            scheduler.requests[request.id].kv_loading = NEVER
            replica.inflight.prefilled(request, self._now)
            wait, cached = self._now - sent, update.cached_tokens
            self._answers.append(Answer(wait, [], call.length, cached, call.output))
            decoding = max(0, call.output - 1) * self._machine.seconds_per_output
            cached *= self._machine.scale
            outcome = Outcome(replica.id, "length", cached, call.output, wait, wait + decoding)
            self._after(decoding, partial(self._end, replica, request, outcome))
        scheduler.pool.take_events()
        replica.stepping = False
        self._step(replica)

    def _end(self, replica: Replica, request: Request, outcome: Outcome) -> None:
        replica.scheduler.abort(request.id)
        replica.inflight.close(request, request.keys, self._now)
        self._router.on_response(request, outcome)
        self._step(replica)
        if self._unsent:
            self._send(self._unsent.pop())
