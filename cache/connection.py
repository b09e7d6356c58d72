"""One way to reach Redis, and a breaker that keeps an absent Redis off the request path."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from redis import RedisError
from redis.asyncio import BlockingConnectionPool, Redis

logger = logging.getLogger("ray.serve")
T = TypeVar("T")

REDIS_ERRORS = (RedisError, OSError)  # TimeoutError is an OSError
STORE_SECONDS = 0.5  # that a request waits for a result store which it can do without


@dataclass(frozen=True)
class RedisAddress:
    url: str = field(repr=False)  # may hold a password
    prefix: str

    def connect(self, name: str | None = None) -> Redis:
        """A client that connects on first use, and waits at most two seconds for anything."""
        timeouts = {"timeout": 2, "socket_timeout": 2, "socket_connect_timeout": 2}
        options: dict[str, Any] = {"max_connections": 32, "client_name": name, **timeouts}
        return Redis.from_pool(BlockingConnectionPool.from_url(self.url, **options))


class Breaker:
    """Gives calls a deadline, and after several failures in a row skips them for a while."""

    def __init__(
        self,
        deadline: float = 0.1,
        tolerance: int = 3,
        rest: float = 1.0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._deadline, self._tolerance, self._rest, self._clock = deadline, tolerance, rest, clock
        self._failures = 0
        self._retry_at = 0.0

    async def call(self, operation: Callable[[], Awaitable[T]]) -> T | None:
        """The operation's result, or None if Redis didn't give one in time."""
        if self._failures >= self._tolerance:
            if self._clock() < self._retry_at:
                return None
            self._retry_at = self._clock() + self._rest  # This call probes; the others still skip.
        try:
            async with asyncio.timeout(self._deadline):
                result = await operation()
        except REDIS_ERRORS as error:
            self._failures += 1
            self._retry_at = self._clock() + self._rest
            if self._failures == self._tolerance:
                logger.warning("Going on without Redis: %s", str(error) or "it is too slow")
            return None
        self._failures = 0
        return result
