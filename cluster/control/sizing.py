"""How many replicas each pool should have, and how many the cluster has room for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from actors.config import EngineSettings
from actors.protocol import SHARED, prefill_of
from cluster.config.tenants import Autoscale, as_range
from cluster.tenants.registry import Registry

CPUS_PER_RANK = 0.25  # only a reservation, small enough for a laptop to place a few
CPU_SHARED_REPLICAS = 2


@dataclass(frozen=True)
class Hardware:
    device: Literal["cpu", "cuda"]
    needs: Mapping[str, float]  # Ray resources per replica
    room: int  # replicas, over all pools
    nodes: int = 1

    @classmethod
    def of(cls, engine: EngineSettings, nodes: Sequence[Mapping[str, float]]) -> "Hardware":
        found: Literal["cpu", "cuda"] = "cuda" if any(node.get("GPU") for node in nodes) else "cpu"
        device = found if engine.device == "auto" else engine.device
        ranks = engine.tensor_parallel  # which are all on one node
        needs = {"CPU": CPUS_PER_RANK * ranks}
        room = [int(node.get("CPU", 0) / needs["CPU"]) for node in nodes]
        if device == "cuda":
            needs["GPU"] = engine.gpu_fraction * ranks
            per_gpu = int(1 / engine.gpu_fraction)  # A rank never spans two.
            on_gpus = [int(node.get("GPU", 0)) * per_gpu // ranks for node in nodes]
            room = list(map(min, room, on_gpus))
        return cls(device, needs, sum(room), len(nodes))

    def shortage(self, targets: Mapping[str, int]) -> str | None:
        wanted = sum(targets.values())
        if wanted <= self.room:
            return None
        needs = " and ".join(f"{amount:g} {name}" for name, amount in self.needs.items())
        return (
            f"the cluster has room for {self.room} replicas of {needs} each, "
            f"and the pools want {wanted}"
        )


def pool_ranges(registry: Registry) -> dict[str, Autoscale]:
    """The bounds of each pool that may have replicas. `shared` is left out while it is auto."""
    wanted = {
        name: t.settings.replicas for name, t in registry.tenants.items() if t.settings.enabled
    }
    ranges = {
        name: bounds for name in wanted if wanted[name] and (bounds := as_range(wanted[name])).max
    }
    shared = registry.shared.replicas
    helpers = {name: registry.tenants[name].settings.prefill_replicas for name in ranges}
    helpers[SHARED] = registry.shared.prefill_replicas
    ranges |= {prefill_of(pool): as_range(count) for pool, count in helpers.items() if count}
    return ranges if shared is None else {SHARED: as_range(shared), **ranges}


def pool_targets(
    ranges: Mapping[str, Autoscale], autoscaled: Mapping[str, int], hardware: Hardware
) -> dict[str, int]:
    targets = {
        pool: min(max(autoscaled.get(pool, 0), bounds.min), bounds.max)
        for pool, bounds in ranges.items()
    }
    spare = max(1, hardware.room - sum(targets.values()))
    return {SHARED: spare if hardware.device == "cuda" else CPU_SHARED_REPLICAS, **targets}


def allot(
    targets: Mapping[str, int], minimums: Mapping[str, int], current: Mapping[str, int], room: int
) -> dict[str, int]:
    """As much of each target as fits: minimums before growth, and each of those evenly.

    A pool keeps what it has of its minimum. Replicas that Serve can't place would slow its
    controller, and take the place of any that died.
    """
    floors = {pool: min(target, minimums.get(pool, target)) for pool, target in targets.items()}
    given = {pool: min(floor, current.get(pool, 0)) for pool, floor in floors.items()}
    for _ in range(room - sum(given.values())):
        if not (short := [pool for pool in given if given[pool] < targets[pool]]):
            break
        given[min(short, key=lambda pool: (given[pool] >= floors[pool], given[pool]))] += 1
    return given
