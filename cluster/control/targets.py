"""A gateway's side of scaling: it says which pools have callers, and hears what they should be."""

import asyncio
from collections.abc import Collection

from redis.asyncio import Redis

from actors.protocol import model_of
from cluster.control import ray_serve
from cluster.control.scaling import Demand, Failure, signature
from cluster.control.sizing import hardware_for, pool_ranges, pool_targets
from cluster.tenants.registry import Registry


class Targets:
    def __init__(self, registry: Registry, redis: Redis, prefix: str) -> None:
        self._registry, self._demand = registry, Demand(redis, prefix)
        self._nodes = ray_serve.nodes()
        self._autoscaled: dict[str, int] = {}
        self._failures: dict[str, Failure] = {}

    def current(self) -> dict[str, int]:
        hardware = hardware_for(self._registry.models, self._nodes)
        ranges = pool_ranges(self._registry)
        return pool_targets(ranges, self._autoscaled, hardware, self.failures())

    def failures(self) -> dict[str, str]:
        """Why each pool that can't load its model can't, unless the model has changed since."""
        models = self._registry.models
        return {
            pool: failure.reason
            for pool, failure in self._failures.items()
            if (spec := models.get(model_of(pool))) and signature(spec) == failure.signature
        }

    def shortage(self, targets: dict[str, int]) -> str | None:
        sound = targets | dict.fromkeys(self.failures(), 0)
        return hardware_for(self._registry.models, self._nodes).shortage(sound)

    async def exchange(self, active: Collection[str], waiting: Collection[str]) -> None:
        await self._demand.announce(active, waiting)
        targets, self._failures = await self._demand.decisions()
        self._autoscaled = targets or self._autoscaled

    async def refresh_hardware(self) -> None:
        self._nodes = await asyncio.to_thread(ray_serve.nodes)
