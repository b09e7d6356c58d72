"""Runs the autoscalers, in the supervisor."""

import time

from cache.load_reports import LoadReports
from cluster.config.tenants import Autoscale
from cluster.control.autoscaling import Autoscaler
from cluster.control.demand import Demand


class Scaling:
    def __init__(self, reports: LoadReports, demand: Demand) -> None:
        self.targets: dict[str, int] | None = None  # until Redis has been read
        self._reports, self._demand = reports, demand
        self._autoscalers: dict[str, Autoscaler] = {}

    async def update(self, ranges: dict[str, Autoscale]) -> None:
        """Raises if Redis is away, and every pool then keeps its size."""
        stored = await self._demand.targets()
        known = (stored or {}) if self.targets is None else self.targets
        active, targets = await self._demand.take_active(), {}
        for pool, limits in ranges.items():
            if limits.min == limits.max:
                targets[pool] = limits.min  # where it starts from, should it get a range
                self._autoscalers.pop(pool, None)
                continue
            latest, now = (await self._reports.of_pool(pool)).values(), time.monotonic()
            autoscaler = self._autoscalers.setdefault(pool, Autoscaler(known.get(pool, 0), now))
            targets[pool] = autoscaler.decide(limits, latest, pool in active, now)
        self._autoscalers = {pool: a for pool, a in self._autoscalers.items() if pool in ranges}
        if targets != stored:
            await self._demand.set_targets(targets)
        self.targets = targets
