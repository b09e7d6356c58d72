"""What each tenant has used, by day and by key. No request counts twice."""

import asyncio
import contextlib
import secrets
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from datetime import UTC, date, datetime
from typing import Literal

from redis.asyncio import Redis

from cache.connection import REDIS_ERRORS
from cluster.protocol.results import Tokens
from cluster.stored import reachable

FLUSH_SECONDS = 0.1
Grouping = Literal["day", "key"]
FINISHED = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens")
METRICS = (*FINISHED, *(f"cancelled_{metric}" for metric in FINISHED))

# A batch may be sent again when its answer was lost, so its number is stored with it.
_ADD = """
if tonumber(redis.call('GET', KEYS[2]) or 0) >= tonumber(ARGV[1]) then return end
redis.call('SET', KEYS[2], ARGV[1], 'EX', 7 * 86400)
for i = 2, #ARGV, 2 do redis.call('HINCRBY', KEYS[1], ARGV[i], ARGV[i + 1]) end
"""


class Meter:
    """Counts in memory, and moves the counts to Redis in batches, now or when it is back."""

    def __init__(self, redis: Redis, prefix: str, gateways: int = 1) -> None:
        self._redis, self._prefix, self._add = redis, prefix, redis.register_script(_ADD)
        self._writer, self._batch = secrets.token_hex(8), 0
        self._unsealed: dict[str, Counter[str]] = defaultdict(Counter)  # by tenant, then field
        self._sealed: dict[str, Counter[str]] = {}
        self._flushing, self._counted = asyncio.Lock(), asyncio.Event()
        self._lag = 3 * FLUSH_SECONDS * (gateways > 1)  # of the others' counts

    def count(self, tenant: str, key: str, tokens: Tokens, *, finished: bool) -> None:
        day, kind = datetime.now(UTC).date(), "" if finished else "cancelled_"
        for metric, amount in zip(FINISHED, (1, *tokens), strict=True):
            self._unsealed[tenant][f"{day} {key} {kind}{metric}"] += amount
        self._counted.set()

    async def flush_soon(self) -> None:
        """Wait for something to write, and a moment for more."""
        if not self._sealed:
            await self._counted.wait()
        await asyncio.sleep(FLUSH_SECONDS)
        await self.flush()

    async def flush(self) -> None:
        async with self._flushing:
            await self._send()  # what an earlier call left
            self._sealed, self._unsealed = self._unsealed, defaultdict(Counter)
            self._batch += 1
            self._counted.clear()
            await self._send()

    async def close(self) -> None:
        with contextlib.suppress(*REDIS_ERRORS):
            await self.flush()

    async def tenants(self) -> list[str]:
        """Those that have any usage, deleted ones too."""
        return [name.decode() for name in await self._redis.smembers(self._index)]  # type: ignore[union-attr]

    async def report(
        self,
        tenants: Iterable[str],
        by: Sequence[Grouping] = (),
        start: date = date.min,
        end: date = date.max,
        *,
        everyone: bool = False,
    ) -> list[dict[str, str | int]]:
        """A row for each tenant and each group of `by`, over the days from `start` to `end`."""
        with reachable("Redis, which stores usage,"):
            await asyncio.gather(self.flush(), asyncio.sleep(self._lag))
            names = sorted({*tenants, *(await self.tenants() if everyone else ())})
            stored = {name: await self._redis.hgetall(self._name(name)) for name in names}
        groups: dict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
        for tenant, fields in stored.items():
            if not by:
                groups[tenant,] = Counter()
            for field, amount in fields.items():
                day, key, metric = field.decode().split()  # type: ignore[union-attr]
                if start <= date.fromisoformat(day) <= end:
                    labels = {"day": day, "key": key}
                    groups[tenant, *(labels[each] for each in by)][metric] += int(amount)
        return [
            {**dict(zip(("tenant", *by), group, strict=True)), **{m: counts[m] for m in METRICS}}
            for group, counts in sorted(groups.items())
        ]

    async def _send(self) -> None:
        for tenant, counts in list(self._sealed.items()):
            name, amounts = self._name(tenant), [part for item in counts.items() for part in item]
            await self._redis.sadd(self._index, tenant)
            await self._add([name, f"{name}:{self._writer}"], [self._batch, *amounts])
            del self._sealed[tenant]

    @property
    def _index(self) -> str:
        return f"{self._prefix}:usage:1"

    def _name(self, tenant: str) -> str:
        return f"{self._index}:{{{tenant}}}"
