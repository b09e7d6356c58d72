"""What a replica tells its pool: whom it has served, and how busy it is."""

from collections import Counter
from collections.abc import Mapping

from actors.engine.scheduler import Scheduler
from actors.protocol import FLEX, LoadReport


class LoadReporter:
    """On the engine's thread."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._computed = scheduler, Counter[str]()
        self._last = scheduler.clock(), 0.0

    def exchange(self, remote: Mapping[str, int]) -> tuple[dict[str, int], LoadReport]:
        """Charge tenants for what the others computed. Returns what was computed here since."""
        scheduler, now, pacer = self._scheduler, self._scheduler.clock(), self._scheduler.pacer
        scheduler.policy.charge_remote(
            {t: n for t, n in remote.items() if t in scheduler.pool.shares}
        )
        computed, self._computed = scheduler.computed - self._computed, scheduler.computed.copy()
        (then, busy), self._last = self._last, (now, pacer.busy_seconds)
        utilization = max(
            (pacer.busy_seconds - busy) / max(now - then, 1e-3),
            len(scheduler.running) / scheduler.config.max_running,
        )
        speed, requests = pacer.tokens_per_second, scheduler.requests.values()
        # Flex work asks for no speed, and more replicas wouldn't hasten a request that is running.
        urgent = [r for r in requests if r.service_tier != FLEX and not r.generated]
        waiting = [r for r in urgent if not r.started and not r.preparing]
        queued = sum(len(r.tokens) - r.computed if r.computed else r.uncached for r in urgent)
        wait = max(queued / speed, now - waiting[0].arrived_at) if waiting else 0.0
        return dict(computed), LoadReport(len(requests), wait, utilization)
