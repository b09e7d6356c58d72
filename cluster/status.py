"""What the cluster is doing, as one gateway sees it."""

import asyncio
import os
from typing import Any, TypedDict

from redis.asyncio import Redis

from actors.protocol import POOL_DEPLOYMENT, ReplicaInfo, base_of, model_of, prefill_of
from actors.replica.names import app_of
from cache.connection import REDIS_ERRORS, examine
from cluster.config import APP_NAME
from cluster.config.models import ModelSpec
from cluster.control import embedded_redis, ray_serve
from cluster.control.release import VERSION
from cluster.control.targets import Targets
from cluster.pools.fleet import Fleet, Member
from cluster.tenants.registry import Registry

Deployments = dict[tuple[str, str], ray_serve.Deployed]


class PoolState(TypedDict):
    target: int
    ready: int
    reason: str | None  # why the pool won't reach its target just by waiting


class Status(TypedDict):
    model: str
    version: str
    gateways: list[dict[str, int]]
    supervisor: dict[str, int | None]
    redis: dict[str, Any]
    pools: dict[str, dict[str, Any]]


class Inspector:
    def __init__(
        self,
        registry: Registry,
        fleet: Fleet,
        redis: Redis,
        prefix: str,
        targets: Targets,
        *,
        embedded: bool,
    ) -> None:
        self._registry, self._fleet, self._redis = registry, fleet, redis
        self._prefix, self._targets, self._embedded = prefix, targets, embedded

    def pool(self, name: str, deployments: Deployments | None = None) -> PoolState:
        target, ready = self._fleet.targets.get(name, 0), len(self._fleet.members(name))
        deployed = (deployments or {}).get((app_of(name), POOL_DEPLOYMENT))
        reason = None if ready else self._targets.failures().get(name)
        if not reason and deployed and deployed.failed:  # Old replicas may still serve.
            reason = deployed.trouble
        if not reason and ready < target:
            reason = deployed.trouble if deployed else None
            if not deployed or deployed.target < target or deployed.unplaced:
                reason = self._targets.shortage(self._fleet.targets) or reason
        return PoolState(target=target, ready=ready, reason=reason)

    async def status(self) -> Status:
        deployments = await asyncio.to_thread(ray_serve.deployments)
        models = self._registry.models
        names = [n for n in self._fleet.targets if n == base_of(n) and model_of(n) in models]
        redis, replicas = await asyncio.gather(
            self._redis_status(deployments),
            asyncio.gather(*(self._replicas(name, models[model_of(name)]) for name in names)),
        )
        pids = {name: state.pids for (app, name), state in deployments.items() if app == APP_NAME}
        return Status(
            model=models[""].name,
            version=VERSION,
            gateways=[{"pid": pid} for pid in pids.get("Gateway") or [os.getpid()]],
            supervisor={"pid": next(iter(pids.get("Supervisor", [])), None)},
            redis=redis,
            pools={
                name: {
                    "model": models[model_of(name)].name,
                    **self.pool(name, deployments),
                    "prefill": self.pool(prefill_of(name), deployments),
                    "replicas": listed,
                }
                for name, listed in zip(names, replicas, strict=True)
            },
        )

    async def _replicas(self, pool: str, spec: ModelSpec) -> list[dict[str, Any]]:
        members = self._fleet.members(pool) | self._fleet.members(prefill_of(pool))
        infos = {info.id: info for info in await self._fleet.ask(members.values(), "describe")}
        return [
            self._replica(infos[id], member, spec) for id, member in members.items() if id in infos
        ]

    def _replica(self, info: ReplicaInfo, member: Member, spec: ModelSpec) -> dict[str, Any]:
        settings, load, pool = info.model.settings, info.load, member.pool.name
        split = "decode" if self._fleet.targets.get(prefill_of(pool)) else "both"
        return {
            "id": info.id,
            "role": split if pool == base_of(pool) else "prefill",
            "node": info.node,
            "pid": info.pid,
            "engine_pid": info.engine_pid,
            "rank_pids": info.rank_pids,
            "running": load.running,
            "waiting": load.waiting,
            "routed": member.inflight.requests,
            "blocks": {
                "total": settings.kv_blocks,
                "held": load.held_blocks,
                "cached": load.cached_blocks,
            },
            "tiers": info.tiers,
            "adapters": {"total": settings.max_adapters, "loaded": info.adapters},
            "settings": spec.engine.explained(settings),
        }

    async def _redis_status(self, deployments: Deployments) -> dict[str, Any]:
        status = {"connected": False, "writable": False, "pid": None, "embedded": self._embedded}
        try:
            async with asyncio.timeout(1):
                found = await examine(self._redis, self._prefix)
        except REDIS_ERRORS as error:
            deployed = deployments.get((embedded_redis.APP, embedded_redis.DEPLOYMENT))
            reason = (deployed and deployed.trouble) or str(error) or "no answer within 1 s"
            return status | {"reason": reason}
        return status | {"connected": True, **found}
