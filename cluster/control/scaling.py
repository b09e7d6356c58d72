"""Runs the autoscalers in the supervisor, on what the gateways tell it through Redis."""

import json
import time
from collections.abc import Collection, Mapping
from hashlib import sha256
from typing import NamedTuple

from redis.asyncio import Redis

from actors.protocol import LoadReport
from cache.load_reports import LoadReports
from cluster.config.models import ModelSpec
from cluster.config.tenants import Autoscale
from cluster.control.autoscaling import Autoscaler

WAITING_SECONDS = 2.0  # for which a gateway's word holds, that a request waits


class Failure(NamedTuple):
    """Of a pool, to load its model."""

    signature: str
    reason: str


def signature(spec: ModelSpec) -> str:
    """Of what decides whether a model loads."""
    return sha256(repr((spec.source, spec.engine.settings)).encode()).hexdigest()[:16]


class Demand:
    def __init__(self, redis: Redis, prefix: str) -> None:
        self._redis = redis
        self._active, self._waiting = f"{prefix}:active:1", f"{prefix}:waiting:1"
        self._targets, self._failures = f"{prefix}:autoscaled:1", f"{prefix}:failures:1"

    async def announce(self, active: Collection[str], waiting: Collection[str]) -> None:
        """The pools that have callers, and those for which a request waits without a replica."""
        if active or waiting:
            await self._redis.sadd(self._active, *active, *waiting)
        if waiting:
            await self._redis.sadd(self._waiting, *waiting)

    async def take(self) -> tuple[set[str], set[str]]:
        """What has been announced since the last call."""
        async with self._redis.pipeline() as batch:
            batch.smembers(self._active)
            batch.smembers(self._waiting)
            batch.delete(self._active, self._waiting)
            active, waiting, _ = await batch.execute()
        return {pool.decode() for pool in active}, {pool.decode() for pool in waiting}

    async def decide(self, targets: Mapping[str, int], failures: Mapping[str, Failure]) -> None:
        await self._redis.mset(
            {self._targets: json.dumps(targets), self._failures: json.dumps(failures)}
        )

    async def decisions(self) -> tuple[dict[str, int], dict[str, Failure]]:
        stored = await self._redis.mget(self._targets, self._failures)
        targets, failures = (json.loads(each or "{}") for each in stored)
        return targets, {pool: Failure(*each) for pool, each in failures.items()}


class Traffic(NamedTuple):
    """What the autoscalers saw and decided at one moment."""

    at: float
    targets: Mapping[str, int]
    active_at: Mapping[str, float]  # when each pool with a range last had a caller
    waiting: Collection[str]


class Scaling:
    def __init__(self, reports: LoadReports, demand: Demand) -> None:
        self.traffic: Traffic | None = None  # until Redis has been read
        self._reports, self._demand = reports, demand
        self._autoscalers: dict[str, Autoscaler] = {}
        self._waited_at: dict[str, float] = {}

    async def update(self, ranges: dict[str, Autoscale], failures: Mapping[str, Failure]) -> None:
        """Raises if Redis is away, and every pool then keeps its size."""
        stored = await self._demand.decisions()
        known = self.traffic or Traffic(0, stored[0], {}, ())
        (active, waiting), now = await self._demand.take(), time.monotonic()
        targets, active_at = {}, {}
        for pool, limits in ranges.items():
            if limits.min == limits.max:
                targets[pool] = limits.min  # where it starts from, should it get a range
                continue
            reports = await self._reports.of_pool(pool)
            autoscaler = Autoscaler(known.targets.get(pool, 0), now)
            autoscaler = self._autoscalers.setdefault(pool, autoscaler)
            # What a pool finishes after it has given way is no reason to start it again.
            latest = [LoadReport(*each) for each in reports if autoscaler.target]
            busy = pool in active or any(each.requests for each in latest)
            targets[pool] = autoscaler.decide(limits, latest, busy, now)
            active_at[pool] = now if busy else known.active_at.get(pool, now)
        self._autoscalers = {pool: a for pool, a in self._autoscalers.items() if pool in active_at}
        waited = self._waited_at | dict.fromkeys(waiting, now)
        self._waited_at = {pool: at for pool, at in waited.items() if now - at < WAITING_SECONDS}
        if (targets, failures) != stored:
            await self._demand.decide(targets, failures)
        self.traffic = Traffic(now, targets, active_at, set(self._waited_at))

    def reset(self, pools: Collection[str]) -> None:
        """These have given their devices up, and need a caller to start again."""
        for pool in self._autoscalers.keys() & pools:
            self._autoscalers[pool].target = 0
