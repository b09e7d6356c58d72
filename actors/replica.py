"""One replica as a Serve deployment: an engine, and the publisher of what it has cached."""

import asyncio
import os
from collections.abc import AsyncIterator
from dataclasses import replace

import ray
from ray import serve

from actors.engine import Engine, Load, Report
from actors.messages import Progress, ReplicaCard, WrongModelError
from actors.outbox import Outbox
from actors.plan import Executor
from actors.request import Order
from actors.scheduler import Limits, Scheduler
from actors.settings import EngineSettings
from actors.source import ModelSource, export_tokenizer
from cache.blocks import BlockPool
from cache.connection import RedisAddress
from cache.directory import Directory, Publisher

POOL_APP_PREFIX = "warmfront-pool-"
_MESSAGES_PER_SECOND = 50  # over all of a replica's streams
_LONGEST_BUNDLE_SECONDS = 0.5


class Replica:
    async def __init__(  # type: ignore[misc]  # Serve awaits it
        self, source: ModelSource, settings: EngineSettings, redis: RedisAddress
    ) -> None:
        self._id = serve.get_replica_context().replica_id.unique_id
        self._source = source
        self._load = Load()
        self._outboxes: dict[str, Outbox] = {}
        executor = await asyncio.to_thread(self._load_model, settings)
        model = self._model
        limits = Limits(
            model.block_size, model.max_model_len, model.max_step_tokens, model.max_running
        )
        self._publisher = Publisher(Directory(redis.connect(), redis.prefix), self._id)
        self._publishing = asyncio.create_task(self._publisher.run())
        loop = asyncio.get_running_loop()
        self._engine = Engine(
            Scheduler(BlockPool(model.kv_blocks), limits),
            executor,
            lambda report: loop.call_soon_threadsafe(self._receive, report),
        )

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
        interval = self._bundle_seconds if prompt_delivery else lambda: float("inf")
        outbox = self._outboxes[order.id] = Outbox(self._id, interval)
        try:
            async for message in outbox.messages():
                yield message
        finally:
            del self._outboxes[order.id]
            self._engine.cancel(order.id)

    async def check_health(self) -> None:
        self._engine.check_health()
        if self._publishing.done():
            self._publishing.result()

    async def __del__(self) -> None:
        if hasattr(self, "_engine"):  # Serve also calls this after a failed start.
            self._publishing.cancel()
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
            raise WrongModelError(f"replica {self._id} serves another model")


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
