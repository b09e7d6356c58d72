"""One gateway's parts for jobs, wired together."""

import asyncio

from cache.results import ResultStore
from cluster.chores import Chore
from cluster.config import Settings
from cluster.jobs.batch_run import BatchRunner
from cluster.jobs.files import Files
from cluster.jobs.generating import PatientGenerator
from cluster.jobs.journal import Journal
from cluster.jobs.queue import JobQueue, Lane
from cluster.jobs.records import BATCHES, WORKFLOWS, Job, Outcome
from cluster.jobs.service import JobService
from cluster.jobs.worker import Worker
from cluster.jobs.workflows import Workflows
from cluster.requests.generation import Generator
from cluster.requests.pooling import Pooler
from cluster.tenants.records import Tenant
from cluster.tenants.registry import Registry

BATCHES_AT_ONCE = 1  # per tenant and gateway, since two would evict each other's prefixes


class Jobs:
    """Implements the worker's `Work`."""

    def __init__(
        self,
        settings: Settings,
        store: ResultStore,
        queue: JobQueue,
        registry: Registry,
        generator: Generator,
    ) -> None:
        self._settings, self._registry = settings, registry
        self._watchdog = generator.admission.watchdog
        self.worker = Worker(store, queue, settings.jobs, self)
        self.service = JobService(store, queue, settings.jobs.result_ttl, self.worker.wake)
        self.files = Files(settings.state_dir / "files")
        self.pooler = Pooler(generator)
        self._generator = PatientGenerator(generator, self.pooler, registry, self._window)
        self._batches = BatchRunner(
            self.files,
            self.service,
            self._generator,
            self._window,
            settings.gateway,
        )
        self.workflows = Workflows(settings.workflows, generator, self._generator, self._window)

    def chores(self) -> list[tuple[Chore, float]]:
        return [(self.worker.take, 0.02), (self.worker.renew, 1), (self._sweep, 3600)]

    async def forget(self, tenant: Tenant) -> None:
        await asyncio.to_thread(self.files.forget, tenant.owner)
        await self.service.forget(tenant)

    async def perform(self, journal: Journal) -> Outcome:
        job = journal.job
        async with self._watchdog.guard(self._generator.tenant_of(job), job.key, job=True):
            if job.route == BATCHES:
                return await self._batches.run(journal)
            if job.route.startswith(WORKFLOWS):
                return await self.workflows.run_job(journal)
            return await self._generator.run(journal)

    async def salvage(self, job: Job, failure: Outcome) -> Outcome:
        record = self._registry.records.get(job.tenant)
        deleted = record and job.owner != f"{job.tenant}.{record.life}"  # and must leave no file
        if job.route != BATCHES or deleted:
            return failure
        return await asyncio.to_thread(self._batches.salvage, job, failure)

    async def tidy(self, job: Job) -> None:
        if job.route == BATCHES:
            await asyncio.to_thread(self.files.clear_batch, job)

    def capacity(self, lane: Lane) -> int:
        return BATCHES_AT_ONCE if lane.kind == "batches" else self._window(lane.tenant)

    def _window(self, name: str) -> int:
        """How many of a tenant's requests to have in hand. Its interactive ones keep room."""
        if not (tenant := self._registry.tenants.get(name)):
            return 1
        room = min(tenant.settings.max_concurrent, tenant.settings.max_queued)
        return max(
            1, min(self._settings.jobs.concurrency, room // 2 // self._settings.gateway.replicas)
        )

    async def _sweep(self) -> None:
        await asyncio.to_thread(self.files.sweep)
