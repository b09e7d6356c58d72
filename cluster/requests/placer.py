"""Chooses an order's replica, and the peer from which that replica could fetch more of it."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from actors.config import ModelInfo
from actors.protocol import EngineRequest, Peer, prefill_of
from cache.connection import Breaker
from cache.directory import Directory
from cache.tiers import Match
from cluster.config import RoutingConfig
from cluster.errors import UnavailableError
from cluster.pools.fleet import Fleet, Member
from cluster.requests.placement import Placement
from cluster.routing.anchors import anchors_of
from cluster.routing.protocols import Candidate, Request
from cluster.routing.roles import needs_prefill
from cluster.routing.router import Itemized, Router

LEAST_PULL_BLOCKS = 3  # Fewer, such as a chat template's head, aren't worth a call.


@dataclass(frozen=True)
class Survey:
    """Every replica that may hold the tenant's blocks, as it stands for one request."""

    request: Request
    pool: str  # that serves the tenant now
    members: Mapping[str, Member]
    listed: Mapping[str, Match]  # empty while Redis is away
    began: float  # once the pool had a replica

    def candidates(self, pool: str) -> list[Candidate]:
        now, members = time.monotonic(), self.members.items()
        return [
            member.inflight.candidate(self.request, self.listed.get(id), now)
            for id, member in members
            if member.pool.name == pool
        ]


class Placer:
    def __init__(self, fleet: Fleet, directory: Directory, routing: RoutingConfig) -> None:
        self._fleet, self._directory, self._routing = fleet, directory, routing
        self._router, self._breaker = Router(routing.profile), Breaker()

    async def survey(self, order: EngineRequest, model: ModelInfo) -> Survey:
        """Act on it without awaiting, so that the next request of a burst sees this one."""
        anchors = anchors_of(order.root, order.prompt) if order.cache_reuse else ()
        length, size = len(order.prompt), model.block_size
        request = Request(
            order.id,
            order.tenant,
            length,
            order.max_tokens,
            size,
            order.keys,
            order.affinity,
            anchors,
            order.adapter.digest if order.adapter else "",
            order.scores_prompt,
        )
        while True:
            pool = await self._fleet.wait_for_pool(order.tenant)
            began = time.monotonic()
            if all(m.model.info.fingerprint != model.fingerprint for m in pool.members().values()):
                raise UnavailableError("the model was replaced during this request; try again")
            listed = await self._lookup(request, list(self._fleet.holders(order.tenant, model)))
            members = self._fleet.holders(order.tenant, model)
            if any(member.pool is pool for member in members.values()):  # or they all just left
                return Survey(request, pool.name, members, listed, began)

    def place(self, order: EngineRequest, survey: Survey, pool: str) -> Placement:
        choice = self._router.on_request(survey.request, candidates := survey.candidates(pool))
        member, peer = survey.members[choice.id], self._peer(survey, choice, candidates)
        return Placement(order, survey.request, choice, member, peer, self._router.on_response)

    def rehearse(self, survey: Survey) -> tuple[Itemized, Candidate]:
        return self._router.rehearse(survey.request, survey.candidates(survey.pool))

    def splits(self, order: EngineRequest, survey: Survey, decoder: Placement) -> bool:
        """Whether a prefill replica should compute the prompt for `decoder`."""
        helpers = survey.candidates(prefill_of(survey.pool))
        return not order.scores_prompt and needs_prefill(
            survey.request, decoder.choice, helpers, self._routing.prefill_threshold
        )

    def _peer(self, survey: Survey, choice: Candidate, rivals: list[Candidate]) -> Peer | None:
        pools = {member.pool.name for member in survey.members.values()}
        pools.remove(survey.members[choice.id].pool.name)
        others = rivals + [each for pool in pools for each in survey.candidates(pool)]
        best = max(others, key=lambda each: (each.held_tokens, -each.requests))
        size = survey.request.block_size
        gain = (best.held_tokens - choice.held_tokens) // size
        if not self._routing.pull_from_peers or gain < LEAST_PULL_BLOCKS or best.id == choice.id:
            return None
        return Peer(survey.members[best.id].pool.name, best.id, best.held_tokens // size)

    async def _lookup(self, request: Request, replicas: list[str]) -> dict[str, Match]:
        if not request.keys:
            return {}
        found = await self._breaker.call(
            lambda: self._directory.lookup(request.tenant, replicas, request.keys)
        )
        return found or {}
