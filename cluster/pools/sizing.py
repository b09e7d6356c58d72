"""How many replicas each pool should have, and how many the cluster has room for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import ray

from cluster.config import EngineConfig
from cluster.tenants.registry import Registry
from cluster.tenants.settings import SHARED

CPUS_PER_REPLICA = 0.25  # only a reservation, small enough for a laptop to place a few
CPU_SHARED_REPLICAS = 2


@dataclass(frozen=True)
class Hardware:
    device: str
    needs: Mapping[str, float]  # Ray resources per replica
    room: int  # replicas, over all pools

    @classmethod
    def of(cls, engine: EngineConfig, nodes: Sequence[Mapping[str, float]]) -> "Hardware":
        device = engine.device or ("cuda" if any(node.get("GPU") for node in nodes) else "cpu")
        needs = {"CPU": CPUS_PER_REPLICA}
        room = [int(node.get("CPU", 0) / CPUS_PER_REPLICA) for node in nodes]
        if device == "cuda":
            needs["GPU"] = engine.gpu_fraction
            per_gpu = int(1 / engine.gpu_fraction)  # A replica never spans two.
            on_gpus = [int(node.get("GPU", 0)) * per_gpu for node in nodes]
            room = list(map(min, room, on_gpus))
        return cls(device, needs, sum(room))

    @classmethod
    def detect(cls, engine: EngineConfig) -> "Hardware":
        """Asks Ray, since the asking process itself sees no GPU. Blocks."""
        return cls.of(engine, [node["Resources"] for node in ray.nodes() if node["Alive"]])

    def shortage(self, targets: Mapping[str, int]) -> str | None:
        wanted = sum(targets.values())
        if wanted <= self.room:
            return None
        needs = " and ".join(f"{amount:g} {name}" for name, amount in self.needs.items())
        return (
            f"the cluster has room for {self.room} replicas of {needs} each, "
            f"and the pools want {wanted}"
        )


def pool_targets(registry: Registry, hardware: Hardware) -> dict[str, int]:
    """The shared pool, and the pool of each tenant that has one."""
    own = {
        name: tenant.settings.replicas
        for name, tenant in registry.tenants.items()
        if tenant.settings.enabled and tenant.settings.replicas
    }
    shared = registry.records[SHARED].fields.get("replicas")
    if shared is None:
        spare = max(1, hardware.room - sum(own.values()))
        shared = spare if hardware.device == "cuda" else CPU_SHARED_REPLICAS
    return {SHARED: shared, **own}
