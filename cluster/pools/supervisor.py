"""Makes what runs match what is wanted: the config in Redis, and a Serve application per pool."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from functools import partial
from hashlib import sha256

from ray import serve
from ray.autoscaler.sdk import request_resources

from actors.pool_names import POOL_APP_PREFIX
from actors.replica import Replica
from actors.source import ModelSource
from cache.board import Board
from cache.connection import REDIS_ERRORS
from cache.stores import sweep, tenant_folders
from cluster.chores import start_chores
from cluster.config import Settings
from cluster.pools import control, embedded_redis
from cluster.pools.demand import Demand
from cluster.pools.pin_router import PinRouter
from cluster.pools.pinning import DEPLOYMENT, PinnedCalls
from cluster.pools.scaling import Scaling
from cluster.pools.sizing import Hardware, allot, pool_ranges, pool_targets
from cluster.tenants.records import Records, apply_config, shared_keys
from cluster.tenants.registry import Registry
from cluster.tenants.withdrawn import WithdrawnKeys

logger = logging.getLogger("ray.serve")

TICK_SECONDS = 0.25
SURVEY_SECONDS = 2.0
REDIS_START_SECONDS = 20.0  # after which gateways start with the config's tenants alone
NOTICE_SECONDS = 2.0  # for gateways to stop using a pool, before it is deleted
RETRY_SECONDS = 30.0


class Supervisor:
    async def __init__(self, settings: Settings, source: ModelSource) -> None:  # type: ignore[misc]
        self._settings, self._source = settings, source
        self._address = embedded_redis.redis_address(settings)
        self._redis = self._address.connect()
        prefix, self._withdrawn = self._address.prefix, WithdrawnKeys(settings)
        records = self._withdrawn.remove_from(apply_config({}, settings.declared()))
        self._registry = Registry(self._redis, prefix, records, settings.default_fields())
        self._scaling = Scaling(Board(self._redis, prefix), Demand(self._redis, prefix))
        self._has_read_redis = self._stopping = False
        self._app = serve.get_replica_context().app_name
        self._demand = 0
        self._settled = asyncio.Event()
        self._since: dict[tuple[str, str], float] = {}
        self._tasks = [asyncio.create_task(t) for t in (self._keep_tenants(), self._keep_apps())]
        self._tasks += start_chores((self._autoscale, 2 * TICK_SECONDS), (self._sweep_disk, 1))

    async def records(self) -> Records:
        """The tenants for a gateway to start with. The config's alone may hold a revoked key."""
        await self._settled.wait()
        return self._registry.records

    async def __del__(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _keep_tenants(self) -> None:
        embedded = not self._settings.redis_url
        patience = REDIS_START_SECONDS if embedded and embedded_redis.find_binary() else 0
        complain_at, away = time.monotonic() + patience, False
        while True:
            try:
                if not (self._has_read_redis and await self._registry.refresh()):
                    await self._store_tenants()
                self._withdrawn.note(self._registry.records)
                if away:
                    logger.warning("Redis is back.")
                complain_at, away = time.monotonic() + 2 * SURVEY_SECONDS, False
            except Exception as error:
                if not away and not self._stopping and time.monotonic() >= complain_at:
                    away = True
                    self._report_away(error)
            if away or self._has_read_redis:
                self._settled.set()
            await asyncio.sleep(TICK_SECONDS)

    async def _store_tenants(self) -> None:
        """Apply the config. If Redis is empty, first write back all that is known."""
        known, declared = self._registry.records, self._settings.declared()
        await self._registry.change(lambda stored: apply_config(stored or known, declared))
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
            await self._scaling.update(pool_ranges(self._registry))

    async def _sweep_disk(self) -> None:
        """Replicas purge their own slots of the disk tier. This reaches the idle ones."""
        folders = await asyncio.to_thread(tenant_folders, self._settings.disk_root)
        if folders and self._has_read_redis and await self._registry.refresh():
            tenants = self._registry.tenants.values()
            keep = {(tenant.name, tenant.generation) for tenant in tenants if tenant.settings.cache}
            await asyncio.to_thread(sweep, folders, keep)

    async def _keep_apps(self) -> None:
        while True:
            wanted = self._registry.records, self._scaling.targets
            try:
                await asyncio.to_thread(self._reconcile)
            except Exception:
                logger.exception("Couldn't bring the pools up to date; trying again.")
            for _ in range(int(SURVEY_SECONDS / TICK_SECONDS)):
                await asyncio.sleep(TICK_SECONDS)
                if (self._registry.records, self._scaling.targets) != wanted:
                    break

    def _reconcile(self) -> None:
        # Until Redis is read the targets are only the config's, and mustn't undo run-time scaling.
        autoscaled = self._scaling.targets
        deployed = control.survey()
        self._stopping = (self._app, "Supervisor") not in deployed
        if self._stopping:
            return
        self._reconcile_redis(deployed.get((embedded_redis.APP, embedded_redis.DEPLOYMENT)))
        hardware = Hardware.detect(self._settings.engine)
        ranges = pool_ranges(self._registry)
        targets = pool_targets(ranges, autoscaled or {}, hardware)
        pools = {
            app.removeprefix(POOL_APP_PREFIX): state
            for (app, _), state in deployed.items()
            if app.startswith(POOL_APP_PREFIX)
        }
        current = {pool: state.target for pool, state in pools.items()}
        minimums = {pool: bounds.min for pool, bounds in ranges.items()}
        if autoscaled is None:
            targets, minimums = targets | current, {}
        sizes = allot(targets, minimums, current, hardware.room)
        for pool in {**sizes, **pools}:
            app = POOL_APP_PREFIX + pool
            self._reconcile_pool(app, pools.get(pool), sizes.get(pool, 0), hardware)
        demand = sum(targets.values()) if hardware.shortage(targets) else 0
        if demand != self._demand:  # A cluster that can grow adds nodes for it.
            request_resources(bundles=[dict(hardware.needs)] * demand)
            self._demand = demand

    def _reconcile_redis(self, state: control.Deployed | None) -> None:
        app, state_dir = embedded_redis.APP, self._settings.state_dir
        if not self._settings.redis_url:
            self._ensure(app, state, str(state_dir), partial(embedded_redis.application, state_dir))
        elif state:
            control.delete(app)

    def _reconcile_pool(
        self, app: str, state: control.Deployed | None, target: int, hardware: Hardware
    ) -> None:
        if self._has_lasted(app, "unwanted", bool(state and not target), NOTICE_SECONDS):
            control.delete(app)
        if not target:
            return
        engine = self._settings.engine.settings(hardware.device)
        disk_root = self._settings.disk_root if engine.disk_cache else None
        arguments = self._source, engine, self._address, disk_root, PinnedCalls
        stamp = sha256(repr((arguments, self._address.url)).encode()).hexdigest()

        def application() -> serve.Application:
            cpus, gpus = hardware.needs["CPU"], hardware.needs.get("GPU", 0)
            deployment = serve.deployment(Replica).options(
                num_replicas=target,
                request_router_config={"request_router_class": PinRouter},
                max_constructor_retry_count=3,
                **control.options(num_cpus=cpus, num_gpus=gpus, stamp=stamp),
            )
            return deployment.bind(*arguments)

        if not self._ensure(app, state, stamp, application) and state and state.target != target:
            control.scale(app, DEPLOYMENT, target)

    def _ensure(
        self,
        app: str,
        state: control.Deployed | None,
        stamp: str,
        application: Callable[[], serve.Application],
    ) -> bool:
        """Deploy, which replaces every replica, only if what runs can't be adopted."""
        dead = bool(state and state.failed and not state.pids)
        retry = self._has_lasted(app, "dead", dead, RETRY_SECONDS)
        if state and state.stamp == stamp and not retry:
            return False
        control.deploy(app, application())
        return True

    def _has_lasted(self, app: str, condition: str, holds: bool, seconds: float) -> bool:
        since = self._since.pop((app, condition), time.monotonic())
        lasted = holds and time.monotonic() - since >= seconds
        if holds and not lasted:
            self._since[app, condition] = since
        return lasted
