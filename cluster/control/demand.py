"""What gateways and the supervisor tell each other, through Redis, about pools that scale."""

import json
from collections.abc import Collection, Mapping

from redis.asyncio import Redis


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
