"""A running job's view of the store and the queue. It waits out their absence."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from cache.connection import REDIS_ERRORS
from cache.results import ResultStore
from cluster import offload
from cluster.errors import UnavailableError
from cluster.jobs.queue import JobQueue, Queued
from cluster.jobs.records import Entry, Job

T = TypeVar("T")
PAGE_ITEMS = 1000


class SupersededError(Exception):
    """The job was cancelled or removed, or another gateway has written its next entry."""


async def patiently(operation: Callable[[], Awaitable[T]]) -> T:
    while True:
        try:
            return await operation()
        except (*REDIS_ERRORS, UnavailableError):
            await asyncio.sleep(0.5)


class Journal:
    def __init__(self, store: ResultStore, queue: JobQueue, job: Job) -> None:
        self.job, self._store, self._queue = job, store, queue
        self._length = 0
        self._writing = asyncio.Lock()

    async def earlier(self) -> list[Entry]:
        """What earlier tries wrote. Call it once, before `write`."""
        job, entries = self.job, list[Entry]()
        while page := await patiently(
            partial(self._store.read, job.owner, job.id, len(entries), PAGE_ITEMS)
        ):
            entries += await offload.in_process(job.tenant, Entry.decode_all, page.items)
            if len(entries) == page.length:
                self._length = page.length
                return entries
        raise SupersededError

    async def write(self, entry: Entry) -> None:
        job = self.job
        items = [await offload.in_process(job.tenant, Entry.encode, entry)]
        async with self._writing:
            if not await patiently(
                lambda: self._store.append(job.owner, job.id, self._length, items)
            ):
                raise SupersededError
            self._length += 1

    async def note(self, name: str, value: object) -> None:
        await patiently(lambda: self._queue.note(Queued.of(self.job), name, str(value)))

    async def notes(self) -> dict[str, str]:
        return await patiently(lambda: self._queue.notes(Queued.of(self.job)))
