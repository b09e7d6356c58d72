"""The parts of one gateway, wired together and kept up to date."""

import asyncio
import contextlib
import secrets
from functools import partial

from actors.config import ModelSource
from actors.protocol import SHARED, owner_of
from actors.replica.discovery import PoolWatch
from cache.connection import REDIS_ERRORS
from cache.directory import Directory
from cache.load_reports import LoadReports
from cluster.backup import State
from cluster.cache_api.explain import Explainer
from cluster.cache_api.prefixes import CacheApi
from cluster.chores import start_chores, stop
from cluster.config import Settings
from cluster.control.embedded_redis import GATEWAY, redis_address
from cluster.control.targets import Targets
from cluster.jobs.hub import Jobs
from cluster.jobs.queue import JobQueue
from cluster.pools.fleet import Fleet
from cluster.requests.admission import Admission
from cluster.requests.dispatch import Dispatcher
from cluster.requests.generation import Generator
from cluster.requests.placement import Placer
from cluster.requests.sharing import Sharing
from cluster.status import Inspector, PoolState, Status
from cluster.telemetry.history import History
from cluster.telemetry.metrics import Observer
from cluster.telemetry.recent import RecentRequests
from cluster.tenants.adapters import identify
from cluster.tenants.admin import TenantAdmin
from cluster.tenants.budgets import Budgets
from cluster.tenants.catalog import ModelAdmin
from cluster.tenants.last_use import LastUse
from cluster.tenants.limits import LEASE_SECONDS, Limiter
from cluster.tenants.records import Fields, Records
from cluster.tenants.registry import Registry
from cluster.tenants.usage import Meter
from cluster.tenants.watchdog import Watchdog
from cluster.text.tokenizer import Tokenizer

TENANTS_SECONDS = 0.2  # between two looks at the registry
HISTORY_SECONDS = 0.25  # between two writes of the recent requests


class Services:
    def __init__(self, settings: Settings, source: ModelSource, records: Records) -> None:
        address, gateways = redis_address(settings), settings.gateway.replicas
        redis, prefix = address.connect(None if settings.redis_url else GATEWAY), address.prefix
        self.settings, self._name = settings, secrets.token_hex(8)
        self.registry = Registry(
            redis, prefix, records, settings.default_fields(), settings.default_model(source)
        )
        terms = self.spread, self._vet, bool(settings.prices), settings.metrics_key
        self.admin = TenantAdmin(self.registry, settings.admin_key, *terms)
        self.catalog = ModelAdmin(self.registry, self.admin, self.spread)
        self.fleet = Fleet(
            self.registry,
            partial(Tokenizer, control_tokens_in_messages=settings.control_tokens_in_messages),
            lambda pool: PoolWatch(pool, self.follow_pools),
            image_limits=settings.images,
        )
        self.meter = Meter(redis, prefix, gateways, settings.prices)
        self.budgets, self.watchdog = Budgets(self.registry, self.meter), Watchdog(self.registry)
        self.last_use = LastUse(redis, prefix)
        self._limiter = limiter = Limiter(redis, prefix, gateways)
        self.history, self.recent = History(redis, prefix), RecentRequests(redis, prefix)
        self._tracer = None
        if settings.otlp_endpoint:
            from cluster.telemetry.tracing import Tracer  # from an extra

            self._tracer = Tracer(settings.otlp_endpoint)
        observer = Observer(
            self.history, self.recent, self._tracer.record if self._tracer else None
        )
        self.admission = Admission(
            limiter, self.meter, self.budgets, self.watchdog, gateways, observer
        )
        placer = Placer(self.fleet, Directory(redis, prefix), settings.routing, gateways)
        self.cache = CacheApi(self.fleet)
        store, queue = settings.jobs.open_store(redis, prefix), JobQueue(redis, prefix, self._name)
        sharing = Sharing(store, settings.jobs.result_ttl)
        self.generator = Generator(self.fleet, self.admission, Dispatcher(placer), sharing)
        self.explainer = Explainer(self.generator)
        self.jobs = Jobs(settings, store, queue, self.registry, self.generator)
        stores = self.meter, self.last_use, store, queue, self.jobs.files
        self.state = State(settings, redis, self.registry, *stores)
        self._reports = LoadReports(redis, prefix)
        self._targets = Targets(self.registry, redis, prefix)
        self._inspector = Inspector(
            self.registry, self.fleet, redis, prefix, self._targets, embedded=not settings.redis_url
        )
        self.follow_pools()
        self._chores = start_chores(
            (self._refresh_tenants, TENANTS_SECONDS),
            (self.last_use.flush, TENANTS_SECONDS),
            (self._refresh_pools, TENANTS_SECONDS),
            (self._exchange_demand, 0.5),
            (placer.forecaster.refresh, 1),
            (self._targets.refresh_hardware, 5),
            (limiter.renew_leases, LEASE_SECONDS / 5),
            (self.meter.flush_soon, 0),
            (self.history.flush, 1),
            (self.recent.flush, HISTORY_SECONDS),
            *self.jobs.chores(),
            *(
                [(partial(self.fleet.exchange_load, self._reports, self._name), 0.25)]
                if gateways > 1
                else []
            ),
        )

    def follow_pools(self) -> None:
        self.fleet.follow(self._targets.current())
        self.fleet.failures = self._targets.failures()

    async def scale(self, name: object, fields: Fields) -> PoolState:
        owner = owner_of(pool := await self.catalog.scale(name, fields))
        state = self._inspector.pool(pool)
        if owner != SHARED and not self.registry.find(owner).settings.enabled:
            state["reason"] = "the tenant is disabled"
        return state

    async def status(self) -> Status:
        self.follow_pools()
        return await self._inspector.status()

    async def close(self) -> None:
        await stop(self._chores)
        await self.jobs.worker.close()
        await self.meter.close()
        with contextlib.suppress(*REDIS_ERRORS):
            await asyncio.gather(self.last_use.flush(), self.history.flush(), self.recent.flush())
        if self._tracer:
            await asyncio.to_thread(self._tracer.close)

    async def spread(self) -> None:
        """Let replicas and other gateways hear of a change, so that its maker can rely on it."""
        self.watchdog.sweep()
        self.follow_pools()
        others = 1.5 * TENANTS_SECONDS if self.settings.gateway.replicas > 1 else 0
        await asyncio.gather(self.fleet.briefed(), self.budgets.refresh(), asyncio.sleep(others))

    async def _vet(self, model: str, name: str, source: str) -> None:
        known, param = self.fleet.known(model), f"adapters.{name}"
        await asyncio.to_thread(identify, name, source, known.info if known else None, param)

    async def _refresh_tenants(self) -> None:
        try:
            await self.registry.refresh()
        finally:  # Keys expire while Redis is away, too.
            self.watchdog.sweep()
        await self.budgets.refresh()

    async def _refresh_pools(self) -> None:
        self.follow_pools()
        self._limiter.keep_only(self.registry.tenants)

    async def _exchange_demand(self) -> None:
        active = set[str]()
        for tenant, model in self.admission.take_active():
            active.update(self.fleet.pool_names(tenant, model)[:1])
        await self._targets.exchange(active, self.fleet.take_waiting())
