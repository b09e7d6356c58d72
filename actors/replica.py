"""One replica as a Serve deployment: an engine, and the publisher of what it has cached."""

import asyncio
import gc
import logging
import os
import sys
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

import ray
from ray import serve

from actors.engine import Engine, Load, Report
from actors.equipping import Outfitter
from actors.handover import hand_over, warm_up
from actors.keeper import Copier, Keeper
from actors.messages import HEARTBEAT_SECONDS, Progress, ReplicaCard, WrongReplicaError
from actors.outbox import Outbox
from actors.peers import Gauge, keep_in_touch
from actors.plan import Executor
from actors.pool_names import POOL_APP_PREFIX, SHARED, base_of
from actors.remote import PoolCalls, Remote
from actors.request import Order, Peer, Update
from actors.restorer import Restorer
from actors.scheduler import Limits, Scheduler
from actors.settings import EngineSettings
from actors.source import ModelSource, export_tokenizer
from cache.blocks import BlockPool
from cache.board import Board
from cache.connection import RedisAddress
from cache.directory import Directory, Publisher
from cache.stores import DiskStore, MemoryStore, Store
from cache.tiers import DISK, HOST, TIER_NAMES, Tiers

logger = logging.getLogger("ray.serve")
T = TypeVar("T")
_RAY_NICENESS = 15
_MESSAGES_PER_SECOND = 50  # over all of a replica's streams
_LONGEST_BUNDLE_SECONDS = 0.5
_LAZY_BUNDLE_SECONDS = 2.0  # only so that work that is later cancelled gets counted


class Replica:
    async def __init__(  # type: ignore[misc]  # Serve awaits it
        self,
        source: ModelSource,
        settings: EngineSettings,
        redis: RedisAddress,
        disk_root: Path | None,
        calls_to: Callable[[str], PoolCalls],
    ) -> None:
        context, loop = serve.get_replica_context(), asyncio.get_running_loop()
        self._id, self._source = context.replica_id.unique_id, source
        self._pool = context.app_name.removeprefix(POOL_APP_PREFIX)
        self._calls_to = cache(calls_to)
        self._load = Load()
        self._outboxes: dict[str, Outbox] = {}
        for pool in self._pool, SHARED:
            self._calls_to(pool)  # It learns the pool's replicas while the model loads.
        gc.disable()  # Loading makes millions of objects that stay, and would scan them all often.
        executor, copier = await asyncio.to_thread(self._load_model, settings)
        gc.freeze()
        gc.enable()
        tiers = await asyncio.to_thread(self._open_tiers, settings, disk_root, copier.block_bytes)

        client = redis.connect()
        self._publisher = Publisher(Directory(client, redis.prefix), self._id)
        self._scheduler = Scheduler(BlockPool(self._model.kv_blocks), Limits.of(self._model))

        def on_loop(receive: Callable[[T], None]) -> Callable[[T], object]:
            return lambda news: loop.call_soon_threadsafe(receive, news)

        self._keeper = Keeper(self._scheduler, copier, tiers, on_loop(self._publisher.record))
        self._scheduler.fetch = Restorer(self._scheduler, self._keeper, self._reach).fetch
        self._engine = Engine(self._scheduler, executor, on_loop(self._receive), self._keeper.drain)
        self._keeper.engine = self._engine
        if self._model.device == "cpu":
            self._engine.ask(_yield_to_others)

        tenant = None if base_of(self._pool) == SHARED else base_of(self._pool)
        donors = self._others(self._pool) + (self._others(SHARED) if tenant else [])
        await warm_up(self._keeper, donors, tenant, self._model.kv_blocks)
        gauge, board = Gauge(self._scheduler), Board(client, redis.prefix)
        peers = keep_in_touch(self._engine, gauge, board, self._pool, self._id)
        self._tasks = [asyncio.create_task(self._publisher.run()), asyncio.create_task(peers)]

    async def keeper(self, replica: str, fingerprint: str, method: str, *args: object) -> object:
        """The other end of `Remote`."""
        self._expect(fingerprint)
        if replica != self._id:
            raise WrongReplicaError(f"this is replica {self._id}")
        return await getattr(self._keeper, method)(*args)

    async def describe(self) -> ReplicaCard:
        node = ray.get_runtime_context().get_node_id()
        tiers = {
            TIER_NAMES[tier.number]: {"total": tier.total, "cached": len(tier.entries)}
            for tier in self._keeper.tiers.lower
        }
        adapters = self._scheduler.adapters.loaded
        return ReplicaCard(
            self._id, node, os.getpid(), self._source, self._model, self._load, tiers, adapters
        )

    async def tokenizer(self, fingerprint: str) -> dict[str, bytes]:
        self._expect(fingerprint)
        return self._tokenizer

    async def generate(
        self, fingerprint: str, order: Order, prompt_delivery: bool
    ) -> AsyncIterator[Progress]:
        """Run `order` until it ends or the caller leaves.

        Without `prompt_delivery` nobody is waiting for the tokens between the first and the last.
        """
        self._expect(fingerprint)
        if order.peer:
            self._calls_to(order.peer.pool)  # here, since a handle belongs to the event loop
        equipment = None
        if order.grammar or order.adapter:
            equipping = asyncio.ensure_future(self._outfitter.equip(order))
            try:
                while (await asyncio.wait([equipping], timeout=HEARTBEAT_SECONDS))[1]:
                    yield Progress(self._id, [], None, None)  # An adapter may be downloading.
            finally:
                equipping.cancel()
            equipment = equipping.result()
        self._engine.submit(order, equipment)
        interval = self._bundle_seconds if prompt_delivery else lambda: _LAZY_BUNDLE_SECONDS
        outbox = self._outboxes[order.id] = Outbox(self._id, interval)
        expiry = asyncio.create_task(self._expire(order, outbox))
        try:
            async for message in outbox.messages():
                yield message
        finally:
            expiry.cancel()
            del self._outboxes[order.id]
            self._engine.cancel(order.id)

    async def check_health(self) -> None:
        self._engine.check_health()
        self._keeper.check_health()
        for task in self._tasks:
            if task.done():
                task.result()

    async def __del__(self) -> None:
        if hasattr(self, "_tasks"):  # Serve also calls this after a failed start.
            heirs = self._others(self._pool) or self._others(SHARED)
            await asyncio.gather(
                self._keeper.persist(), hand_over(self._keeper, heirs, self._model.kv_blocks)
            )
            for task in self._tasks:
                task.cancel()
            await asyncio.to_thread(self._engine.stop)
            await self._publisher.withdraw()
            if self._disk:
                self._disk.close()

    def _load_model(self, settings: EngineSettings) -> tuple[Executor, Copier]:
        # These import torch, which the process that deploys us never needs.
        from actors.loading import load
        from cache.copier import PageCopier

        folder = self._source.fetch()
        self._tokenizer = export_tokenizer(folder)
        if settings.threads is None:
            settings = replace(settings, threads=_share_of_cores())
        executor, self._model = load(folder, settings)
        self._outfitter = Outfitter(self._model, self._tokenizer, settings.adapter_cache)
        return executor, PageCopier(executor.pages)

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

    async def _expire(self, order: Order, outbox: Outbox) -> None:
        await asyncio.sleep(order.queue_seconds)
        if await asyncio.wrap_future(self._engine.ask(partial(self._scheduler.expire, order.id))):
            outbox.put(Update(order.id, None, "expired", 0))

    def _receive(self, report: Report) -> None:
        self._load = report.load
        for update in report.updates:
            if outbox := self._outboxes.get(update.request_id):
                outbox.put(update)

    def _bundle_seconds(self) -> float:
        return min(self._load.running / _MESSAGES_PER_SECOND, _LONGEST_BUNDLE_SECONDS)

    def _expect(self, fingerprint: str) -> None:
        if fingerprint != self._model.fingerprint:
            raise WrongReplicaError(f"replica {self._id} serves another model")


def _share_of_cores() -> int:
    """This node's cores over its part of all pools' replicas, counting those still starting."""
    replicas = sum(
        count
        for name, application in serve.status().applications.items()
        if name.startswith(POOL_APP_PREFIX)
        for deployment in application.deployments.values()
        for state, count in deployment.replica_states.items()
        if state != "STOPPING"
    )
    here = ray.get_runtime_context().get_node_id()
    cores = {n["NodeID"]: n["Resources"].get("CPU", 0) for n in ray.nodes() if n["Alive"]}
    neighbours = -(-replicas * cores[here] // (sum(cores.values()) or 1))
    return max(1, int(cores[here] // max(1, neighbours)))


def _yield_to_others() -> None:
    """Lower this thread to the priority of Serve's proxy.

    An engine that outranks the proxy on a full node makes requests queue there, where no tenant
    has a share and no tier goes first.
    """
    if sys.platform == "linux":  # where a priority is a thread's own
        os.nice(max(0, _RAY_NICENESS - os.nice(0)))
