"""From one run to the replicas and the cache that its load needs."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import NamedTuple

import numpy as np

from cluster.bench.client import PROBE_STREAMS, Answer, Probes
from cluster.bench.loads import BLOCK, Load
from cluster.bench.simulator import Machine, Simulator

MOST_REPLICAS = 256
_CACHE_STEP = 2**0.5
_CORRECTIONS = [2 ** (step / 64) for step in range(-128, 129)]


class Figures(NamedTuple):
    p50: float  # seconds to the first token
    p90: float
    cached: float  # the share of prompt tokens

    @classmethod
    def of(cls, answers: Sequence[Answer]) -> "Figures":
        p50, p90 = np.percentile([each.first_token for each in answers], [50, 90]).tolist()
        cached = sum(each.cached_tokens for each in answers)
        return cls(p50, p90, cached / sum(each.prompt_tokens for each in answers))


class Need(NamedTuple):
    replicas: int
    cache_tokens: int  # on each


def machine_of(probes: Probes, sizes: Machine, step_limit: float) -> Machine:
    """`sizes` with the costs that the probes show. A step of prefill is at most so many seconds."""
    (_, least), (short, _), (long, longest) = sorted(probes.prefill.items())
    row = max(0, probes.batched_token - probes.lone_token) / (PROBE_STREAMS - 1)
    step = max(probes.lone_token - row, 0)
    tokens = int(min(sizes.step_tokens, max(BLOCK, long * step_limit / longest)))

    def each(length: int) -> float:
        spent = probes.prefill[length] - least - (length - 1) // tokens * step
        return max(spent, 0.1 * probes.prefill[length]) / length

    # A prompt's mean cost for a token grows in a line, from that of its first token.
    growth = min(max(0, each(long) - each(short)) / (long - short), 0.9 * each(long) / long)
    first = each(long) - growth * long
    return replace(
        sizes,
        step_tokens=tokens,
        step_seconds=step,
        tokens_per_second=1 / first,
        double_cost_context=first / growth / 2 if growth else math.inf,
        seconds_per_output=None,
        row_seconds=row,
        context_seconds=max(0, probes.deep_token - probes.lone_token) / long,
        latency=probes.latency,
    )


def fitted(machine: Machine, replicas: int, load: Load, answers: Sequence[Answer]) -> Machine:
    """Made slower or faster, until it gives the run's mean first token."""

    def slowed(factor: float) -> Machine:
        return replace(
            machine,
            tokens_per_second=machine.tokens_per_second / factor,
            step_seconds=machine.step_seconds * factor,
            row_seconds=machine.row_seconds * factor,
            context_seconds=machine.context_seconds * factor,
        )

    def mean(factor: float) -> float:
        return fmean(
            a.first_token for a in Simulator("warmest", replicas, slowed(factor)).run(load)
        )

    measured = fmean(each.first_token for each in answers)
    return slowed(_CORRECTIONS[bisect_left(_CORRECTIONS[:-1], measured, key=mean)])


@dataclass
class Sizer:
    machine: Machine
    load: Load  # a long one, since a short one can end before a queue has grown
    target: float  # for the first token's p90
    tick: Callable[[], object] = lambda: None
    _tried: dict[tuple[int, int], tuple[Figures, int]] = field(default_factory=dict)

    def predict(self, replicas: int, blocks: int = 0) -> Figures:
        return self._simulate(replicas, blocks or self.machine.blocks)[0]

    def need(self, most_blocks: int) -> Need | None:
        """The fewest replicas with caches of up to this size, and then the smallest cache."""
        high, before = 1, math.inf
        while (p90 := self.predict(high, most_blocks).p90) > self.target:
            if high == MOST_REPLICAS or p90 > 0.99 * before:
                return None
            high, before = 2 * high, p90
        replicas = _least(range(high // 2 + 1, high + 1), lambda n: self._meets(n, most_blocks))
        sizes, least = [most_blocks], max(len(call.ids) for call in self.load) + 1
        while sizes[0] > least:
            sizes.insert(0, max(least, int(sizes[0] / _CACHE_STEP)))
        blocks = _least(sizes, lambda blocks: self._meets(replicas, blocks))
        outputs = self._simulate(replicas, blocks)[1]
        return Need(replicas, blocks * BLOCK * self.machine.scale + outputs)

    def _meets(self, replicas: int, blocks: int) -> bool:
        return self.predict(replicas, blocks).p90 <= self.target

    def _simulate(self, replicas: int, blocks: int) -> tuple[Figures, int]:
        if (replicas, blocks) not in self._tried:
            simulator = Simulator("warmest", replicas, replace(self.machine, blocks=blocks))
            self._tried[replicas, blocks] = (
                Figures.of(simulator.run(self.load)),
                simulator.peak_output,
            )
            self.tick()
        return self._tried[replicas, blocks]


def _least(sizes: Sequence[int], enough: Callable[[int], bool]) -> int:
    """The last is known to be enough."""
    return sizes[bisect_left(sizes[:-1], True, key=enough)]
