"""The path of a request that embeds or reranks.

Its inputs are routed a part at a time, and only a few parts are on each replica at once. So a large
request spreads over the pool, and costs the event loop little for each input.
"""

import asyncio
import math
import secrets
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from actors.config import ModelInfo, Pooling
from actors.protocol import EngineError, EngineOutput, EngineRequest
from actors.timing import QUEUE
from cache.keys import BlockHash
from cluster import offload
from cluster.config.tenants import UNLIMITED, ServiceTier
from cluster.errors import FailedError, RequestError
from cluster.protocol.embeddings import Pooled, PoolingBody
from cluster.requests.admission import Ticket
from cluster.requests.dispatch import Attempts, error_for_caller
from cluster.requests.generation import Generator
from cluster.requests.placement import Survey
from cluster.requests.pooling_inputs import Input, make_inputs
from cluster.requests.preprocessing import context_of, tenant_root
from cluster.requests.request import SERVICE_TIERS, granted_tier
from cluster.routing.protocols import Outcome
from cluster.telemetry.summary import Summary
from cluster.tenants.records import Tenant
from cluster.validation import Json

PART_INPUTS = 64  # An engine takes in a part at one go, while others' wait.
LEAST_PART_TOKENS, PART_TOKENS = 512, 4096  # Fewer aren't worth another replica's step.
PARTS_PER_REPLICA = 4  # at once, of one request


@dataclass(frozen=True)
class PoolingRequest:
    tenant: Tenant
    key: str  # whom usage is counted under
    body: PoolingBody
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    headers: dict[str, str] = field(default_factory=dict)  # for the response; filled on the way
    summary: Summary = field(default_factory=Summary)

    @property
    def service_tier(self) -> ServiceTier:
        return granted_tier(self.body.service_tier, self.tenant)


@dataclass
class Pooler:
    generator: Generator

    async def pool(self, request: PoolingRequest) -> Pooled:
        """Cancelling it cancels the work."""
        tenant, body, admission = request.tenant, request.body, self.generator.admission
        spec = self.generator.registry.resolve(tenant, body.model)
        async with admission.ticket(request, spec) as ticket:
            if body.model in tenant.settings.of_model(spec.key).adapters:
                raise RequestError(f"is an adapter, which can't {body.TASK}", param="model")
            name = body.model or spec.name
            if known := self.generator.fleet.known(spec.key):  # so that a mistake starts no replica
                _pooling_for(body, name, known.info)
            with request.summary.queueing():
                model = await self.generator.model_for(tenant, body.model)
            pooling = _pooling_for(body, name, model.info)
            root = tenant_root(model, tenant, body.cache_salt, None)
            context = min(context_of(model, tenant), model.info.capacity)
            asked = body, model, pooling, context, root
            large = offload.is_large(body)
            inputs = await offload.in_thread(tenant.name, make_inputs, *asked, large=large)
            await _Run(self.generator, ticket, request, model.info, root).compute(inputs)
            ticket.finished = True
        summary, rows = request.summary, [each.pooled for each in inputs]
        counts = summary.prompt_tokens, summary.cached_tokens
        return Pooled(request.id, name, pooling, rows, *counts, summary.replica)

    async def for_handle(self, body: PoolingBody, tenant: str) -> Json:
        caller = self.generator.registry.active(tenant)
        pooled = await self.pool(PoolingRequest(caller, "handle", body))
        return await offload.in_thread(tenant, body.for_handle, pooled, large=is_large(pooled))


def _pooling_for(body: PoolingBody, name: str, model: ModelInfo) -> Pooling:
    if not (pooling := model.pooling) or pooling.task != body.TASK:
        task = pooling.task if pooling else "generate"
        raise RequestError(f"{name!r} can only {task}, and not {body.TASK}", param="model")
    body.check(pooling)
    return pooling


def is_large(pooled: Pooled) -> bool:
    return len(pooled.rows) * (pooled.pooling.dimensions + 16) > offload.LARGE


@dataclass
class _Run:
    generator: Generator
    ticket: Ticket
    request: PoolingRequest
    model: ModelInfo
    root: BlockHash
    started: float = math.inf  # when a replica first worked on any input

    async def compute(self, inputs: Sequence[Input]) -> None:
        ticket, tenant = self.ticket, self.request.tenant
        ticket.choices, tokens = inputs, sum(len(each.tokens) for each in inputs)
        self.request.summary.prompt_length = tokens
        limited = tenant.settings.tokens_per_minute != UNLIMITED
        await self.generator.admission.reserve(ticket, tokens * limited)
        pool = await self.generator.fleet.wait_for_pool(tenant.name, ticket.spec.key)
        replicas = len(pool.members())
        size = min(max(LEAST_PART_TOKENS, math.ceil(tokens / replicas)), PART_TOKENS)
        left, tasks = iter(parts := list(_parts(inputs, size))), []

        async def drive() -> None:
            for part in left:
                await self._finish(part)

        for each in inputs[: min(len(parts), PARTS_PER_REPLICA * replicas)]:
            each.task = asyncio.create_task(drive())
            tasks.append(each.task)
        began = time.monotonic()
        try:
            await asyncio.gather(*tasks)
        finally:
            ticket.stop()
            await asyncio.wait(tasks)
            started = min(self.started, ended := time.monotonic())
            self.request.summary.spend(0, [started - began, 0, ended - started])

    async def _finish(self, part: Sequence[Input]) -> None:
        """After a replica is lost, only the inputs that it hadn't answered go to another."""
        placer, summary = self.generator.dispatcher.placer, self.request.summary
        for attempt in (attempts := Attempts(self.request.id, summary)):
            await offload.take_turn(self.request.tenant.name)
            asked = self._engine_requests(left := [each for each in part if not each.pooled])
            asked[0].suspect = attempt > 0
            # The first input stands for the part's prefix, such as a reranker's query.
            survey = await placer.survey(asked[0], self.model, self.ticket.spec.key, exact=False)
            tokens = sum(len(each.prompt) for each in asked)
            survey = replace(survey, routed=replace(survey.routed, prompt_tokens=tokens))
            summary.pool, summary.routing_seconds = survey.pool, time.monotonic() - survey.began
            stay = _Stay(self, survey, dict(zip((each.id for each in asked), left, strict=True)))
            summary.replica = stay.replica
            if not (error := await stay.run(asked)):
                break
            if error.scope == "request":
                raise error_for_caller(error, asked[0])
            attempts.lost(stay.replica, error, stay.to_blame)
        if not np.isfinite(np.frombuffer(b"".join(each.pooled for each in part), "<f4")).all():
            raise FailedError("the model gave a value that isn't finite; try a wider engine.dtype")

    def _engine_requests(self, inputs: Sequence[Input]) -> list[EngineRequest]:
        request, tenant, attempt = self.request, self.request.tenant, secrets.token_hex(4)
        tier = SERVICE_TIERS.index(request.service_tier)
        causal = bool(self.model.pooling and self.model.pooling.causal)
        started = bool(request.summary.inputs)
        return [
            EngineRequest(
                f"{request.id}-{each.index}-{attempt}",
                tenant.name,
                each.tokens.tolist(),
                self.root,
                each.keys,
                max_tokens=1,
                generation=tenant.generation,
                service_tier=tier,
                priority=request.body.priority,
                queue_seconds=math.inf if started else tenant.settings.queue_timeout,
                unsplit=() if causal else ((0, len(each.tokens)),),
                second_segment=each.second_segment,
            )
            for each in inputs
        ]


class _Stay:
    """One part's on one replica, which `Placement` is for one choice."""

    def __init__(self, run: _Run, survey: Survey, inputs: dict[str, Input]) -> None:
        self._run, self._routed, self._open = run, survey.routed, inputs
        self._router = run.generator.dispatcher.placer.router
        self._choice = self._router.on_request(survey.routed, survey.candidates(survey.pool))
        self._member, self._ended = survey.members[self._choice.id], asyncio.Event()
        self._error: EngineError | None = None
        self._wanted = True
        self.replica, self.to_blame, self._suspicious = self._choice.id, False, True

    async def run(self, asked: Sequence[EngineRequest]) -> EngineError | None:
        """After a request's own error, the rest of the part is aborted."""
        client, inflight, routed = self._member.client, self._member.inflight, self._routed
        inputs, began = list(self._open.values()), time.monotonic()
        # A suspect is sent a receipt, so that a replica which was already dead isn't its fault.
        self._suspicious = not asked[0].suspect
        inflight.open(routed, routed.prompt_tokens - self._choice.cached_tokens, began)
        for request in asked:
            client.add(request, self._on_output)
        try:
            await self._ended.wait()
        finally:
            now, done = time.monotonic(), all(each.pooled for each in inputs)
            inflight.close(routed, routed.keys if done else (), now)
            reason = "stop" if done else "error" if self._error else "cancelled"
            cached = sum(each.cached for each in inputs)
            outcome = Outcome(self.replica, reason, cached, 0, None, now - began)
            self._router.on_response(routed, outcome)
            if self._open:
                self._wanted = False
                self._ended.clear()
                for id in list(self._open):
                    client.abort(id)
                await self._ended.wait()  # to hear how much was computed
        return self._error

    def _on_output(self, output: EngineOutput) -> None:
        pool, error = self._member.pool, output.error
        if not error:
            self._suspicious = pool.trusts(self.replica)  # and so isn't just draining
        if not output.finish_reason:
            return
        if timing := output.timing:
            worked = sum(timing.seconds) - timing.seconds[QUEUE]
            self._run.started = min(self._run.started, time.monotonic() - worked)
        answered = self._open.pop(output.request_id)
        answered.pooled, answered.cached = output.pooled, output.cached_tokens
        answered.reached = output.cached_tokens + output.computed_tokens
        if self._wanted and output.pooled:
            self._run.generator.admission.record_input(self._run.ticket, self.replica)
        elif self._wanted and not self._error:
            self._error = error = error or EngineError("request", "failed", "no output")
            if error.scope == "request":
                self._ended.set()
            else:
                lost = error.code == "lost" and self._suspicious
                self.to_blame = lost or error.code == "failed"
                pool.distrust(self.replica)
        if not self._open:
            self._ended.set()


def _parts(inputs: Sequence[Input], size: int) -> Iterator[Sequence[Input]]:
    start = tokens = 0
    for stop, each in enumerate(inputs, 1):
        tokens += len(each.tokens)
        if tokens >= size or stop - start == PART_INPUTS or stop == len(inputs):
            yield inputs[start:stop]
            start, tokens = stop, 0
