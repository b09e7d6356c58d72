"""One replica as a Serve deployment: it looks after an engine's process, and speaks for it."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Callable, Coroutine
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import ray
from ray import serve

from actors.config import EngineSettings, ModelSource
from actors.protocol import SHARED, LinkAddress, Reading, model_of, owner_of, pool_name
from actors.replica.discovery import PoolWatch
from actors.replica.launch import EngineSpec, own_engine
from actors.replica.link import SILENCE_SECONDS
from actors.replica.link_client import LinkClient
from actors.replica.names import pool_of
from cache.connection import REDIS_ERRORS, RedisAddress
from cache.directory import Directory, Publisher
from cache.load_reports import LoadReports

logger = logging.getLogger("ray.serve")

READING_SECONDS = 2.0
BUSY_SECONDS, IDLE_SECONDS = 0.25, 1.0  # between two load reports


class Surroundings(NamedTuple):
    """What a replica needs of the cluster."""

    share_of_cores: Callable[[int], int]  # by its ranks
    meter_of: Callable[[str], Callable[[Reading], None]]  # by pool


class Replica:
    async def __init__(  # type: ignore[misc]  # Serve awaits it
        self,
        source: ModelSource,
        settings: EngineSettings,
        redis: RedisAddress,
        disk_root: Path | None,
        around: Surroundings,
    ) -> None:
        self._process, context = own_engine(), serve.get_replica_context()
        self._id, self._pool = context.replica_id.unique_id, pool_of(context.app_name)
        self._shared = pool_name(model_of(self._pool), SHARED)
        self._pools = {pool: PoolWatch(pool) for pool in {self._pool, self._shared}}
        ranks = settings.tensor_parallel
        threads = settings.threads or await asyncio.to_thread(around.share_of_cores, ranks)
        host, node = ray.util.get_node_ip_address(), ray.get_runtime_context().get_node_id()
        where = host, self._id, self._pool, node, disk_root
        self._hello = await self._process.start(
            EngineSpec(source, replace(settings, threads=threads), *where)
        )
        self._engine, client = LinkClient(self._hello.address), redis.connect()
        tenant = None if owner_of(self._pool) == SHARED else owner_of(self._pool)
        donors = self._others(self._pool) + (self._others(self._shared) if tenant else [])
        await self._engine.rpc("warm_up", donors, tenant)
        self._publisher = Publisher(Directory(client, redis.prefix), self._id)
        chores = (
            self._publisher.run(),
            self._follow_blocks(),
            self._report_load(LoadReports(client, redis.prefix)),
            self._take_readings(around.meter_of(self._pool)),
        )
        self._tasks = [asyncio.create_task(self._vital(chore)) for chore in chores]

    async def record_replica_metadata(self) -> dict[str, Any]:
        """Serve passes this on to whoever watches the pool."""
        return self._hello._asdict() | {"address": list(self._hello.address)}

    async def check_health(self) -> None:
        await self._vital(asyncio.wait_for(self._engine.rpc("check_health"), SILENCE_SECONDS))

    async def __del__(self) -> None:
        if hasattr(self, "_tasks"):  # Serve also calls this after a failed start.
            await self._vital(self._engine.rpc("drain"))
            heirs = self._others(self._pool) or self._others(self._shared)
            await self._vital(self._engine.rpc("hand_over", heirs))
            for task in vars(self).pop("_tasks"):
                task.cancel()
            await self._publisher.withdraw()
        self._process.kill()

    def _others(self, pool: str) -> list[LinkAddress]:
        """Those with whose KV ours is interchangeable."""
        others = (hello for id, hello in self._pools[pool].live.items() if id != self._id)
        return [each.address for each in others if each.fingerprint == self._hello.fingerprint]

    async def _vital(self, work: Coroutine[Any, Any, object]) -> None:
        try:
            await work
        except Exception:
            # Serve would let us drain, and so hold on to requests that can never finish.
            logger.exception("Ending replica %s, so that it is replaced.", self._id)
            self._process.process.kill()
            os._exit(1)

    async def _follow_blocks(self) -> NoReturn:
        while True:
            self._publisher.record(await self._engine.rpc("listings"))
            await asyncio.sleep(0.02)

    async def _report_load(self, reports: LoadReports) -> NoReturn:
        remote: dict[str, int] = {}
        while True:
            (computed, report), remote = await self._engine.rpc("exchange_load", remote), {}
            with contextlib.suppress(*REDIS_ERRORS):  # Each replica is then fair on its own.
                remote = await reports.serve(self._pool, self._id, report, computed)
            await asyncio.sleep(BUSY_SECONDS if report.requests else IDLE_SECONDS)

    async def _take_readings(self, meter: Callable[[Reading], None]) -> NoReturn:
        while True:
            meter(await self._engine.rpc("read_metrics"))
            await asyncio.sleep(READING_SECONDS)
