"""How many replicas a pool with a range should have. It grows quickly and shrinks slowly."""

import math
from collections import deque
from collections.abc import Collection
from statistics import mean
from typing import NamedTuple

from actors.protocol import LoadReport
from cluster.config.tenants import Autoscale

WINDOW_SECONDS = 3.0  # that load is averaged over, and must last, before it counts
SAFE_UTILIZATION = 0.6  # of the replicas that would be left
SAFE_WAIT = 0.5  # of `target_ttft`, likewise


class _Sample(NamedTuple):
    at: float
    wait: float  # each summed over the replicas
    utilization: float


class Autoscaler:
    """For one pool. The gap between the two thresholds and the delay keep it from flapping."""

    def __init__(self, target: int, now: float) -> None:
        self.target = target
        self._samples: deque[_Sample] = deque()
        self._steady_since = self._needed_at = now

    def decide(
        self, limits: Autoscale, latest: Collection[LoadReport], active: bool, now: float
    ) -> int:
        """`latest` are the ready replicas', and `active` says that the pool has callers."""
        active = active or any(report.requests for report in latest)
        if len(latest) < self.target:  # Wait for the replicas that are starting.
            self._samples.clear()
            self._steady_since = now
        wait, utilization = sum(p.wait_seconds for p in latest), sum(p.utilization for p in latest)
        self._samples.append(_Sample(now, wait, utilization))
        while self._samples[0].at < now - WINDOW_SECONDS:
            self._samples.popleft()
        demand = mean(sample.wait for sample in self._samples) / limits.target_ttft  # in replicas
        needed = max(
            demand / SAFE_WAIT,
            mean(sample.utilization for sample in self._samples) / SAFE_UTILIZATION,
        )
        needed = max(1, needed) if active else 0
        if needed > self.target - 1:
            self._needed_at = now

        target = self.target
        if active and not target:
            target = 1
        elif demand > target and now - self._steady_since >= WINDOW_SECONDS:
            target = min(math.ceil(demand), 2 * target)
        elif now - self._needed_at >= limits.scale_down_after:
            target = max(math.ceil(needed), target // 2)
        target = min(max(target, limits.min), limits.max)
        if target != self.target:
            self.target, self._steady_since, self._needed_at = target, now, now
        return target
