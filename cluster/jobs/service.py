"""Where callers hand jobs in, and collect or cancel them."""

import asyncio
import contextlib
import re
from collections.abc import AsyncGenerator, Callable
from functools import partial
from hashlib import sha256
from typing import NamedTuple

from cache.connection import STORE_SECONDS, Breaker
from cache.results import QuotaError, ResultStore
from cluster import offload
from cluster.chores import pauses
from cluster.errors import CancelledWorkError, RateLimitError, UnavailableError
from cluster.jobs.journal import PAGE_ITEMS
from cluster.jobs.queue import JobQueue, Queued
from cluster.jobs.records import DEADLINE_SECONDS, Entry, First, Job, Outcome
from cluster.stored import Stored, reachable
from cluster.tenants.records import Tenant
from cluster.validation import Json

_reachable = partial(reachable, "the store of jobs")
UNFINISHED_TTL = 30 * 86_400  # far beyond the deadline, for a cluster that was stopped meanwhile


class News(NamedTuple):
    events: list[Json]
    outcome: Outcome | None  # only once there are no more events to read


class JobService:
    def __init__(
        self, store: ResultStore, queue: JobQueue, ttl: float, wake: Callable[[], None]
    ) -> None:
        self._store, self._queue, self._ttl, self._wake = store, queue, ttl, wake
        self._breaker = Breaker(STORE_SECONDS)

    async def submit(self, tenant: Tenant, job: Job, once: str | None = None) -> Job:
        """Returns once it is stored and queued: itself, or the first with the key `once`."""
        with _reachable():  # Shielded, since a job that is stored but not queued would never run.
            return await asyncio.shield(self._submit(tenant, job, once))

    async def first(self, tenant: Tenant, route: str, once: str | None) -> Job | None:
        with _reachable():
            found = once and await self._store.head(tenant.owner, _key_of(route, once))
        return await self.find(tenant, First.decode(found).id) if found else None

    async def _submit(self, tenant: Tenant, job: Job, once: str | None) -> Job:
        limit, kept = tenant.settings.max_jobs, False
        if first := await self.first(tenant, job.route, once):
            return await self._queue_again(tenant, first)
        try:
            head = await offload.in_process(job.tenant, Job.encode, job)
            await self._create(tenant, job.id, head, UNFINISHED_TTL)
            if once and (winner := await self._claim(tenant, job, once)) is not job:
                return await self._queue_again(tenant, winner)
            if not (kept := await self._queue.add(Queued.of(job), limit)):
                raise _full(tenant, "max_jobs")
        finally:
            if not kept:
                await self._breaker.call(lambda: self._store.remove(job.owner, job.id))
        self._wake()
        return job

    async def _queue_again(self, tenant: Tenant, job: Job) -> Job:
        """Its gateway may have died between storing it and queueing it."""
        queued = await self._queue.add(Queued.of(job), tenant.settings.max_jobs)
        if not queued and not (await self.read(job)).outcome:
            raise _full(tenant, "max_jobs")
        return job

    async def _claim(self, tenant: Tenant, job: Job, once: str) -> Job:
        key, ttl = _key_of(job.route, once), self._ttl + DEADLINE_SECONDS
        while not await self._create(tenant, key, First(job.id).encode(), ttl):
            if first := await self.first(tenant, job.route, once):
                return first
            await self._store.remove(job.owner, key)  # Its job was deleted, or has expired.
        return job

    async def _create(self, tenant: Tenant, key: str, head: bytes, ttl: float) -> bool:
        try:
            quota = tenant.settings.max_result_bytes
            return await self._store.create(tenant.owner, key, head, ttl, quota)
        except QuotaError:
            raise _full(tenant, "max_result_bytes") from None

    async def record(self, tenant: Tenant, job: Job, outcome: Outcome) -> bool:
        """Keep what ran in the foreground, if possible. Half of the quota stays for jobs."""
        quota, store = tenant.settings.max_result_bytes // 2, self._store
        head, end = [await offload.in_process(job.tenant, Stored.encode, r) for r in (job, outcome)]

        async def keep() -> bool:
            with contextlib.suppress(QuotaError):
                await store.create(job.owner, job.id, head, self._ttl, quota)
            return await store.finish(job.owner, job.id, end, self._ttl)

        return bool(await self._breaker.call(keep))

    async def find(self, tenant: Tenant, id: object) -> Job | None:
        if not (isinstance(id, str) and re.fullmatch("(batch_)?[0-9a-f]{32}", id)):
            return None
        with _reachable():
            head = await self._store.head(tenant.owner, id)
        return await offload.in_process(tenant.name, Job.decode, head) if head else None

    async def batches(self, tenant: Tenant) -> list[Job]:
        with _reachable():
            ids = await self._store.keys(tenant.owner, "batch_")
        return [job for id in ids if (job := await self.find(tenant, id))]

    async def read(self, job: Job, offset: int = 0, limit: int = 0) -> News:
        """Without a `limit`, the outcome alone."""
        with _reachable():
            page = await self._store.read(job.owner, job.id, offset, limit)
        if not page:
            return News([], Outcome.of(CancelledWorkError("the job was deleted")))
        more = limit and offset + len(page.items) < page.length
        entries = await offload.in_process(job.tenant, Entry.decode_all, page.items)
        end = None if more else page.end
        outcome = await offload.in_process(job.tenant, Outcome.decode, end) if end else None
        return News([entry.event for entry in entries], outcome)

    async def follow(self, job: Job, offset: int = 0) -> AsyncGenerator[Json | Outcome]:
        """The events of a streamed job as they come, and then its outcome."""
        waits = pauses()
        while True:
            events, outcome = News([], None)
            with contextlib.suppress(UnavailableError):
                events, outcome = await self.read(job, offset, PAGE_ITEMS * job.streamed)
            for event in events:
                yield event
            if outcome:
                yield outcome
                return
            offset, waits = offset + len(events), pauses() if events else waits
            await asyncio.sleep(next(waits))

    async def cancel(self, job: Job, outcome: Outcome | None = None, ttl: float = 0) -> bool:
        """False if it had already ended. Its gateway stops the work within a second."""
        end = (outcome or Outcome.of(CancelledWorkError("the job was cancelled"))).encode()
        with _reachable():
            cancelled = not (await self.read(job)).outcome
            cancelled &= await self._store.finish(job.owner, job.id, end, ttl or self._ttl)
            await self._queue.remove(Queued.of(job))
        return cancelled

    async def remove(self, job: Job) -> None:
        with _reachable():
            await self._store.remove(job.owner, job.id)
            await self._queue.remove(Queued.of(job))

    async def forget(self, tenant: Tenant) -> None:
        """Remove all that it has stored. Workers drop the jobs that they then don't find."""
        with _reachable():
            for key in await self._store.keys(tenant.owner):
                await self._store.remove(tenant.owner, key)

    async def notes(self, job: Job) -> dict[str, str]:
        with _reachable():
            return await self._queue.notes(Queued.of(job))

    async def note(self, job: Job, name: str, value: object) -> None:
        with _reachable():
            await self._queue.note(Queued.of(job), name, str(value))


def _key_of(route: str, once: str) -> str:
    return "once_" + sha256(ascii((route, once)).encode()).hexdigest()


def _full(tenant: Tenant, limit: str) -> RateLimitError:
    message = f"tenant {tenant.name!r} is at its {limit} of {getattr(tenant.settings, limit):,}"
    return RateLimitError(limit, f"{message}; wait, or delete some", 60)
