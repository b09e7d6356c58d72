"""A request as a job. It takes the usual path, but waits where a caller would be told to."""

import asyncio
import random
import time
from asyncio import Semaphore
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, nullcontext
from dataclasses import replace
from functools import partial
from weakref import WeakValueDictionary

from cluster import offload
from cluster.errors import BudgetError, NotFoundError, RateLimitError, UnavailableError
from cluster.jobs.journal import Journal
from cluster.jobs.records import DEADLINE_SECONDS, Entry, Job, Outcome
from cluster.jobs.service import UNFINISHED_TTL
from cluster.protocol import BODIES, POOLING_BODIES
from cluster.protocol.base import Body, StreamedBody, events_of
from cluster.protocol.results import CompletionDelta, collect
from cluster.requests.admission import Request
from cluster.requests.generation import Generator
from cluster.requests.pooling import Pooler, PoolingRequest, is_large
from cluster.requests.request import GenerationRequest
from cluster.telemetry.summary import Summary
from cluster.tenants.records import Tenant
from cluster.tenants.registry import Registry
from cluster.validation import Json

BUDGET_POLL_SECONDS = 0.25
# The job must still be stored when it ends.
BUDGET_WAIT_SECONDS = UNFINISHED_TTL - DEADLINE_SECONDS


class PatientGenerator:
    def __init__(
        self, generator: Generator, pooler: Pooler, registry: Registry, window: Callable[[str], int]
    ) -> None:
        self._generator, self._registry, self._window = generator, registry, window
        self._pooler = pooler
        self.give_way = generator.admission.give_way
        self._turns = WeakValueDictionary[tuple[str, int, str], Semaphore]()  # while in use
        self._held_at: dict[str, float] = {}  # when each tenant's jobs last waited for its budget

    def tenant_of(self, job: Job) -> Tenant:
        if (tenant := self._registry.active(job.tenant)).owner != job.owner:
            raise NotFoundError("the job's tenant was deleted", code="tenant_not_found")
        return tenant

    async def run(self, journal: Journal) -> Outcome:
        job = journal.job
        if job.route in POOLING_BODIES:
            return await self.pool(job, job.route, job.body)
        body = await offload.in_process(job.tenant, BODIES[job.route].read, job.body)
        request = job.own(GenerationRequest.of(body, self.tenant_of(job), job.key))
        if isinstance(body, StreamedBody) and body.stream:
            return await self._stream(journal, body, request)
        return await self.answer(job, body, request)

    async def answer(self, job: Job, body: Body, request: GenerationRequest) -> Outcome:
        model = self._generator.check_model(request.tenant, body.model)
        scored = body.logprobs is not None and isinstance(body, StreamedBody)
        choices = await collect(self.deltas(job, request), packed=scored)
        word = partial(body.whole, request.head(model), choices)
        whole = await offload.in_thread(job.tenant, word) if scored else word()
        return Outcome(200, whole, {"x-replica": choices[0]["replica"]})

    async def pool(self, job: Job, route: str, fields: Json, strict: bool = False) -> Outcome:
        body = await offload.in_process(job.tenant, POOLING_BODIES[route].read, fields, strict)
        while True:
            request = PoolingRequest(
                self.tenant_of(job), job.key, body, summary=Summary(job=job.id)
            )
            async with self._patience(job), self._turn(request):
                pooled = await self._pooler.pool(request)
                break
        whole = await offload.in_thread(job.tenant, body.whole, pooled, large=is_large(pooled))
        return Outcome(200, whole, {"x-replica": pooled.replica})

    async def deltas(self, job: Job, request: GenerationRequest) -> AsyncGenerator[CompletionDelta]:
        so_far = list(request.earlier)  # A retry needs only their tokens.
        while True:
            attempt = replace(request, headers={}, summary=Summary(job=job.id))
            attempt = replace(attempt, tenant=self.tenant_of(job), earlier=tuple(so_far))
            async with (
                self._patience(job),
                self._turn(attempt),
                aclosing(self._generator.generate(attempt)) as deltas,
            ):
                async for delta in deltas:
                    so_far.append(delta | {"logprobs": []})
                    yield delta
                return

    @asynccontextmanager
    async def _patience(self, job: Job) -> AsyncIterator[None]:
        """Swallows a refusal that will pass, once it is time to try again."""
        try:
            yield
        except BudgetError:
            await self._wait_for_budget(job)
        except (RateLimitError, UnavailableError) as error:
            since = max(job.created, self._held_at.get(job.tenant, 0))
            if error.final or time.time() > since + DEADLINE_SECONDS:
                raise
            await asyncio.sleep(int(error.headers["retry-after"]) * random.uniform(1, 1.5))

    async def _wait_for_budget(self, job: Job) -> None:
        while refusal := self._generator.admission.budgets.refusal(self.tenant_of(job)):
            self._held_at[job.tenant] = time.time()
            if time.time() > job.created + BUDGET_WAIT_SECONDS:
                raise refusal
            await asyncio.sleep(BUDGET_POLL_SECONDS)

    @asynccontextmanager
    async def _turn(self, request: Request) -> AsyncIterator[None]:
        """A place in the tenant's window. Flex work, which may stall, leaves a quarter of them."""
        size = self._window(request.tenant.name)
        every = self._turns.setdefault((request.tenant.name, size, "every"), Semaphore(size))
        most = Semaphore(max(1, 3 * size // 4))
        flex = self._turns.setdefault((request.tenant.name, size, "flex"), most)
        async with flex if request.service_tier == "flex" else nullcontext(), every:
            yield

    async def _stream(
        self, journal: Journal, body: StreamedBody, request: GenerationRequest
    ) -> Outcome:
        """Earlier tries' deltas give their events again, which are skipped; the rest are new."""
        job, entries = journal.job, await journal.earlier()
        earlier = [delta for entry in entries for delta in entry.pieces]
        unwritten: list[CompletionDelta] = []
        rest = self.deltas(job, replace(request, earlier=earlier))

        async def deltas() -> AsyncIterator[CompletionDelta]:
            async for delta in rest:
                unwritten.append(delta)
                yield delta

        async with aclosing(rest):
            if not entries and not job.shown:  # Until the first token, an error is a status.
                unwritten.append(await anext(rest))
                earlier = list(unwritten)
            to_skip, writer = len(entries), body.writer(request.head(job.model))
            async for event in events_of(job.tenant, writer, earlier, deltas()):
                if (to_skip := to_skip - 1) < 0:
                    await journal.write(Entry(event, list(unwritten)))
                    unwritten.clear()
        return Outcome(200, event.get("response", {}))
