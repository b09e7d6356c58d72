"""What each model's replicas need, and which of them fit on the cluster's nodes together."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from actors.config import EngineSettings
from actors.protocol import model_of

CPUS_PER_RANK = 0.25  # only a reservation, small enough for a laptop to place a few
_GPU = 10_000  # the parts in which Ray counts one

Node = Mapping[str, float]  # its Ray resources
Sizes = Mapping[str, int]  # replicas, by pool


class Needs(NamedTuple):
    """Of one replica, whose ranks are all on one node. The harder to place sorts later."""

    gpu_fraction: float  # for each rank, which never spans two GPUs
    ranks: int

    @property
    def resources(self) -> dict[str, float]:
        gpus = {"GPU": self.gpu_fraction * self.ranks} if self.gpu_fraction else {}
        return {"CPU": CPUS_PER_RANK * self.ranks} | gpus

    def __str__(self) -> str:
        return " and ".join(f"{amount:g} {name}" for name, amount in self.resources.items())


class _Free:
    """What is left of a node."""

    def __init__(self, node: Node) -> None:
        self._ranks = int(node.get("CPU", 0) / CPUS_PER_RANK)
        self._gpus = [_GPU] * int(node.get("GPU", 0))

    def room(self, needs: Needs) -> int:
        ranks = self._ranks
        if part := int(needs.gpu_fraction * _GPU):
            ranks = min(ranks, sum(left // part for left in self._gpus))
        return ranks // needs.ranks

    def take(self, needs: Needs, most: int) -> int:
        """Place as many replicas as fit, up to `most`. Returns how many."""
        placed = min(most, self.room(needs))
        ranks = placed * needs.ranks
        self._ranks -= ranks
        if part := int(needs.gpu_fraction * _GPU):
            for index, left in enumerate(self._gpus):
                here = min(ranks, left // part)
                self._gpus[index], ranks = left - here * part, ranks - here
        return placed


class Hardware:
    def __init__(self, nodes: Sequence[Node], engines: Mapping[str, EngineSettings]) -> None:
        """`engines` are by model. The pools of any other count for nothing."""
        self.nodes, self._engines = nodes, engines
        self._has_gpus = any(node.get("GPU") for node in nodes)

    def device(self, model: str) -> Literal["cpu", "cuda"]:
        if (chosen := self._engines[model].device) != "auto":
            return chosen
        return "cuda" if self._has_gpus else "cpu"

    def needs(self, model: str) -> Needs:
        engine, on_gpu = self._engines[model], self.device(model) == "cuda"
        return Needs(engine.gpu_fraction if on_gpu else 0, engine.tensor_parallel)

    def fits(self, sizes: Sizes) -> bool:
        return self._pack(self._kinds(sizes))[1]

    def room(self, model: str, beside: Sizes | None = None) -> int:
        """For more replicas of a model."""
        needs, kinds = self.needs(model), self._kinds(beside or {})
        room = sum(node.room(needs) for node in self._pack(kinds)[0])
        while room and not self._pack(kinds + Counter({needs: room}))[1]:
            room -= 1
        return room

    def shortage(self, targets: Sizes) -> str | None:
        if self.fits(targets):
            return None
        kinds = self._kinds(targets)
        if len(kinds) > 1:
            listed = ", ".join(f"{count} of {needs}" for needs, count in sorted(kinds.items()))
            return f"the cluster has no room for all the replicas that the pools want: {listed}"
        ((needs, wanted),) = kinds.items()
        room = sum(_Free(node).room(needs) for node in self.nodes)
        return (
            f"the cluster has room for {room} replicas of {needs} each, and the pools want {wanted}"
        )

    def bundles(self, sizes: Sizes) -> list[dict[str, float]]:
        return [needs.resources for needs in sorted(self._kinds(sizes).elements())]

    def _kinds(self, sizes: Sizes) -> Counter[Needs]:
        kinds = Counter[Needs]()
        for pool, size in sizes.items():
            if size and (model := model_of(pool)) in self._engines:
                kinds[self.needs(model)] += size
        return kinds

    def _pack(self, kinds: Mapping[Needs, int]) -> tuple[list[_Free], bool]:
        """First fit, the largest first. Returns what is left, and whether all were placed."""
        nodes, unplaced = [_Free(node) for node in self.nodes], 0
        for needs, count in sorted(kinds.items(), reverse=True):
            for node in nodes:
                count -= node.take(needs, count) if count else 0
            unplaced += count
        return nodes, not unplaced


def threads_of(ranks: int, here: float, total: float, fixed: int, automatic: int) -> int:
    """For a replica whose `threads` are auto, on a node with `here` of the `total` cores.

    Over all pools, the config gives `fixed` threads, and `automatic` ranks share what is left.
    """
    total = total or 1
    neighbours = -(-automatic * here // total)
    return max(1, int((here - fixed * here / total) * ranks // max(ranks, neighbours)))
