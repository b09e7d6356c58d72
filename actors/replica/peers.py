"""Tells the pool what this replica does, and charges tenants here for what the others did."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Mapping
from functools import partial

from actors.engine.core import Engine
from actors.engine.scheduler import Scheduler
from actors.protocol import FLEX
from cache.connection import REDIS_ERRORS
from cache.load_reports import LoadReport, LoadReports

BUSY_SECONDS, IDLE_SECONDS = 0.25, 1.0


class Tally:
    """Turns the other replicas' running totals into what is new."""

    def __init__(self, replica: str) -> None:
        self._replica = replica
        self._seen: dict[str, Counter[str]] = {}

    def news(self, latest: Mapping[str, LoadReport]) -> Counter[str]:
        totals = {
            who: Counter(report.computed) for who, report in latest.items() if who != self._replica
        }
        new = (total - self._seen.get(who, total) for who, total in totals.items())
        news, self._seen = sum(new, Counter[str]()), totals
        return news


class Correspondent:
    """Charges a scheduler for the others' work, and writes its report. On the engine's thread."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._last = scheduler.clock(), 0

    def exchange(self, remote: Mapping[str, int]) -> LoadReport:
        scheduler, now = self._scheduler, self._scheduler.clock()
        scheduler.policy.charge_remote(remote)
        speed, total = scheduler.pacer.tokens_per_second, scheduler.computed.total()
        (then, before), self._last = self._last, (now, total)
        utilization = max(
            max(0, total - before) / max(now - then, 1e-3) / speed,
            len(scheduler.running) / scheduler.config.max_running,
        )
        # Flex work asks for no speed, and more replicas wouldn't hasten a request that is running.
        urgent = [
            r for r in scheduler.requests.values() if r.service_tier != FLEX and not r.generated
        ]
        waiting = [r for r in urgent if not r.started]
        queued = sum(len(r.tokens) - r.computed if r.computed else r.uncached for r in urgent)
        wait = max(queued / speed, now - waiting[0].arrived_at) if waiting else 0.0
        return LoadReport(dict(scheduler.computed), len(scheduler.requests), wait, utilization)


async def keep_in_touch(engine: Engine, reports: LoadReports, pool: str, replica: str) -> None:
    correspondent, tally, remote = Correspondent(engine.scheduler), Tally(replica), Counter[str]()
    while True:
        report = await asyncio.wrap_future(engine.ask(partial(correspondent.exchange, remote)))
        remote = Counter()
        with contextlib.suppress(*REDIS_ERRORS):  # Each replica is then fair on its own.
            remote = tally.news(await reports.of_pool(pool, replica, report))
        await asyncio.sleep(BUSY_SECONDS if report.requests else IDLE_SECONDS)
