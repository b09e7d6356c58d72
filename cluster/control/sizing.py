"""How many replicas each pool should have, and how many of those it can be given."""

from collections.abc import Callable, Collection, Mapping, Sequence

from actors.protocol import SHARED, model_of, pool_name, prefill_of
from cluster.config.models import ModelSpec
from cluster.config.tenants import Autoscale, as_range
from cluster.control.hardware import Hardware, Node, Sizes
from cluster.tenants.registry import Registry

CPU_SHARED_REPLICAS = 2


def hardware_for(models: Mapping[str, ModelSpec], nodes: Sequence[Node]) -> Hardware:
    return Hardware(nodes, {key: spec.engine.settings for key, spec in models.items()})


def model_name(pool: str, models: Mapping[str, ModelSpec]) -> str:
    """Also of a pool that outlasts its model."""
    return model_of(pool) or models[""].name


def pool_ranges(registry: Registry) -> dict[str, Autoscale]:
    """The bounds of every model's pools. The default's `shared` is left out while it is auto."""
    ranges: dict[str, Autoscale] = {}

    def add(pool: str, replicas: int | Autoscale | None, prefill_replicas: int) -> None:
        if replicas is not None:
            ranges[pool] = as_range(replicas)
        if prefill_replicas:
            ranges[prefill_of(pool)] = as_range(prefill_replicas)

    tenants = {name: t.settings for name, t in registry.tenants.items() if t.settings.enabled}
    for key, spec in registry.models.items():
        add(pool_name(key, SHARED), spec.replicas, spec.prefill_replicas)
    for name, terms in tenants.items():
        for key in "", *terms.models:
            if key in registry.models and terms.has_pool(key):
                own = terms.of_model(key)
                add(pool_name(key, name), own.replicas, own.prefill_replicas)
    return ranges


def pool_targets(
    ranges: Mapping[str, Autoscale],
    autoscaled: Sizes,
    hardware: Hardware,
    failed: Collection[str] = (),
) -> dict[str, int]:
    """On GPUs, an auto `shared` takes what is left, and what other models have `failed` to use."""
    targets = {
        pool: min(max(autoscaled.get(pool, 0), bounds.min), bounds.max)
        for pool, bounds in ranges.items()
    }
    auto = CPU_SHARED_REPLICAS
    if SHARED not in targets and hardware.device("") == "cuda":
        others = {pool: n for pool, n in targets.items() if not (model_of(pool) and pool in failed)}
        auto = max(1, hardware.room("", others))
    return {SHARED: auto, **targets}


def allot(
    targets: Sizes, minimums: Sizes, current: Sizes, fits: Callable[[Sizes], bool]
) -> dict[str, int]:
    """As much of each target as fits: minimums before growth, and each of those evenly.

    A pool keeps what it has of its minimum. Replicas that Serve can't place would slow its
    controller, and take the place of any that died.
    """
    if fits(targets):
        return dict(targets)
    floors = {pool: min(target, minimums.get(pool, target)) for pool, target in targets.items()}
    given = {pool: min(floor, current.get(pool, 0)) for pool, floor in floors.items()}
    short = [pool for pool in given if given[pool] < targets[pool]]
    while short:
        pool = min(short, key=lambda pool: (given[pool] >= floors[pool], given[pool]))
        placed = fits(given | {pool: given[pool] + 1})
        given[pool] += placed
        if not placed or given[pool] == targets[pool]:
            short.remove(pool)
    return given
