"""Reads a replica's state for its metrics, and for its post to the pool."""

from collections import Counter
from collections.abc import Mapping

from actors.counts import Counts
from actors.messages import Reading
from actors.request import FLEX
from actors.scheduler import Scheduler
from cache.board import Post
from cache.tiers import DEVICE, TIER_NAMES, Tiers


def read_gauges(scheduler: Scheduler, tiers: Tiers) -> Reading:
    """Call it on the engine's thread. It takes the scheduler's counts, which start again."""
    pool, counts, scheduler.counts = scheduler.pool, scheduler.counts, Counts()
    running = Counter(request.order.tenant for request in scheduler.running)
    waiting = Counter(request.order.tenant for request in scheduler.requests.values()) - running
    sizes = {TIER_NAMES[DEVICE]: (pool.total - pool.free, pool.total)}
    sizes |= {TIER_NAMES[tier.number]: (len(tier.entries), tier.total) for tier in tiers.lower}
    tenants = {
        name: (running[name], waiting[name], pool.accounts.usage(name)) for name in pool.shares
    }
    return Reading(tenants, sizes, pool.held, counts.hits, counts.pauses)


class Gauge:
    """Reads a scheduler. Call it on the engine's thread."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._last = scheduler.clock(), 0

    def read(self, remote: Mapping[str, int]) -> Post:
        scheduler, now = self._scheduler, self._scheduler.clock()
        scheduler.policy.charge_remote(remote)
        speed, total = scheduler.pacer.tokens_per_second, scheduler.computed.total()
        (then, before), self._last = self._last, (now, total)
        utilization = max(
            (total - before) / max(now - then, 1e-3) / speed,
            len(scheduler.running) / scheduler.limits.max_running,
        )
        # Flex work asks for no speed, and more replicas wouldn't hasten a request that is running.
        urgent = [
            r
            for r in scheduler.requests.values()
            if r.order.service_tier != FLEX and not r.generated
        ]
        waiting = [r for r in urgent if not r.started]
        queued = sum(len(r.tokens) - r.computed if r.computed else r.uncached for r in urgent)
        wait = max(queued / speed, now - waiting[0].arrived_at) if waiting else 0.0
        return Post(dict(scheduler.computed), len(scheduler.requests), wait, utilization)
