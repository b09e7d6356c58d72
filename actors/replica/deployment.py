"""One replica as a Serve deployment: wires up an engine, and answers the calls for it."""

import asyncio
import gc
import logging
import os
import sys
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import ray
from ray import serve

from actors.config import EngineSettings, ModelSource, export_tokenizer
from actors.engine.kv_cache_manager import KVCacheManager
from actors.engine.scheduler import Scheduler
from actors.kv_transfer.handover import hand_over, warm_up
from actors.kv_transfer.remote import Remote
from actors.protocol import (
    KV_METHODS,
    POOL_APP_PREFIX,
    PROTOCOL_VERSION,
    RPC_METHODS,
    SHARED,
    EngineError,
    EngineOutput,
    EngineRequest,
    Peer,
    Reading,
    ReplicaInfo,
    ReplicaLostError,
    base_of,
)
from actors.replica.async_engine import AsyncEngine
from actors.replica.client import PoolClients
from actors.replica.outbox import Outbox
from actors.replica.peers import keep_in_touch
from cache.connection import RedisAddress
from cache.directory import Directory, Publisher
from cache.load_reports import LoadReports
from cache.stores import DiskStore, MemoryStore, Store
from cache.tiers import DISK, HOST, TIER_NAMES, Tiers

logger = logging.getLogger("ray.serve")

_RAY_NICENESS = 15
_READING_SECONDS = 2.0
_MESSAGES_PER_SECOND = 50  # over all of a replica's streams
_LONGEST_BUNDLE_SECONDS = 0.5  # which makes for more messages, past 25 streams
_RECEIPT_SECONDS = 0.1  # for a message to leave the process


class Surroundings(NamedTuple):
    """What a replica needs of the cluster."""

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
        from actors.worker.loading import load  # imports torch, which our deployer never needs

        context = serve.get_replica_context()
        self._id, self._source = context.replica_id.unique_id, source
        self._pool, self._clients = (
            context.app_name.removeprefix(POOL_APP_PREFIX),
            cache(PoolClients),
        )
        for pool in self._pool, SHARED:
            self._clients(pool)  # It learns the pool's replicas while the model loads.
        threads = settings.threads or await asyncio.to_thread(around.share_of_cores)
        folder = await asyncio.to_thread(source.fetch)
        gc.disable()  # Loading makes millions of objects that stay, and would scan them all often.
        self._tokenizer = await asyncio.to_thread(export_tokenizer, folder)
        runner, self._model = await asyncio.to_thread(
            load, folder, replace(settings, threads=threads)
        )
        gc.freeze()
        gc.enable()
        settings, client = self._model.settings, redis.connect()
        tiers = await asyncio.to_thread(self._open_tiers, settings, disk_root)
        self._publisher = Publisher(Directory(client, redis.prefix), self._id)
        kv = KVCacheManager(runner.kv_cache_groups, settings)
        scheduler = Scheduler(settings, kv, self._model.double_cost_context)
        outlets = self._reach, self._publisher.record, settings.step_timeout
        self._engine = engine = AsyncEngine(self._id, scheduler, runner, tiers, *outlets)
        if settings.device == "cpu":
            engine.core.ask(_yield_to_others)
        tenant = None if base_of(self._pool) == SHARED else base_of(self._pool)
        donors = await self._others(self._pool) + (await self._others(SHARED) if tenant else [])
        await warm_up(engine.offloader, donors, tenant, settings.kv_blocks)
        peers = keep_in_touch(engine.core, LoadReports(client, redis.prefix), self._pool, self._id)
        chores = self._publisher.run(), peers, self._take_readings(around.meter_of(self._pool))
        self._tasks = list(map(asyncio.create_task, chores))

    async def rpc(self, address: tuple[int, str], method: str, *args: object) -> object:
        if address != (PROTOCOL_VERSION, self._id) or method not in (*RPC_METHODS, *KV_METHODS):
            raise ReplicaLostError(f"this is replica {self._id}, of version {PROTOCOL_VERSION}")
        owner = self._engine.offloader if method in KV_METHODS else self._engine
        return await (getattr(self, f"_{method}_rpc", None) or getattr(owner, method))(*args)

    async def generate(
        self, address: tuple[int, str], request: EngineRequest
    ) -> AsyncIterator[EngineOutput]:
        if address != (PROTOCOL_VERSION, self._id):
            yield EngineOutput.failure(request.id, EngineError("replica", "refused", "it has left"))
            return
        if request.peer:
            self._clients(request.peer.pool)  # here, since a handle belongs to the event loop
        if request.suspect:  # If we die now, the gateway knows that it got this far.
            yield EngineOutput(request.id)
            await asyncio.sleep(_RECEIPT_SECONDS)
        outbox, output = Outbox(request.id, self._bundle_seconds), EngineOutput(request.id)
        self._engine.add(request, outbox.put)
        try:
            while not output.finish_reason:
                yield (output := await outbox.take())
        finally:
            self._engine.abort(request.id)

    async def check_health(self) -> None:
        try:
            self._engine.core.check_health()
            self._engine.offloader.check_health()
            for task in self._tasks:
                if task.done():
                    task.result()
        except Exception:
            # Serve would let us drain, and so hold on to requests that can never finish.
            logger.exception("Ending replica %s, so that it is replaced.", self._id)
            os._exit(1)

    async def __del__(self) -> None:
        if hasattr(self, "_tasks"):  # Serve also calls this after a failed start.
            tasks, self._tasks, offloader = self._tasks, [], self._engine.offloader
            heirs = await self._others(self._pool) or await self._others(SHARED)
            blocks = self._model.settings.kv_blocks
            await asyncio.gather(offloader.persist(), hand_over(offloader, heirs, blocks))
            for task in tasks:
                task.cancel()
            await asyncio.to_thread(self._engine.core.stop)
            await self._publisher.withdraw()
            if self._disk:
                self._disk.close()

    async def _describe_rpc(self) -> ReplicaInfo:
        node, core = ray.get_runtime_context().get_node_id(), self._engine.core
        tiers = {
            TIER_NAMES[tier.number]: {"total": tier.total, "cached": len(tier.entries)}
            for tier in self._engine.offloader.tiers.lower
        }
        state = core.load, tiers, core.scheduler.adapters.loaded
        return ReplicaInfo(self._id, node, os.getpid(), self._source, self._model, *state)

    async def _tokenizer_rpc(self) -> dict[str, bytes]:
        return self._tokenizer

    async def _abort_rpc(self, request_id: str) -> None:
        self._engine.abort(request_id)

    def _open_tiers(self, settings: EngineSettings, root: Path | None) -> Tiers:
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
        return Tiers(settings.kv_cache // settings.kv_blocks, stores)

    async def _others(self, pool: str) -> list[Remote]:
        """Those that answer, and with whose KV ours is interchangeable."""
        clients = list(map(self._clients(pool).client, self._clients(pool).live() - {self._id}))
        asked = [asyncio.wait_for(client.rpc("describe"), 5) for client in clients]
        infos = zip(clients, await asyncio.gather(*asked, return_exceptions=True), strict=True)
        ours = self._model.fingerprint
        return [
            Remote(c) for c, i in infos if type(i) is ReplicaInfo and i.model.fingerprint == ours
        ]

    def _reach(self, peer: Peer) -> Remote:
        return Remote(self._clients(peer.pool).client(peer.replica))

    def _bundle_seconds(self) -> float:
        return min(self._engine.core.load.running / _MESSAGES_PER_SECOND, _LONGEST_BUNDLE_SECONDS)

    async def _take_readings(self, meter: Callable[[Reading], None]) -> None:
        while True:
            meter(await self._engine.read_metrics())
            await asyncio.sleep(_READING_SECONDS)


def _yield_to_others() -> None:
    """Lower this thread's priority, so that it is no higher than that of Serve's proxy.

    An engine that outranks the proxy on a full node makes requests queue there, where no tenant
    has a share and no tier goes first.
    """
    if sys.platform == "linux":  # where a priority is a thread's own
        os.nice(max(0, _RAY_NICENESS - os.nice(0)))
