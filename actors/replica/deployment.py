"""One replica as a Serve deployment: wires up an engine, and answers the calls for it."""

import asyncio
import gc
import logging
import os
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import ray
from ray import serve

from actors.config import EngineSettings, ModelSource, export_tokenizer
from actors.engine.core import Engine
from actors.engine.plan import Runner
from actors.engine.scheduler import Scheduler, SchedulerConfig
from actors.kv_transfer.handover import hand_over, warm_up
from actors.kv_transfer.loader import KVLoader
from actors.kv_transfer.offloader import Copier, KVOffloader
from actors.kv_transfer.remote import PoolCalls, Remote
from actors.protocol import (
    POOL_APP_PREFIX,
    PROTOCOL_VERSION,
    SHARED,
    EngineOutput,
    EngineRequest,
    Fork,
    Peer,
    Reading,
    ReplicaInfo,
    Running,
    WrongReplicaError,
    base_of,
)
from actors.replica.async_engine import AsyncEngine
from actors.replica.gauges import read_gauges
from actors.replica.peers import keep_in_touch
from actors.worker.preprocessor import RequestPreprocessor
from cache.blocks import BlockPool
from cache.connection import RedisAddress
from cache.directory import Directory, Publisher
from cache.keys import BlockHash
from cache.load_reports import LoadReports
from cache.stores import DiskStore, MemoryStore, Store
from cache.tiers import DISK, HOST, TIER_NAMES, Tiers

logger = logging.getLogger("ray.serve")
T = TypeVar("T")
_RAY_NICENESS = 15
_READING_SECONDS = 2.0


class Surroundings(NamedTuple):
    """What a replica needs of the cluster."""

    calls_to: Callable[[str], PoolCalls]  # by pool
    share_of_cores: Callable[[], int]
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
        context, loop = serve.get_replica_context(), asyncio.get_running_loop()
        self._id, self._source = context.replica_id.unique_id, source
        self._pool = context.app_name.removeprefix(POOL_APP_PREFIX)
        self._calls_to = cache(around.calls_to)
        for pool in self._pool, SHARED:
            self._calls_to(pool)  # It learns the pool's replicas while the model loads.
        if settings.threads is None:
            settings = replace(settings, threads=await asyncio.to_thread(around.share_of_cores))
        gc.disable()  # Loading makes millions of objects that stay, and would scan them all often.
        runner, copier = await asyncio.to_thread(self._load_model, settings)
        gc.freeze()
        gc.enable()
        tiers = await asyncio.to_thread(self._open_tiers, settings, disk_root, copier.block_bytes)

        def on_loop(receive: Callable[[T], None]) -> Callable[[T], object]:
            return lambda news: loop.call_soon_threadsafe(receive, news)

        client, model = redis.connect(), self._model
        self._publisher = Publisher(Directory(client, redis.prefix), self._id)
        self._scheduler = scheduler = Scheduler(
            BlockPool(model.kv_blocks), SchedulerConfig.of(model)
        )
        self._offloader = offloader = KVOffloader(
            scheduler, copier, tiers, on_loop(self._publisher.record)
        )
        self._orders = AsyncEngine(self._id, scheduler, self._preprocessor)
        scheduler.fetch = KVLoader(scheduler, offloader, self._reach).fetch
        report = on_loop(self._orders.receive)
        self._engine = Engine(scheduler, runner, report, offloader.drain, settings.step_timeout)
        offloader.engine = self._orders.engine = self._engine
        if model.device == "cpu":
            self._engine.ask(_yield_to_others)

        tenant = None if base_of(self._pool) == SHARED else base_of(self._pool)
        donors = self._others(self._pool) + (self._others(SHARED) if tenant else [])
        await warm_up(offloader, donors, tenant, model.kv_blocks)
        reports = LoadReports(client, redis.prefix)
        peers = keep_in_touch(self._engine, scheduler, reports, self._pool, self._id)
        chores = self._publisher.run(), peers, self._take_readings(around.meter_of(self._pool))
        self._tasks = list(map(asyncio.create_task, chores))

    async def offloader(self, replica: str, fingerprint: str, method: str, *args: object) -> object:
        """The other end of `Remote`."""
        self._expect(fingerprint)
        if replica != self._id:
            raise WrongReplicaError(f"this is replica {self._id}")
        return await getattr(self._offloader, method)(*args)

    async def protocol_version(self) -> int:
        return PROTOCOL_VERSION

    async def describe(self) -> ReplicaInfo:
        node, load = ray.get_runtime_context().get_node_id(), self._orders.load
        tiers = {
            TIER_NAMES[tier.number]: {"total": tier.total, "cached": len(tier.entries)}
            for tier in self._offloader.tiers.lower
        }
        adapters = self._scheduler.adapters.loaded
        return ReplicaInfo(
            self._id, node, os.getpid(), self._source, self._model, load, tiers, adapters
        )

    async def tokenizer(self, fingerprint: str) -> dict[str, bytes]:
        self._expect(fingerprint)
        return self._tokenizer

    async def generate(
        self, fingerprint: str, order: EngineRequest, eager: bool
    ) -> AsyncIterator[EngineOutput]:
        self._expect(fingerprint)
        if order.peer:
            self._calls_to(order.peer.pool)  # here, since a handle belongs to the event loop
        async with aclosing(self._orders.run(order, eager)) as messages:
            async for message in messages:
                yield message

    async def running(self) -> list[Running]:
        return self._orders.listed()

    async def cancel(self, call_id: str) -> bool:
        return self._orders.cancel(call_id)

    async def fork(self, root: BlockHash, prompt: list[int]) -> Fork:
        self._orders.recent.keep(self._scheduler.pool.shares.copy())
        return self._orders.recent.fork(root, prompt)

    async def check_health(self) -> None:
        try:
            self._engine.check_health()
            self._offloader.check_health()
            for task in self._tasks:
                if task.done():
                    task.result()
        except Exception:
            # Serve would let us drain, and so hold on to requests that can never finish.
            logger.exception("Ending replica %s, so that it is replaced.", self._id)
            os._exit(1)

    async def __del__(self) -> None:
        if hasattr(self, "_tasks"):  # Serve also calls this after a failed start.
            tasks, self._tasks = self._tasks, []
            heirs = self._others(self._pool) or self._others(SHARED)
            await asyncio.gather(
                self._offloader.persist(), hand_over(self._offloader, heirs, self._model.kv_blocks)
            )
            for task in tasks:
                task.cancel()
            await asyncio.to_thread(self._engine.stop)
            await self._publisher.withdraw()
            if self._disk:
                self._disk.close()

    def _load_model(self, settings: EngineSettings) -> tuple[Runner, Copier]:
        # These import torch, which the process that deploys us never needs.
        from actors.worker.loading import load
        from cache.copier import PageCopier

        folder = self._source.fetch()
        self._tokenizer = export_tokenizer(folder)
        runner, self._model = load(folder, settings)
        self._preprocessor = RequestPreprocessor(
            self._model, self._tokenizer, settings.adapter_cache
        )
        return runner, PageCopier(runner.pages)

    def _open_tiers(self, settings: EngineSettings, root: Path | None, block_bytes: int) -> Tiers:
        try:
            self._disk = DiskStore(root, self._pool) if root else None
        except OSError as error:
            logger.error("Running without a disk tier: %s", error)
            self._disk = None
        stores: dict[int, tuple[Store, int]] = {}
        if settings.host_cache:
            stores[HOST] = MemoryStore(), settings.host_cache
        if self._disk:
            stores[DISK] = self._disk, settings.disk_cache
        return Tiers(block_bytes, stores)

    def _others(self, pool: str) -> list[Remote]:
        calls = self._calls_to(pool)
        return [
            Remote(calls, other, self._model.fingerprint) for other in calls.live() - {self._id}
        ]

    def _reach(self, peer: Peer) -> Remote:
        return Remote(self._calls_to(peer.pool), peer.replica, self._model.fingerprint)

    async def _take_readings(self, meter: Callable[[Reading], None]) -> None:
        read = partial(read_gauges, self._scheduler, self._offloader.tiers)
        while True:
            meter(await asyncio.wrap_future(self._engine.ask(read)))
            self._orders.recent.keep(self._scheduler.pool.shares.copy())
            await asyncio.sleep(_READING_SECONDS)

    def _expect(self, fingerprint: str) -> None:
        if fingerprint != self._model.fingerprint:
            raise WrongReplicaError(f"replica {self._id} serves another model")


def _yield_to_others() -> None:
    """Lower this thread's priority, so that it is no higher than that of Serve's proxy.

    An engine that outranks the proxy on a full node makes requests queue there, where no tenant
    has a share and no tier goes first.
    """
    if sys.platform == "linux":  # where a priority is a thread's own
        os.nice(max(0, _RAY_NICENESS - os.nice(0)))
