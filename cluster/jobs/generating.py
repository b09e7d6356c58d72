"""A generation as a job. It takes the usual path, but waits where a caller would be told to."""

import asyncio
import random
import time
from asyncio import Semaphore
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, nullcontext
from dataclasses import replace

from cluster.errors import NotFoundError, RateLimitError, UnavailableError
from cluster.jobs.journal import Journal
from cluster.jobs.records import DEADLINE_SECONDS, Entry, Job, Outcome
from cluster.protocol import BODIES
from cluster.protocol.base import Body, StreamedBody
from cluster.protocol.results import CompletionDelta, join
from cluster.requests.generation import Generator
from cluster.requests.request import GenerationRequest
from cluster.telemetry.summary import Summary
from cluster.tenants.records import Tenant
from cluster.tenants.registry import Registry


class PatientGenerator:
    def __init__(
        self, generator: Generator, registry: Registry, window: Callable[[str], int]
    ) -> None:
        self._generator, self._registry, self._window = generator, registry, window
        self._turns: dict[tuple[str, int], tuple[Semaphore, Semaphore]] = {}  # by tenant and window

    def tenant_of(self, job: Job) -> Tenant:
        if (tenant := self._registry.active(job.tenant)).owner != job.owner:
            raise NotFoundError("the job's tenant was deleted", code="tenant_not_found")
        return tenant

    async def run(self, journal: Journal) -> Outcome:
        job = journal.job
        body = BODIES[job.route].parse(job.body)
        call = job.own(body.call(self.tenant_of(job), job.key))
        if isinstance(body, StreamedBody) and body.stream:
            return await self._stream(journal, body, call)
        return await self.answer(job, body, call)

    async def answer(self, job: Job, body: Body, call: GenerationRequest) -> Outcome:
        model = self._generator.check_model(call.tenant, body.model)
        choices = join([delta async for delta in self.deltas(job, call)])
        return Outcome(200, body.whole(call, model, choices), {"x-replica": choices[0]["replica"]})

    async def deltas(self, job: Job, call: GenerationRequest) -> AsyncGenerator[CompletionDelta]:
        so_far = list(call.earlier)
        while True:
            attempt = replace(call, headers={}, summary=Summary())
            attempt = replace(attempt, tenant=self.tenant_of(job), earlier=tuple(so_far))
            try:
                async with self._turn(attempt), aclosing(self._generator.deltas(attempt)) as deltas:
                    async for delta in deltas:
                        so_far.append(delta)
                        yield delta
                return
            except (RateLimitError, UnavailableError) as error:
                if error.final or time.time() > job.created + DEADLINE_SECONDS:
                    raise
                await asyncio.sleep(int(error.headers["retry-after"]) * random.uniform(1, 1.5))

    @asynccontextmanager
    async def _turn(self, call: GenerationRequest) -> AsyncIterator[None]:
        """A place in the tenant's window. Flex work, which may stall, leaves a quarter of them."""
        size = self._window(call.tenant.name)
        fresh = Semaphore(size), Semaphore(max(1, 3 * size // 4))
        every, flex = self._turns.setdefault((call.tenant.name, size), fresh)
        async with flex if call.service_tier == "flex" else nullcontext(), every:
            yield

    async def _stream(
        self, journal: Journal, body: StreamedBody, call: GenerationRequest
    ) -> Outcome:
        """Earlier tries' pieces give their events again, which are skipped; the rest are new."""
        job, entries = journal.job, await journal.earlier()
        earlier = [delta for entry in entries for delta in entry.pieces]
        unwritten: list[CompletionDelta] = []
        rest = self.deltas(job, replace(call, earlier=earlier))

        async def deltas() -> AsyncIterator[CompletionDelta]:
            for delta in earlier:
                yield delta
            async for delta in rest:
                unwritten.append(delta)
                yield delta

        async with aclosing(rest):
            if not entries and not job.shown:  # Until the first token, an error is a status.
                unwritten.append(await anext(rest))
                earlier = list(unwritten)
            to_skip = len(entries)
            async for event in body.events(call, job.model, deltas()):
                if (to_skip := to_skip - 1) < 0:
                    await journal.write(Entry(event, list(unwritten)))
                    unwritten.clear()
        return Outcome(200, event.get("response", {}))
