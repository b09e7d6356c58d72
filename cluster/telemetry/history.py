"""The last quarter of an hour over all gateways, in Redis, so the dashboard needs no Prometheus."""

import asyncio
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from redis.asyncio import Redis

from cluster.stored import reachable
from cluster.telemetry.summary import Summary

SLOT_SECONDS, SLOTS = 10, 90
RECENT_MINUTES = 5
_BINS_PER_DOUBLING = 4
_COUNTS = "requests", "errors", "invalid", "prompt_tokens", "cached_tokens"
_TIMES = {"first_token": "bin", "request": "whole"}  # and how their fields start


class History:
    def __init__(self, redis: Redis, prefix: str) -> None:
        self._redis, self._prefix = redis, f"{prefix}:history:1"
        self._unsent: dict[str, Counter[str]] = defaultdict(Counter)  # by hash

    def add(self, summary: Summary) -> None:
        counts = Counter(requests=1, errors=int(summary.outcome in ("limited", "failed")))
        counts.update(prompt_tokens=summary.prompt_tokens, cached_tokens=summary.cached_tokens)
        counts["invalid"] = summary.outcome == "invalid"
        whole = summary.seconds * (summary.outcome == "ok")
        for name, seconds in zip(
            _TIMES.values(), (summary.first_token_seconds, whole), strict=True
        ):
            if seconds:
                counts[f"{name} {round(_BINS_PER_DOUBLING * math.log2(seconds))}"] = 1
        counts = Counter({field: int(count) for field, count in counts.items() if count})
        for model in {"", summary.model}:
            for tenant in {"", summary.tenant}:
                self._unsent[self._name(_slot(), model, tenant)].update(counts)
        if tenant := summary.tenant:
            minute = self._unsent[self._minute_name(int(time.time() // 60))]
            minute.update({f"{tenant} {field}": count for field, count in counts.items()})

    async def flush(self) -> None:
        """What Redis doesn't take is dropped."""
        unsent, self._unsent = self._unsent, defaultdict(Counter)
        async with self._redis.pipeline() as batch:
            for name, counts in unsent.items():
                for field, count in counts.items():
                    batch.hincrby(name, field, count)
                batch.expire(name, SLOT_SECONDS * SLOTS)
            await batch.execute()

    async def read(self, model: str = "", tenant: str = "") -> dict[str, Any]:
        """The `points`, oldest first, and the last few minutes as a whole."""
        slots = range(_slot() + 1)[-SLOTS:]
        found = await self._read(self._name(slot, model, tenant) for slot in slots)
        points = [
            {"time": slot * SLOT_SECONDS, **_figures(counts)}
            for slot, counts in zip(slots, found, strict=True)
        ]
        recent = 60 * RECENT_MINUTES // SLOT_SECONDS
        return {"points": points, "recent": _since(points[-recent]["time"], found[-recent:])}

    async def by_tenant(self) -> dict[str, dict[str, Any]]:
        """The last few minutes of each tenant that had any request."""
        minutes = range(int(time.time() // 60) + 1)[-RECENT_MINUTES:]
        found = await self._read(map(self._minute_name, minutes))
        return await asyncio.to_thread(_by_tenant, 60 * minutes[0], found)

    async def forget(self, tenant: str, models: Iterable[str]) -> None:
        """A later tenant of that name must not see it."""
        slots = range(_slot() + 1)[-SLOTS - 1 :]
        with reachable("Redis, which holds the history,"):
            await self.flush()
            await self._redis.unlink(
                *(self._name(s, m, tenant) for m in ("", *models) for s in slots)
            )

    async def _read(self, names: Iterable[str]) -> list[Counter[str]]:
        with reachable("Redis, which holds the history,"):
            await self.flush()
            async with self._redis.pipeline(transaction=False) as batch:
                for name in names:
                    batch.hgetall(name)
                found = await batch.execute()
        return [Counter({field.decode(): int(n) for field, n in each.items()}) for each in found]

    def _name(self, slot: int, model: str, tenant: str) -> str:
        return f"{self._prefix}:{slot}" + (tenant and f"/{tenant}") + (model and f":{model}")

    def _minute_name(self, minute: int) -> str:
        return f"{self._prefix}:tenants:{minute}"


def _slot() -> int:
    return int(time.time() // SLOT_SECONDS)


def _by_tenant(start: int, minutes: list[Counter[str]]) -> dict[str, dict[str, Any]]:
    tenants: dict[str, Counter[str]] = defaultdict(Counter)
    for counts in minutes:
        for field, count in counts.items():
            tenant, _, own = field.partition(" ")
            tenants[tenant][own] += count
    return {name: _since(start, [counts]) for name, counts in tenants.items()}


def _since(start: int, parts: list[Counter[str]]) -> dict[str, Any]:
    return {"seconds": round(time.time() - start), **_figures(sum(parts, Counter()))}


def _figures(counts: Counter[str]) -> dict[str, Any]:
    figures: dict[str, Any] = {name: counts[name] for name in _COUNTS}
    for name, start in _TIMES.items():
        bins = {int(f.split()[1]): n for f, n in counts.items() if f.startswith(f"{start} ")}
        figures |= {f"{name}_p{share}": _seconds(bins, share) for share in (50, 90)}
    return figures


def _seconds(bins: dict[int, int], share: int) -> float | None:
    left = sum(bins.values()) * share / 100
    for bin in sorted(bins):
        if (left := left - bins[bin]) <= 0:
            return round(2 ** (bin / _BINS_PER_DOUBLING), 4)
    return None
