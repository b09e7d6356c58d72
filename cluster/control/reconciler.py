"""Makes Serve's applications match what is wanted: one for each pool, and the embedded Redis."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from hashlib import sha256
from pathlib import Path

from ray import serve
from ray.autoscaler.sdk import request_resources

from actors.config import EngineSettings, ModelSource
from actors.protocol import POOL_DEPLOYMENT, SHARED, model_of
from actors.replica.deployment import Replica, Surroundings
from actors.replica.names import app_of, pool_of
from cache.connection import RedisAddress
from cluster.config import Settings
from cluster.config.models import ModelSpec
from cluster.config.tenants import Autoscale
from cluster.control import embedded_redis, ray_serve
from cluster.control.hardware import Hardware, Sizes
from cluster.control.release import RELEASE
from cluster.control.scaling import Failure, Traffic, signature
from cluster.control.sizing import allot, hardware_for, model_name, pool_targets
from cluster.control.turns import Claim, Turns
from cluster.telemetry.metrics import ReplicaMetrics, SupervisorMetrics

logger = logging.getLogger("ray.serve")

NOTICE_SECONDS = 2.0  # for gateways to stop using a pool, before it is deleted
RETRY_SECONDS = 30.0
SURGE_PERCENT = 20  # rounded up
SURROUNDINGS = Surroundings(ray_serve.share_of_cores, ReplicaMetrics)

Models = Mapping[str, ModelSpec]
Pools = Mapping[str, ray_serve.Deployed]


class Reconciler:
    def __init__(self, settings: Settings, metrics: SupervisorMetrics) -> None:
        self.stopping = False  # whether Serve is deleting our own application
        self.redis_starting = not settings.redis_url  # whether Serve is starting the embedded one
        self.running: dict[str, int] = {}  # each pool's replicas, when it last looked
        self.failures: dict[str, Failure] = {}
        self.turns = Turns()
        self._settings, self._metrics = settings, metrics
        self._address = embedded_redis.redis_address(settings)
        self._app = serve.get_replica_context().app_name
        self._sources: dict[str, ModelSource] = {}  # by model, at its commit once that is known
        self._demand: list[dict[str, float]] = []
        self._nodes = 0
        self._gateways_starting = False
        self._since: dict[tuple[str, str], float] = {}

    def reconcile(
        self, models: Models, ranges: Mapping[str, Autoscale], traffic: Traffic | None
    ) -> None:
        """Blocks. `traffic` is None until Redis has been read.

        Until then `models` and `ranges` are only the config's, and must not undo run-time changes.
        """
        deployed = ray_serve.deployments()
        self.stopping = (self._app, "Supervisor") not in deployed
        if self.stopping:
            self.running = {}
            return
        gateways = deployed.get((self._app, "Gateway"))
        self._gateways_starting = bool(gateways and gateways.starting)
        self._reconcile_redis(deployed.get((embedded_redis.APP, embedded_redis.DEPLOYMENT)))
        hardware = hardware_for(models, ray_serve.nodes())
        pools = {pool: state for (app, _), state in deployed.items() if (pool := pool_of(app))}
        self.running = {pool: len(state.pids) for pool, state in pools.items()}
        self._adopt_commits(models, pools)
        self._note_failures(models, ranges, pools, hardware)
        targets = pool_targets(ranges, traffic.targets if traffic else {}, hardware, self.failures)
        if traffic:
            claims = self._claims(targets, ranges, pools, traffic, hardware)
            sizes = self.turns.allot(claims, hardware.fits, traffic.at)
        else:
            current = {pool: state.target for pool, state in pools.items()}
            sizes = allot(targets := targets | current, {}, current, hardware.fits)
        for pool in {**sizes, **pools}:
            state, target = pools.get(pool), targets.get(pool, 0)
            self._metrics.pool(pool, target, self.running.get(pool, 0), model_name(pool, models))
            if state and model_of(pool) and not traffic:
                continue
            try:
                self._reconcile_pool(pool, models, state, bool(target), sizes, hardware)
            except Exception:  # The other pools have no part in it.
                logger.exception("Couldn't bring pool %s up to date; trying again.", pool)
        self._warn_of_nodes(len(hardware.nodes))
        sound = targets | dict.fromkeys(self.failures, 0)
        demand = [] if hardware.fits(sound) else hardware.bundles(sound)
        if demand != self._demand:  # A cluster that can grow adds nodes for it.
            request_resources(bundles=demand)
            self._demand = demand

    def _claims(
        self,
        targets: Sizes,
        ranges: Mapping[str, Autoscale],
        pools: Pools,
        traffic: Traffic,
        hardware: Hardware,
    ) -> dict[str, Claim]:
        return {
            pool: Claim(
                target,
                minimum=ranges[pool].min if pool in ranges else target,
                current=pools[pool].target if pool in pools else 0,
                ready=bool(self.running.get(pool)),
                active_at=traffic.active_at.get(pool, -math.inf),
                waiting=pool in traffic.waiting,
                failed=pool in self.failures,
                unplaced=pool in pools and _is_unplaced(pool, pools[pool], hardware),
            )
            for pool, target in targets.items()
        }

    def _note_failures(
        self, models: Models, ranges: Mapping[str, Autoscale], pools: Pools, hardware: Hardware
    ) -> None:
        """One stands until a replica runs, the model changes, or the pool is turned off."""
        failures = {}
        for pool in {**self.failures, **pools}:
            spec, state = models.get(model_of(pool)), pools.get(pool)
            wanted = ranges[pool].max if pool in ranges else pool == SHARED
            if not (spec and wanted) or self.running.get(pool):
                continue
            if state and state.failed and state.stamp == self._stamp_of(spec, hardware):
                failures[pool] = Failure(signature(spec), state.trouble or "it failed to start")
            elif (known := self.failures.get(pool)) and known.signature == signature(spec):
                failures[pool] = known
        for pool in failures.keys() - self.failures.keys():
            logger.error("Pool %s can't load its model: %s", pool, failures[pool].reason)
        self.failures = failures

    def _adopt_commits(self, models: Models, pools: Pools) -> None:
        """Keep to the commit that is being served, whatever has been pushed since."""
        served = [(model_of(pool), state.source) for pool, state in pools.items()]
        known = [*self._sources.items(), *served]
        self._sources = {key: spec.source for key, spec in models.items()}
        for key, source in known:
            if source and source.commit and source == self._sources.get(key):
                self._sources[key] = source

    def _pinned_source(self, pool: str) -> ModelSource:
        key = model_of(pool)
        # A hub that doesn't answer would hold up the other pools at every retry.
        if not self._sources[key].commit and pool not in self.failures:
            try:
                self._sources[key] = self._sources[key].pinned()
            except Exception as error:  # The hub's errors share no narrower base.
                logger.warning("Each replica will look the model's commit up for itself: %s", error)
        return self._sources[key]

    def _warn_of_nodes(self, nodes: int) -> None:
        if nodes > 1 >= self._nodes:
            if not self._settings.redis_url:
                logger.error("Other nodes can't reach the embedded Redis: set redis_url.")
            files = self._settings.state_dir / "files"
            logger.warning("Files and batches need %s to be shared by all %d nodes.", files, nodes)
        self._nodes = nodes

    def _reconcile_redis(self, state: ray_serve.Deployed | None) -> None:
        app, state_dir = embedded_redis.APP, self._settings.state_dir
        if not self._settings.redis_url:
            stamp = _stamp(state_dir)
            sound = not state or not (state.failed or state.trouble)
            self.redis_starting = sound and (not state or state.starting or not state.pids)
            self._ensure(app, state, stamp, partial(embedded_redis.application, state_dir, stamp))
        elif state:
            ray_serve.delete(app)

    def _reconcile_pool(
        self,
        pool: str,
        models: Models,
        state: ray_serve.Deployed | None,
        wanted: bool,
        sizes: Sizes,
        hardware: Hardware,
    ) -> None:
        app, size = app_of(pool), sizes.get(pool, 0)
        # One that Serve has given up holds no device, and tells the next supervisor why it failed.
        unwanted = state and not size and not (wanted and state.failed and not state.pids)
        if self._has_lasted(app, "unwanted", bool(unwanted), NOTICE_SECONDS):
            ray_serve.delete(app)
        if not size:
            return
        spec = models[model_of(pool)]
        stamp = self._stamp_of(spec, hardware)

        def application() -> serve.Application:
            source, needs = self._pinned_source(pool), hardware.needs(spec.key).resources
            engine, *others = self._arguments(spec, hardware)
            # One bundle, since the replica starts its ranks as its own processes.
            group = [needs] if engine.tensor_parallel > 1 else None
            deployment = serve.deployment(Replica).options(
                placement_group_bundles=group,  # type: ignore[arg-type]  # None is no group
                num_replicas=size,
                max_constructor_retry_count=3,
                # With room to spare, a replica's successor starts before it stops.
                max_surge_percent=SURGE_PERCENT if hardware.room(spec.key, sizes) else 0,
                **ray_serve.options(
                    self._settings.drain_timeout,
                    num_cpus=needs["CPU"],
                    num_gpus=needs.get("GPU", 0),
                    stamp=stamp,
                    source=source,
                    engine=engine,
                ),
            )
            return deployment.bind(source, engine, *others, SURROUNDINGS)

        if not self._ensure(app, state, stamp, application) and state and state.target != size:
            ray_serve.scale(app, POOL_DEPLOYMENT, size)

    def _arguments(
        self, spec: ModelSpec, hardware: Hardware
    ) -> tuple[EngineSettings, RedisAddress, Path | None]:
        engine = replace(spec.engine.settings, device=hardware.device(spec.key))
        return engine, self._address, self._settings.disk_root if engine.disk_cache else None

    def _stamp_of(self, spec: ModelSpec, hardware: Hardware) -> str:
        """Nothing of another model's is in it, nor what only the gateways read of this one's."""
        arguments = self._arguments(spec, hardware)
        return _stamp(spec.source, arguments, self._address.url, self._settings.drain_timeout)

    def _ensure(
        self,
        app: str,
        state: ray_serve.Deployed | None,
        stamp: str,
        application: Callable[[], serve.Application],
    ) -> bool:
        """Deploy, which replaces every replica, only if what runs can't be adopted."""
        dead = bool(state and state.failed and not state.pids)
        retry = self._has_lasted(app, "dead", dead, RETRY_SECONDS)
        # Until their successors run, the old gateways get requests, and need the old replicas.
        if state and (state.stamp == stamp or self._gateways_starting) and not retry:
            return False
        ray_serve.deploy(app, application())
        return True

    def _has_lasted(self, app: str, condition: str, holds: bool, seconds: float) -> bool:
        since = self._since.pop((app, condition), time.monotonic())
        lasted = holds and time.monotonic() - since >= seconds
        if holds and not lasted:
            self._since[app, condition] = since
        return lasted


def _is_unplaced(pool: str, state: ray_serve.Deployed, hardware: Hardware) -> bool:
    """Whether Ray has no room for its first replica, and won't have any just by waiting."""
    if not state.unplaced or state.pids or ray_serve.is_deleting():
        return False
    # Serve says the same of a process that is slow to start. Free GPUs may be in useless pieces.
    needs = hardware.needs(model_of(pool)).resources
    return "GPU" in needs or ray_serve.free_cpus() < needs["CPU"]


def _stamp(*settings: object) -> str:
    """With the release, since Serve starts a replica from pickles that name its modules."""
    return sha256(repr((RELEASE, settings)).encode()).hexdigest()
