"""Makes Serve's applications match what is wanted: one for each pool, and the embedded Redis."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from hashlib import sha256

from ray import serve
from ray.autoscaler.sdk import request_resources

from actors.config import ModelSource
from actors.protocol import POOL_APP_PREFIX, POOL_DEPLOYMENT
from actors.replica.deployment import Replica, Surroundings
from cluster.config import Settings
from cluster.config.tenants import Autoscale
from cluster.control import embedded_redis, ray_serve
from cluster.control.release import RELEASE
from cluster.control.sizing import Hardware, allot, pool_targets
from cluster.telemetry.metrics import ReplicaMetrics, SupervisorMetrics

logger = logging.getLogger("ray.serve")

NOTICE_SECONDS = 2.0  # for gateways to stop using a pool, before it is deleted
RETRY_SECONDS = 30.0
SURGE_PERCENT = 20  # rounded up
SURROUNDINGS = Surroundings(ray_serve.share_of_cores, ReplicaMetrics)


class Reconciler:
    def __init__(self, settings: Settings, source: ModelSource, metrics: SupervisorMetrics) -> None:
        self.stopping = False  # whether Serve is deleting our own application
        self.running: dict[str, int] = {}  # each pool's replicas, when it last looked
        self._settings, self._source, self._metrics = settings, source, metrics
        self._address = embedded_redis.redis_address(settings)
        self._app = serve.get_replica_context().app_name
        self._demand = self._nodes = 0
        self._gateways_starting = False
        self._since: dict[tuple[str, str], float] = {}

    def reconcile(
        self, ranges: Mapping[str, Autoscale], autoscaled: Mapping[str, int] | None
    ) -> None:
        """Blocks. `autoscaled` is None until Redis has been read.

        Until then `ranges` are only the config's, and so must not undo run-time scaling.
        """
        deployed = ray_serve.deployments()
        self.stopping = (self._app, "Supervisor") not in deployed
        if self.stopping:
            self.running = {}
            return
        gateways = deployed.get((self._app, "Gateway"))
        self._gateways_starting = bool(gateways and gateways.starting)
        self._reconcile_redis(deployed.get((embedded_redis.APP, embedded_redis.DEPLOYMENT)))
        hardware = ray_serve.hardware(self._settings.engine.settings)
        targets = pool_targets(ranges, autoscaled or {}, hardware)
        pools = {
            app.removeprefix(POOL_APP_PREFIX): state
            for (app, _), state in deployed.items()
            if app.startswith(POOL_APP_PREFIX)
        }
        self.running = {pool: len(state.pids) for pool, state in pools.items()}
        self._adopt_commit(pools.values())
        current = {pool: state.target for pool, state in pools.items()}
        minimums = {pool: bounds.min for pool, bounds in ranges.items()}
        if autoscaled is None:
            targets, minimums = targets | current, {}
        sizes = allot(targets, minimums, current, hardware.room)
        spare = hardware.room > sum(sizes.values())
        for pool in {**sizes, **pools}:
            app, state = POOL_APP_PREFIX + pool, pools.get(pool)
            self._reconcile_pool(app, state, sizes.get(pool, 0), hardware, spare)
            self._metrics.pool(pool, targets.get(pool, 0), len(state.pids) if state else 0)
        self._warn_of_nodes(hardware.nodes)
        demand = sum(targets.values()) if hardware.shortage(targets) else 0
        if demand != self._demand:  # A cluster that can grow adds nodes for it.
            request_resources(bundles=[dict(hardware.needs)] * demand)
            self._demand = demand

    def _adopt_commit(self, pools: Iterable[ray_serve.Deployed]) -> None:
        """Keep to the commit that is being served, whatever has been pushed since."""
        for source in (pool.source for pool in pools):
            if source and source == self._source and source.commit:
                self._source = source

    def _pinned_source(self) -> ModelSource:
        try:
            self._source = self._source if self._source.commit else self._source.pinned()
        except Exception as error:  # The hub's errors share no narrower base.
            logger.warning("Each replica will look the model's commit up for itself: %s", error)
        return self._source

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
            self._ensure(app, state, stamp, partial(embedded_redis.application, state_dir, stamp))
        elif state:
            ray_serve.delete(app)

    def _reconcile_pool(
        self,
        app: str,
        state: ray_serve.Deployed | None,
        target: int,
        hardware: Hardware,
        spare: bool,
    ) -> None:
        """With `spare` room, a replica's successor starts before it stops."""
        if self._has_lasted(app, "unwanted", bool(state and not target), NOTICE_SECONDS):
            ray_serve.delete(app)
        if not target:
            return
        engine = replace(self._settings.engine.settings, device=hardware.device)
        disk_root = self._settings.disk_root if engine.disk_cache else None
        arguments, drain = (engine, self._address, disk_root), self._settings.drain_timeout
        stamp = _stamp(self._source, arguments, self._address.url, drain)

        def application() -> serve.Application:
            cpus, gpus = hardware.needs["CPU"], hardware.needs.get("GPU", 0)
            source = self._pinned_source()
            # One bundle, since the replica starts its ranks as its own processes.
            group = [dict(hardware.needs)] if engine.tensor_parallel > 1 else None
            deployment = serve.deployment(Replica).options(
                placement_group_bundles=group,  # type: ignore[arg-type]  # None is no group
                num_replicas=target,
                max_constructor_retry_count=3,
                max_surge_percent=SURGE_PERCENT if spare else 0,
                **ray_serve.options(
                    drain, num_cpus=cpus, num_gpus=gpus, stamp=stamp, source=source
                ),
            )
            return deployment.bind(source, *arguments, SURROUNDINGS)

        if not self._ensure(app, state, stamp, application) and state and state.target != target:
            ray_serve.scale(app, POOL_DEPLOYMENT, target)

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


def _stamp(*settings: object) -> str:
    """With the release, since Serve starts a replica from pickles that name its modules."""
    return sha256(repr((RELEASE, settings)).encode()).hexdigest()
