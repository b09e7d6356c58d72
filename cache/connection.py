"""One way to reach Redis, and a breaker that keeps an absent Redis off the request path."""

import asyncio
import logging
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

from redis import RedisError, ResponseError
from redis.asyncio import BlockingConnectionPool, Redis, Sentinel, SentinelConnectionPool
from redis.asyncio.connection import parse_url

logger = logging.getLogger("ray.serve")
T = TypeVar("T")

REDIS_ERRORS = (RedisError, OSError)  # TimeoutError is an OSError
STORE_SECONDS = 0.5  # that a request waits for a result store which it can do without
SENTINEL = "+sentinel"
LEAST_VERSION = 6, 2  # which the queue of jobs needs


@dataclass(frozen=True)
class RedisAddress:
    url: str = field(repr=False)  # may hold a password
    prefix: str

    def connect(self, name: str | None = None) -> Redis:
        """A client that connects on first use, and waits at most two seconds for anything."""
        timeouts = {"timeout": 2, "socket_timeout": 2, "socket_connect_timeout": 2}
        options: dict[str, Any] = {"max_connections": 32, "client_name": name, **timeouts}
        if SENTINEL in self.url.partition(":")[0]:
            return Redis.from_pool(_through_sentinels(self.url, options))
        return Redis.from_pool(BlockingConnectionPool.from_url(self.url, **options))


class _SentinelPool(SentinelConnectionPool, BlockingConnectionPool):  # type: ignore[misc]
    pass


def _through_sentinels(url: str, options: dict[str, Any]) -> _SentinelPool:
    """Of `redis+sentinel://[USER:PASSWORD@]HOST:PORT,HOST:PORT/MASTER[/DB][?OPTIONS]`."""
    parts = urlsplit(url.replace(SENTINEL, "", 1).replace("[", "%5B").replace("]", "%5D"))
    login, at, hosts = parts.netloc.rpartition("@")
    master, _, db = parts.path[1:].partition("/")
    given: dict[str, Any] = {**parse_url(f"redis://{login}{at}/{db}?{parts.query}")}
    given["ssl"] = parts.scheme == "rediss"
    own = {name: given.pop(f"sentinel_{name}", None) for name in ("username", "password")}
    own |= {name: value for name, value in given.items() if name.startswith("ssl")}
    own |= {"socket_timeout": 0.5, "socket_connect_timeout": 0.5, "retry": None}
    addresses = [urlsplit(f"//{unquote(host)}") for host in hosts.split(",")]
    sentinels = Sentinel(
        [(a.hostname or "", a.port or 26379) for a in addresses], sentinel_kwargs=own
    )
    return _SentinelPool(unquote(master), sentinels, **options | given)  # type: ignore[no-untyped-call]


def too_old(version: str) -> str | None:
    """What is wrong with a Redis of this version, if anything."""
    if tuple(map(int, re.findall(r"\d+", version))) >= LEAST_VERSION:
        return None
    return "Redis {} can't run jobs; Warmfront needs {}.{} or later".format(version, *LEAST_VERSION)


async def examine(redis: Redis, prefix: str) -> dict[str, Any]:
    """Its `pid` and `version`, whether it is `writable`, and any `reason` why it won't do."""
    info = await redis.info("server")
    found = {"pid": info.get("process_id"), "version": str(info["redis_version"]), "writable": True}
    try:
        await redis.set(f"{prefix}:probe:1", 1, ex=60)
    except ResponseError as error:
        return found | {"writable": False, "reason": f"Redis refuses writes: {error}"}
    return found | ({"reason": old} if (old := too_old(str(found["version"]))) else {})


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
