"""What the cluster is doing, as one gateway sees it."""

import asyncio
import os
from typing import Any, TypedDict

from redis.asyncio import Redis

from actors.protocol import POOL_APP_PREFIX, POOL_DEPLOYMENT, ReplicaInfo, base_of, prefill_of
from cache.connection import REDIS_ERRORS
from cluster.config import APP_NAME, Settings
from cluster.control import embedded_redis, ray_serve
from cluster.control.sizing import Hardware
from cluster.pools.fleet import Fleet, Member

Deployments = dict[tuple[str, str], ray_serve.Deployed]


class PoolState(TypedDict):
    target: int
    ready: int
    reason: str | None  # why the pool won't reach its target just by waiting


class Status(TypedDict):
    model: str
    gateways: list[dict[str, int]]
    supervisor: dict[str, int | None]
    redis: dict[str, Any]
    pools: dict[str, dict[str, Any]]


class Inspector:
    def __init__(self, settings: Settings, fleet: Fleet, redis: Redis) -> None:
        self._settings, self._fleet, self._redis = settings, fleet, redis

    def pool(
        self, name: str, hardware: Hardware, deployments: Deployments | None = None
    ) -> PoolState:
        target, ready = self._fleet.targets.get(name, 0), len(self._fleet.members(name))
        deployed = (deployments or {}).get((POOL_APP_PREFIX + name, POOL_DEPLOYMENT))
        reason = hardware.shortage(self._fleet.targets) or (deployed.trouble if deployed else None)
        stalled = ready < target or (deployed and deployed.failed)  # Old replicas may still serve.
        return PoolState(target=target, ready=ready, reason=reason if stalled else None)

    async def status(self, hardware: Hardware) -> Status:
        deployments = await asyncio.to_thread(ray_serve.deployments)
        names = [name for name in self._fleet.targets if name == base_of(name)]
        redis, replicas = await asyncio.gather(
            self._redis_status(deployments), asyncio.gather(*map(self._replicas, names))
        )
        pids = {name: state.pids for (app, name), state in deployments.items() if app == APP_NAME}
        return Status(
            model=self._settings.model_names[0],
            gateways=[{"pid": pid} for pid in pids.get("Gateway") or [os.getpid()]],
            supervisor={"pid": next(iter(pids.get("Supervisor", [])), None)},
            redis=redis,
            pools={
                name: {
                    **self.pool(name, hardware, deployments),
                    "prefill": self.pool(prefill_of(name), hardware, deployments),
                    "replicas": listed,
                }
                for name, listed in zip(names, replicas, strict=True)
            },
        )

    async def _replicas(self, pool: str) -> list[dict[str, Any]]:
        members = self._fleet.members(pool) | self._fleet.members(prefill_of(pool))
        infos = {info.id: info for info in await self._fleet.ask(members.values(), "describe")}
        return [self._replica(infos[id], member) for id, member in members.items() if id in infos]

    def _replica(self, info: ReplicaInfo, member: Member) -> dict[str, Any]:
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
            "settings": self._settings.engine.explained(settings),
        }

    async def _redis_status(self, deployments: Deployments) -> dict[str, Any]:
        status = {"connected": False, "pid": None, "embedded": not self._settings.redis_url}
        try:
            async with asyncio.timeout(1):
                info = await self._redis.info("server")
        except REDIS_ERRORS as error:
            deployed = deployments.get((embedded_redis.APP, embedded_redis.DEPLOYMENT))
            reason = (deployed and deployed.trouble) or str(error) or "no answer within 1 s"
            return status | {"reason": reason}
        return status | {"connected": True, "pid": info.get("process_id")}
