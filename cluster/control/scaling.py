"""Runs the autoscalers in the supervisor, on what the gateways tell it through Redis."""

import json
import time
from collections.abc import Collection, Mapping

from redis.asyncio import Redis

from actors.protocol import LoadReport
from cache.load_reports import LoadReports
from cluster.config.tenants import Autoscale
from cluster.control.autoscaling import Autoscaler


class Demand:
    def __init__(self, redis: Redis, prefix: str) -> None:
        self._redis = redis
        self._active, self._targets = f"{prefix}:active:1", f"{prefix}:autoscaled:1"

    async def announce(self, pools: Collection[str]) -> None:
        """These pools have callers, whether or not they have replicas."""
        if pools:
            await self._redis.sadd(self._active, *pools)

    async def take_active(self) -> set[str]:
        async with self._redis.pipeline() as batch:
            batch.smembers(self._active)
            batch.delete(self._active)
            pools, _ = await batch.execute()
        return {pool.decode() for pool in pools}

    async def set_targets(self, targets: Mapping[str, int]) -> None:
        await self._redis.set(self._targets, json.dumps(targets))

    async def targets(self) -> dict[str, int] | None:
        stored = await self._redis.get(self._targets)
        return dict(json.loads(stored)) if stored else None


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
            latest, now = (
                [LoadReport(*each) for each in await self._reports.of_pool(pool)],
                time.monotonic(),
            )
            autoscaler = self._autoscalers.setdefault(pool, Autoscaler(known.get(pool, 0), now))
            targets[pool] = autoscaler.decide(limits, latest, pool in active, now)
        self._autoscalers = {pool: a for pool, a in self._autoscalers.items() if pool in ranges}
        if targets != stored:
            await self._demand.set_targets(targets)
        self.targets = targets
