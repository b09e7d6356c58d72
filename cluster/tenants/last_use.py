"""When each key was last used. Noted in memory, and written off the request's path."""

import contextlib
import time
from typing import Any

from redis.asyncio import Redis

from cache.connection import REDIS_ERRORS


class LastUse:
    def __init__(self, redis: Redis, prefix: str) -> None:
        self._redis, self._name = redis, f"{prefix}:key-use:1"
        self._unwritten: dict[str, int] = {}  # Unix times, by key id

    def note(self, key: str) -> None:
        self._unwritten[key] = int(time.time())

    async def flush(self) -> None:
        if written := dict(self._unwritten):
            await self._redis.zadd(self._name, written, gt=True)
            self._unwritten = dict(self._unwritten.items() - written.items())

    async def export(self) -> dict[str, float]:
        await self.flush()
        return {key.decode(): at async for key, at in self._redis.zscan_iter(self._name)}

    async def restore(self, times: dict[str, float]) -> None:
        if times:
            await self._redis.zadd(self._name, times, gt=True)

    async def of(self, keys: list[str]) -> list[int | None]:
        """While Redis is away, only the uses that this gateway has seen since."""
        stored: list[Any] = [None] * len(keys)
        with contextlib.suppress(*REDIS_ERRORS):
            await self.flush()
            stored = await self._redis.zmscore(self._name, keys) if keys else []
        pairs = zip(keys, stored, strict=True)
        return [self._unwritten.get(key) or (at and int(at)) for key, at in pairs]
