"""The last quarter of an hour over all gateways, in Redis, so the dashboard needs no Prometheus."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from redis.asyncio import Redis

from cluster.stored import reachable
from cluster.telemetry.log import Summary

SLOT_SECONDS, SLOTS = 10, 90
_BINS_PER_DOUBLING = 4


class History:
    def __init__(self, redis: Redis, prefix: str) -> None:
        self._redis, self._prefix = redis, f"{prefix}:history:1"
        self._unsent: dict[str, Counter[str]] = defaultdict(Counter)  # by hash

    def add(self, summary: Summary) -> None:
        counts = Counter(requests=1, errors=int(summary.outcome in ("limited", "failed")))
        counts.update(prompt_tokens=summary.prompt_tokens, cached_tokens=summary.cached_tokens)
        if summary.first_token_seconds:
            counts[f"bin {round(_BINS_PER_DOUBLING * math.log2(summary.first_token_seconds))}"] += 1
        for model in {"", summary.model}:
            self._unsent[self._name(_slot(), model)].update(counts)

    async def flush(self) -> None:
        """What Redis doesn't take is dropped."""
        unsent, self._unsent = self._unsent, defaultdict(Counter)
        async with self._redis.pipeline() as batch:
            for name, counts in unsent.items():
                for field, count in counts.items():
                    batch.hincrby(name, field, count)
                batch.expire(name, SLOT_SECONDS * SLOTS)
            await batch.execute()

    async def points(self, model: str = "") -> list[dict[str, Any]]:
        """Oldest first. Of all models, unless one is named."""
        slots = range(_slot() + 1)[-SLOTS:]
        with reachable("Redis, which holds the history,"):
            async with self._redis.pipeline(transaction=False) as batch:
                for slot in slots:
                    batch.hgetall(self._name(slot, model))
                return list(map(_point, slots, await batch.execute()))

    def _name(self, slot: int, model: str) -> str:
        return f"{self._prefix}:{slot}:{model}" if model else f"{self._prefix}:{slot}"


def _slot() -> int:
    return int(time.time() // SLOT_SECONDS)


def _point(slot: int, stored: Mapping[bytes, bytes]) -> dict[str, Any]:
    counts = Counter({field.decode(): int(count) for field, count in stored.items()})
    bins = {int(field[4:]): count for field, count in counts.items() if field.startswith("bin ")}
    point: dict[str, Any] = {"time": slot * SLOT_SECONDS}
    point |= {
        name: counts[name] for name in ("requests", "errors", "prompt_tokens", "cached_tokens")
    }
    for share in 50, 90:
        point[f"first_token_p{share}"] = _seconds(bins, share) if bins else None
    return point


def _seconds(bins: Mapping[int, int], share: int) -> float:
    found = np.percentile([*bins], share, weights=[*bins.values()], method="inverted_cdf")
    return round(2 ** (float(found) / _BINS_PER_DOUBLING), 4)
