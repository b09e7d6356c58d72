"""Prepares a pool's caches for the requests to come: what they keep, and who holds a hot prefix."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping, Sequence

from actors.protocol import EngineRequest, parent_of
from cache.chains import Chain
from cache.keys import BlockHash
from cache.latest import Latest
from cluster.pools.fleet import Fleet, Member
from cluster.routing.protocols import Candidate
from cluster.routing.returns import Returns

LEARNING_TENANTS = 64  # The busiest few fill the caches, and each takes up to 5 MB.
HOT_REQUESTS = 6  # in flight on one replica. The `overload` filter diverts requests from 9.
SPREAD_SECONDS = 10.0  # between two copies of one prefix


class Forecaster:
    def __init__(self, fleet: Fleet, gateways: int) -> None:
        self._fleet, self._gateways = fleet, gateways
        self._active = defaultdict[str, set[str]](set)  # each pool's tenants, since `refresh`
        self._returns = Latest[tuple[str, str, str], Returns](LEARNING_TENANTS)
        self._capacity = Latest[tuple[str, str], int](16 * LEARNING_TENANTS)
        self._spread_at = Latest[BlockHash, float](1024)
        self._copying: asyncio.Task[object] | None = None

    def note(self, pool: str, tenant: str) -> None:
        self._active[pool].add(tenant)

    async def refresh(self) -> None:
        """Ask the replicas that are in use for their speed and their room."""
        active, self._active = self._active, defaultdict(set)
        await asyncio.gather(*(self._refresh(pool, [*names]) for pool, names in active.items()))

    def sooner(self, asked: EngineRequest, pool: str, cached_blocks: int, now: float) -> float:
        """By how many seconds its blocks should go before others that were used with them."""
        if not (capacity := self._capacity.get((pool, asked.tenant))):
            return 0.0
        returns = self._returns.get(name := (pool, asked.tenant, asked.generation)) or Returns()
        self._returns.put(name, returns)
        return returns.observe(parent_of(asked.id), asked.keys, cached_blocks, capacity, now)

    def spread(
        self,
        asked: EngineRequest,
        choice: Candidate,
        candidates: Sequence[Candidate],
        members: Mapping[str, Member],
        now: float,
    ) -> None:
        """If many requests there share most of this prompt, have a quiet replica pull that part."""
        holder = members[choice.id]
        if choice.requests < HOT_REQUESTS or (self._copying and not self._copying.done()):
            return
        size = holder.model.info.settings.block_size
        keys = asked.keys[: choice.held_tokens // size]
        keys = keys[: holder.inflight.shared_blocks(keys, HOT_REQUESTS)]
        if 2 * len(keys) <= len(asked.keys) or self._spread_at.get(keys[-1], 0) > now:
            return
        lacking = [each for each in candidates if 2 * each.held_tokens < len(keys) * size]
        target = min(lacking, key=lambda each: each.requests, default=choice)
        if 2 * target.requests <= choice.requests:
            self._spread_at.put(keys[-1], now + SPREAD_SECONDS)
            pull = "pull", Chain(asked.tenant, asked.generation, keys), holder.client.address
            self._copying = asyncio.create_task(self._fleet.ask([members[target.id]], *pull))

    async def _refresh(self, pool: str, tenants: list[str]) -> None:
        members = list(self._fleet.members(pool).values())
        answers = await asyncio.gather(
            *(self._fleet.ask([m], "standing", tenants) for m in members)
        )
        for member, answer in zip(members, answers, strict=True):
            for standing in answer:
                member.inflight.hear(standing)
        for tenant in tenants:  # A gateway sees a part of the traffic, and so counts on that part.
            blocks = sum(each.capacity.get(tenant, 0) for answer in answers for each in answer)
            self._capacity.put((pool, tenant), blocks // self._gateways)
