"""The parts of one gateway, wired together and kept up to date."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable

from actors.source import ModelSource
from cache.connection import REDIS_ERRORS
from cache.directory import Directory
from cluster.config import Settings
from cluster.pools.embedded_redis import redis_address
from cluster.pools.fleet import Fleet
from cluster.pools.sizing import Hardware, pool_targets
from cluster.requests.dispatch import Dispatcher
from cluster.requests.generation import Generator
from cluster.routing.router import Router
from cluster.status import Inspector, PoolState, Status
from cluster.tenants.admin import TenantAdmin
from cluster.tenants.records import Records
from cluster.tenants.registry import Registry

logger = logging.getLogger("ray.serve")


class Services:
    def __init__(self, settings: Settings, source: ModelSource, records: Records) -> None:
        address = redis_address(settings)
        redis = address.connect()
        self.settings = settings
        self.registry = Registry(redis, address.prefix, records)
        self.admin = TenantAdmin(self.registry, settings.admin_key)
        self.fleet = Fleet(source)
        router, directory = Router(settings.routing.profile), Directory(redis, address.prefix)
        dispatcher = Dispatcher(self.fleet, directory, router)
        self.generator = Generator(self.fleet, dispatcher, settings.model_names)
        self._inspector = Inspector(settings, self.fleet, redis)
        self._hardware = Hardware.detect(settings.engine)
        self.follow_pools()
        self._tasks = [
            asyncio.create_task(repeat(work, seconds))
            for work, seconds in [
                (self._refresh_tenants, 0.25),
                (self._refresh_pools, 0.1),
                (self._refresh_hardware, 5),
            ]
        ]

    def follow_pools(self) -> None:
        self.fleet.follow(pool_targets(self.registry, self._hardware))

    async def scale(self, pool: str, replicas: object) -> PoolState:
        await self.admin.scale(pool, replicas)
        self.follow_pools()
        return self._inspector.pool(pool, self._hardware)

    async def status(self) -> Status:
        self.follow_pools()
        return await self._inspector.status(self._hardware)

    async def _refresh_tenants(self) -> None:
        with contextlib.suppress(*REDIS_ERRORS):  # The supervisor reports it.
            await self.registry.refresh()

    async def _refresh_pools(self) -> None:
        self.follow_pools()

    async def _refresh_hardware(self) -> None:
        self._hardware = await asyncio.to_thread(Hardware.detect, self.settings.engine)


async def repeat(work: Callable[[], Awaitable[object]], seconds: float) -> None:
    while True:
        try:
            await work()
        except Exception:
            logger.exception("%s failed, and will run again.", work.__name__)
            await asyncio.sleep(5)
        await asyncio.sleep(seconds)
