"""One replica as a Serve deployment: an engine, and the publisher of what it has cached."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial

import ray
from ray import serve

from actors.engine import Engine, Load, Report
from actors.messages import Progress, ReplicaCard, WrongReplicaError
from actors.outbox import Outbox
from actors.peers import Gauge, keep_in_touch
from actors.plan import Executor
from actors.request import Order, Update
from actors.scheduler import Limits, Scheduler
from actors.settings import EngineSettings
from actors.source import ModelSource, export_tokenizer
from cache.blocks import BlockPool
from cache.board import Board
from cache.connection import RedisAddress
from cache.directory import Directory, Publisher
from cache.shares import Share

POOL_APP_PREFIX = "warmfront-pool-"
_RAY_NICENESS = 15
_MESSAGES_PER_SECOND = 50  # over all of a replica's streams
_LONGEST_BUNDLE_SECONDS = 0.5
_LAZY_BUNDLE_SECONDS = 2.0  # only so that work that is later cancelled gets counted


class Replica:
    async def __init__(  # type: ignore[misc]  # Serve awaits it
        self, source: ModelSource, settings: EngineSettings, redis: RedisAddress
    ) -> None:
        self._id = serve.get_replica_context().replica_id.unique_id
        self._source = source
        self._load = Load()
        self._outboxes: dict[str, Outbox] = {}
        executor = await asyncio.to_thread(self._load_model, settings)
        self._scheduler = Scheduler(BlockPool(self._model.kv_blocks), Limits.of(self._model))
        loop = asyncio.get_running_loop()
        self._engine = Engine(
            self._scheduler,
            executor,
            lambda report: loop.call_soon_threadsafe(self._receive, report),
        )
        if self._model.device == "cpu":
            self._engine.ask(_yield_to_others)
        client, gauge = redis.connect(), Gauge(self._scheduler)
        self._publisher = Publisher(Directory(client, redis.prefix), self._id)
        pool = serve.get_replica_context().app_name.removeprefix(POOL_APP_PREFIX)
        peers = keep_in_touch(self._engine, gauge, Board(client, redis.prefix), pool, self._id)
        self._tasks = [asyncio.create_task(self._publisher.run()), asyncio.create_task(peers)]

    async def set_shares(self, replica: str, shares: dict[str, Share]) -> None:
        if replica != self._id:
            raise WrongReplicaError(f"this is replica {self._id}")
        await asyncio.wrap_future(self._engine.ask(partial(self._scheduler.set_shares, shares)))

    async def describe(self) -> ReplicaCard:
        node = ray.get_runtime_context().get_node_id()
        return ReplicaCard(self._id, node, os.getpid(), self._source, self._model, self._load)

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
        self._engine.submit(order)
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
        for task in self._tasks:
            if task.done():
                task.result()

    async def __del__(self) -> None:
        if hasattr(self, "_tasks"):  # Serve also calls this after a failed start.
            for task in self._tasks:
                task.cancel()
            await asyncio.to_thread(self._engine.stop)
            await self._publisher.withdraw()

    def _load_model(self, settings: EngineSettings) -> Executor:
        from actors.loading import load  # torch, which the process that deploys us never needs

        folder = self._source.fetch()
        self._tokenizer = export_tokenizer(folder)
        if settings.threads is None:
            settings = replace(settings, threads=_share_of_cores())
        executor, self._model = load(folder, settings)
        return executor

    async def _expire(self, order: Order, outbox: Outbox) -> None:
        await asyncio.sleep(order.queue_seconds)
        if await asyncio.wrap_future(self._engine.ask(partial(self._scheduler.expire, order.id))):
            outbox.put(Update(order.id, None, "expired", 0))

    def _receive(self, report: Report) -> None:
        self._load = report.load
        self._publisher.record(report.events)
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
