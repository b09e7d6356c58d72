"""Takes jobs from the queue, and sees each to its end, unless this gateway ends first."""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict
from typing import Protocol
from weakref import WeakValueDictionary

from cache.connection import REDIS_ERRORS
from cache.results import ResultStore
from cluster import offload
from cluster.chores import stop
from cluster.config.jobs import JobsConfig
from cluster.errors import InternalError, RequestError, ServerError
from cluster.jobs.files import FILE_TTL
from cluster.jobs.journal import Journal, SupersededError, patiently
from cluster.jobs.queue import JobQueue, Lane, Queued
from cluster.jobs.records import BATCHES, Job, Outcome

logger = logging.getLogger("ray.serve")

IDLE_SECONDS = 0.5  # between two looks for other gateways' jobs
OUTAGE_SECONDS = 3.0
SUSPECT_AFTER = 2  # tries that ended with their gateway


class Work(Protocol):
    def capacity(self, lane: Lane) -> int: ...

    async def perform(self, journal: Journal) -> Outcome: ...

    async def salvage(self, job: Job, failure: Outcome) -> Outcome:
        """What a job that failed has to show."""

    async def tidy(self, job: Job) -> None:
        """Called once its outcome is stored."""


class Worker:
    def __init__(
        self, store: ResultStore, queue: JobQueue, settings: JobsConfig, work: Work
    ) -> None:
        self._store, self._queue, self._settings, self._work = store, queue, settings, work
        self._running: dict[Lane, dict[bytes, asyncio.Task[None]]] = defaultdict(dict)
        self._wanted = asyncio.Event()
        self._one_suspect = WeakValueDictionary[str, asyncio.Lock]()  # by tenant
        self._looked = self._claim_from = time.monotonic()
        self.taking, self._closing = True, False

    def wake(self) -> None:
        self._wanted.set()

    async def take(self) -> None:
        """Wait for a reason to look, and start what there is room for."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(IDLE_SECONDS):
                await self._wanted.wait()
        self._wanted.clear()
        lanes, now = await self._queue.lanes(), time.monotonic()
        if now - self._looked > OUTAGE_SECONDS:  # The others couldn't renew their claims either.
            self._claim_from = now + OUTAGE_SECONDS
        self._looked, abandoned = now, now >= self._claim_from
        for lane in [each for each in self._running.keys() - {*lanes} if not self._running[each]]:
            del self._running[lane]
        for lane in lanes if self.taking else ():
            running = self._running[lane]
            if (room := self._work.capacity(lane) - len(running)) > 0:
                for entry, job in (await self._queue.take(lane, room, abandoned)).items():
                    if entry not in running:  # Our own lease lapses while Redis is away.
                        running[entry] = asyncio.create_task(self._attend(entry, job))

    async def renew(self) -> None:
        for lane, running in list(self._running.items()):
            for entry in await self._queue.hold(lane, list(running)) if running else ():
                if entry in running:
                    running[entry].cancel()

    async def close(self) -> None:
        """Hand our jobs to the other gateways, or to the next start."""
        self._closing = True
        held = {lane: dict(running) for lane, running in self._running.items() if running}
        await stop(task for running in held.values() for task in running.values())
        with contextlib.suppress(*REDIS_ERRORS):
            for lane, running in held.items():
                await self._queue.hold(lane, list(running), let_go=True)

    async def _attend(self, entry: bytes, queued: Queued) -> None:
        store, (lane, owner, id) = self._store, queued
        try:
            head = await patiently(lambda: store.head(owner, id))
            page = await patiently(lambda: store.read(owner, id, 0, 0))
            job = await offload.in_process(lane.tenant, Job.decode, head) if head else None
            if job and page and page.end is None:
                outcome = await self._outcome(Journal(store, self._queue, job))
                if outcome.status != 200:
                    outcome = await self._work.salvage(job, outcome)
                end = await offload.in_process(job.tenant, Outcome.encode, outcome)
                ttl = FILE_TTL if job.route == BATCHES else self._settings.result_ttl
                await patiently(lambda: store.finish(owner, id, end, ttl))
            if job:  # also if it had ended, since its gateway may have died just here
                await self._work.tidy(job)
            await patiently(lambda: self._queue.remove(queued))
        except SupersededError:
            pass  # If it is still queued, its lease lapses and it is looked at again.
        except Exception:
            logger.exception("Can't run job %s; it stays queued.", id)
        finally:
            del self._running[lane][entry]
            self.wake()

    async def _outcome(self, journal: Journal) -> Outcome:
        tries = int((await journal.notes()).get("tries", 0))
        if tries >= self._settings.max_tries:
            return Outcome.of(ServerError(f"the job's gateway died during each of {tries} tries"))
        # Suspects take turns, or the one that kills gateways would use up the others' tries too.
        suspect = tries >= SUSPECT_AFTER and journal.job.route != BATCHES
        turn = self._one_suspect.setdefault(journal.job.tenant, asyncio.Lock())
        async with turn if suspect else contextlib.nullcontext():
            try:
                await journal.note("tries", tries + 1)
                return await self._work.perform(journal)
            except RequestError as error:
                return Outcome.of(error)
            except SupersededError:
                raise
            except asyncio.CancelledError:
                with contextlib.suppress(*REDIS_ERRORS):  # That was no death.
                    if self._closing:
                        await self._queue.note(Queued.of(journal.job), "tries", str(tries))
                raise
            except Exception:
                logger.exception("Job %s failed.", journal.job.id)
                return Outcome.of(InternalError())
