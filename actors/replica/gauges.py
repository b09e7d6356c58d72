"""Reads a replica's state for its metrics."""

from collections import Counter

from actors.engine.counts import Counts
from actors.engine.scheduler import Scheduler
from actors.protocol import Reading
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
    return Reading(tenants, sizes, pool.held, counts.hits, counts.preemptions)
