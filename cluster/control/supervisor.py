"""The one process that applies the config to Redis, scales the pools, and keeps them running."""

import asyncio
import contextlib
import logging
import time

from actors.config import ModelSource
from actors.protocol import SHARED, model_of, owner_of
from actors.replica.names import pool_in
from cache.connection import REDIS_ERRORS, examine
from cache.load_reports import LoadReports
from cache.stores import sweep, tenant_folders
from cluster.chores import start_chores
from cluster.config import Settings
from cluster.control import embedded_redis
from cluster.control.reconciler import Reconciler
from cluster.control.scaling import Demand, Scaling
from cluster.control.sizing import model_name, pool_ranges
from cluster.telemetry.log import log_change, log_to
from cluster.telemetry.metrics import SupervisorMetrics
from cluster.tenants.records import Record, Records, apply_config, shared_keys
from cluster.tenants.registry import Registry
from cluster.tenants.usage import Meter
from cluster.tenants.withdrawn import WithdrawnKeys

logger = logging.getLogger("ray.serve")

TICK_SECONDS = 0.25
SURVEY_SECONDS = 2.0
REDIS_START_SECONDS = 20.0  # after which gateways start with the config's tenants alone


class Supervisor:
    async def __init__(self, settings: Settings, source: ModelSource) -> None:  # type: ignore[misc]
        log_to(settings.log_file)
        self._settings, self._metrics = settings, SupervisorMetrics()
        self._reconciler = Reconciler(settings, self._metrics)
        address = embedded_redis.redis_address(settings)
        self._redis, prefix = address.connect(), address.prefix
        self._withdrawn = WithdrawnKeys(settings)
        records = self._withdrawn.remove_from(apply_config({}, settings.declared()))
        defaults = settings.default_fields(), settings.default_model(source)
        self._registry = Registry(self._redis, prefix, records, *defaults)
        self._scaling = Scaling(LoadReports(self._redis, prefix), Demand(self._redis, prefix))
        self._meter, self._metered_at = Meter(self._redis, prefix), time.monotonic()
        self._has_read_redis = self._redis_trouble = False
        self._settled = asyncio.Event()
        self._tasks = [asyncio.create_task(t) for t in (self._keep_tenants(), self._keep_apps())]
        self._tasks += start_chores((self._autoscale, 2 * TICK_SECONDS), (self._sweep_disk, 1))
        self._tasks += start_chores((self._count_replicas, 1), (self._meter.flush_soon, 0))
        self._tasks += start_chores((self._examine_redis, SURVEY_SECONDS))

    async def records(self) -> Records:
        """The tenants for a gateway to start with. The config's alone may hold a revoked key."""
        await self._settled.wait()
        return self._registry.records

    async def __del__(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self._meter.close()

    async def _keep_tenants(self) -> None:
        embedded = not self._settings.redis_url
        patience = REDIS_START_SECONDS if embedded and embedded_redis.find_binary() else 0
        settle_at = time.monotonic() + patience
        complain_at, away = settle_at, False
        while True:
            try:
                if not (self._has_read_redis and await self._registry.refresh()):
                    await self._store_tenants()
                self._withdrawn.note(self._registry.records)
                if away:
                    logger.warning("Redis is back.")
                complain_at, away = time.monotonic() + 2 * SURVEY_SECONDS, False
            except Exception as error:
                if self._reconciler.redis_starting and patience:  # however slow the machine is
                    complain_at = time.monotonic() + 2 * SURVEY_SECONDS
                if not away and not self._reconciler.stopping and time.monotonic() >= complain_at:
                    away = True
                    self._report_away(error)
            self._metrics.redis_up.set(not away)
            if self._has_read_redis or time.monotonic() >= settle_at:
                self._settled.set()
            await asyncio.sleep(TICK_SECONDS)

    async def _examine_redis(self) -> None:
        found = await examine(self._redis, self._settings.redis_prefix)
        self._metrics.redis_writable.set(found["writable"])
        if (reason := found.get("reason")) and not self._redis_trouble:
            logger.error("%s. Generation goes on, but jobs and admin changes may not.", reason)
        elif self._redis_trouble and not reason:
            logger.warning("Redis works again.")
        self._redis_trouble = bool(reason)

    async def _store_tenants(self) -> None:
        """Apply the config. If Redis is empty, first write back all that is known."""
        known, declared = self._registry.records, self._settings.declared()
        before, after = await self._registry.change(
            lambda old: apply_config(old or known, declared)
        )
        for name, record in after.items():
            if record.fields != (old := (before or known).get(name, Record()).fields):
                log_change("config", name, old, record.fields)
        self._has_read_redis = True
        if clashing := shared_keys(self._registry.records):
            logger.error("Tenants %s share a key, which is therefore refused.", sorted(clashing))
        with contextlib.suppress(*REDIS_ERRORS, KeyError):  # Managed servers may not tell.
            info = await self._redis.info()
            if not info["aof_enabled"] or info["maxmemory_policy"] != "noeviction":
                logger.warning(
                    "Redis holds tenants and keys, and may lose them: "
                    "set `appendonly yes` and `maxmemory-policy noeviction`."
                )

    def _report_away(self, error: Exception) -> None:
        remedy = "check redis_url and that server"
        if not self._settings.redis_url:
            log = self._settings.state_dir / "redis" / "redis.log"
            remedy = f"see {log}" if embedded_redis.find_binary() else embedded_redis.INSTALL_HINT
        logger.error(
            "REDIS IS AWAY (%s). Generation goes on, with weaker routing; tenants can't be "
            "changed or scaled. To fix it: %s.",
            error,
            remedy,
        )

    async def _autoscale(self) -> None:
        if self._has_read_redis:
            await self._scaling.update(pool_ranges(self._registry), self._reconciler.failures)

    async def _count_replicas(self) -> None:
        """Here, since there is one supervisor however many gateways there are."""
        since, self._metered_at = self._metered_at, time.monotonic()
        for pool, replicas in self._reconciler.running.items():
            if replicas and owner_of(pool) != SHARED:
                seconds = replicas * (self._metered_at - since)
                model = model_name(pool, self._registry.models)
                self._meter.count_replicas(owner_of(pool), seconds, model)

    async def _sweep_disk(self) -> None:
        """Replicas purge their own slots of the disk tier. This reaches the idle ones."""
        folders = await asyncio.to_thread(tenant_folders, self._settings.disk_root)
        if folders and self._has_read_redis and await self._registry.refresh():
            tenants = self._registry.tenants.values()
            keep = {(tenant.name, tenant.generation) for tenant in tenants if tenant.settings.cache}
            models = {*self._registry.models, *self._registry.unusable}
            removed = [f for f in folders if model_of(pool_in(f.parts[-3])) not in models]
            await asyncio.to_thread(sweep, folders, keep)
            await asyncio.to_thread(sweep, removed, ())

    async def _keep_apps(self) -> None:
        while True:
            wanted = self._wanted()
            try:
                plan = self._registry.models, pool_ranges(self._registry), self._scaling.traffic
                await asyncio.to_thread(self._reconciler.reconcile, *plan)
                self._scaling.reset(self._reconciler.turns.gave_way)
            except Exception:
                logger.exception("Couldn't bring the pools up to date; trying again.")
            for _ in range(int(SURVEY_SECONDS / TICK_SECONDS)):
                await asyncio.sleep(TICK_SECONDS)
                if self._wanted() != wanted:
                    break

    def _wanted(self) -> object:
        traffic = self._scaling.traffic
        return self._registry.records, self._registry.models, traffic and traffic.targets
