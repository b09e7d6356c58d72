"""Chooses an engine request's replica, and keeps the router's books while it is there."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

from actors.config import ModelInfo
from actors.protocol import EngineError, EngineOutput, EngineRequest, Peer, prefill_of
from actors.timing import Timing
from cache.connection import Breaker
from cache.directory import Directory
from cache.keys import block_keys
from cache.tiers import Match
from cluster.config import RoutingConfig
from cluster.errors import UnavailableError
from cluster.pools.fleet import Fleet, Member
from cluster.requests.forecast import Forecaster
from cluster.routing.anchors import anchors_of
from cluster.routing.inflight import usual_prefill
from cluster.routing.protocols import Candidate, Outcome, Request
from cluster.routing.router import Router, needs_prefill

LEAST_PULL_BLOCKS = 3  # Fewer, such as a chat template's head, aren't worth a call.

# From an output to the tokens of it that are kept, and the reason to end there, if any.
Take = Callable[[EngineOutput], tuple[Sequence[int], str | None]]


@dataclass(frozen=True)
class Survey:
    """Every replica that may hold the tenant's blocks, as it stands for one request."""

    routed: Request
    pool: str  # that serves the tenant now
    members: Mapping[str, Member]
    listed: Mapping[str, Match]  # empty while Redis is away
    began: float  # once the pool had a replica

    def candidates(self, pool: str) -> list[Candidate]:
        trackers = {id: m.inflight for id, m in self.members.items() if m.pool.name == pool}
        now, usual = time.monotonic(), usual_prefill(trackers.values())
        return [
            t.candidate(self.routed, self.listed.get(id), now, usual) for id, t in trackers.items()
        ]


class Placer:
    def __init__(
        self, fleet: Fleet, directory: Directory, routing: RoutingConfig, gateways: int = 1
    ) -> None:
        self.fleet, self._directory, self._routing = fleet, directory, routing
        self.router, self._breaker = Router(routing.profile), Breaker()
        self.forecaster = Forecaster(fleet, gateways)

    async def survey(
        self, asked: EngineRequest, model: ModelInfo, key: str = "", *, exact: bool = True
    ) -> Survey:
        """Act on it without awaiting, so that the next request of a burst sees this one.

        `key` is the model's in the catalog.
        Unless it must be `exact`, the directory isn't asked when there is no choice of replica.
        """
        anchors = anchors_of(asked.root, asked.prompt) if asked.cache_reuse else ()
        sizes = len(asked.prompt), asked.max_tokens, model.settings.block_size
        hints = asked.affinity, anchors, asked.adapter.digest if asked.adapter else ""
        costs = asked.scores_prompt, model.double_cost_context
        routed = Request(asked.id, asked.tenant, *sizes, asked.keys, *hints, *costs)
        while True:
            pool = await self.fleet.wait_for_pool(asked.tenant, key)
            began = time.monotonic()
            if all(m.model.info.fingerprint != model.fingerprint for m in pool.members().values()):
                raise UnavailableError("the model was replaced during this request; try again")
            ids = list(self.fleet.holders(asked.tenant, model, key))
            listed = await self._lookup(routed, ids, model) if exact or ids[1:] else {}
            if whole := asked.encoder_tokens:  # A part of an encoder's input can't be resumed.
                listed = {
                    id: m for id, m in listed.items() if m.blocks * routed.block_size >= whole
                }
            members = self.fleet.holders(asked.tenant, model, key)
            if any(member.pool is pool for member in members.values()):  # or they all just left
                return Survey(routed, pool.name, members, listed, began)

    def place(self, asked: EngineRequest, survey: Survey, pool: str) -> "Placement":
        choice = self.router.on_request(survey.routed, candidates := survey.candidates(pool))
        asked.peer = self._peer(survey, choice, candidates)
        asked.seen_blocks = max(each.seen_tokens for each in candidates) // survey.routed.block_size
        self._look_ahead(asked, survey, choice, candidates)
        return Placement(asked, survey.routed, choice, survey.members[choice.id], self.router)

    async def uncached(self, asked: EngineRequest, model: ModelInfo, key: str = "") -> int:
        """The prompt tokens that the warmest replica would have to compute."""
        survey = await self.survey(asked, model, key)
        return len(asked.prompt) - max(c.cached_tokens for c in survey.candidates(survey.pool))

    def splits(self, survey: Survey, decoder: "Placement") -> bool:
        """Whether a prefill replica should compute the prompt for `decoder`."""
        helpers, least = survey.candidates(prefill_of(survey.pool)), self._routing.prefill_threshold
        routed = survey.routed
        return not routed.recomputes and needs_prefill(routed, decoder.choice, helpers, least)

    def _look_ahead(
        self, asked: EngineRequest, survey: Survey, choice: Candidate, rivals: list[Candidate]
    ) -> None:
        member, now = survey.members[choice.id], time.monotonic()
        self.forecaster.note(pool := member.pool.name, asked.tenant)
        if pool != survey.pool or asked.encoder_tokens:
            return
        if self._routing.eviction == "learned" and not asked.keep_seconds:
            cached = max(each.cached_tokens for each in rivals) // survey.routed.block_size
            asked.keep_seconds = -self.forecaster.sooner(asked, pool, cached, now)
        # Without its checkpoints, a copy of the chain couldn't be resumed.
        if self._routing.pull_from_peers and not member.model.info.cache.branches:
            self.forecaster.spread(asked, choice, rivals, survey.members, now)

    def _peer(self, survey: Survey, choice: Candidate, rivals: list[Candidate]) -> Peer | None:
        pools = {member.pool.name for member in survey.members.values()}
        pools.remove(survey.members[choice.id].pool.name)
        others = rivals + [each for pool in pools for each in survey.candidates(pool)]
        best = max(others, key=lambda each: (each.held_tokens, -each.requests))
        size = survey.routed.block_size
        gain = (best.held_tokens - choice.held_tokens) // size
        if not self._routing.pull_from_peers or gain < LEAST_PULL_BLOCKS or best.id == choice.id:
            return None
        return Peer(survey.members[best.id].client.address, best.held_tokens // size)

    async def _lookup(
        self, routed: Request, replicas: list[str], model: ModelInfo
    ) -> dict[str, Match]:
        keys = routed.keys
        if branches := model.cache.branches:  # A checkpoint after its last token is of no use.
            keys = keys[: (routed.prompt_tokens - 1) // routed.block_size]
        lookup = partial(self._directory.lookup, routed.tenant, replicas, keys, branches)
        return (await self._breaker.call(lookup) if keys else None) or {}


class Placement:
    """One stay on one replica. It counts as load from when it is made until its `with` ends."""

    def __init__(
        self, asked: EngineRequest, routed: Request, choice: Candidate, on: Member, router: Router
    ) -> None:
        self.request, self.choice, self.replica = asked, choice, choice.id
        self.to_blame = False  # whether the replica was lost, and the request could be why
        self._routed, self._member, self._router = routed, on, router
        self._tokens, self._last, self._began = list[int](), EngineOutput(""), time.monotonic()
        self._finish_reason: str | None = None
        self._first_token_after: float | None = None
        self.timing = Timing(began=self._began)
        on.inflight.open(routed, routed.prompt_tokens - choice.cached_tokens, self._began)
        if routed.adapter:
            on.inflight.note_adapters({routed.adapter: time.time()})

    def as_peer(self) -> Peer:
        """For a replica that is to fetch the prompt, once this one has computed it."""
        asked, size, spec = self.request, self._routed.block_size, self._member.model.info.cache
        checkpoint = max(
            spec.prompt_blocks(len(asked.prompt), size), self._last.cached_tokens // size
        )
        return Peer(self._member.client.address, checkpoint, prefilled=True)

    def prefilled(self) -> None:
        self._member.inflight.prefilled(self._routed, time.monotonic())

    async def run(self, count: Callable[[EngineOutput], None], take: Take) -> EngineError | None:
        """Pass every output to `count`, and those without an error to `take`, until the end."""
        client, pool, ended = self._member.client, self._member.pool, asyncio.Future[None]()
        # A suspect is sent a receipt, so that a replica which was already dead isn't its fault.
        suspicious, wanted = not self.request.suspect, True

        def on_output(output: EngineOutput) -> None:
            nonlocal suspicious
            if ended.done():
                return
            try:
                count(output)
                self._last = output
                if output.timing:
                    self.timing = output.timing._replace(began=time.monotonic())
                if not output.error and wanted:
                    suspicious = pool.trusts(self.replica)  # and so isn't just draining
                    self._record(*take(output))
                if self._finish_reason or output.finish_reason:
                    ended.set_result(None)
            except Exception as error:
                ended.set_exception(error)

        self.timing = Timing(began=time.monotonic())
        client.add(self.request, on_output)
        try:
            await asyncio.shield(ended)
        finally:
            wanted = False
            if not self._last.finish_reason:
                client.abort(self.request.id)
            if not ended.done() and not self._tokens:  # to hear how much of the prompt it computed
                await ended
        if (error := self._last.error) and error.scope == "replica":
            self.to_blame = error.code == "failed" or (error.code == "lost" and suspicious)
            pool.distrust(self.replica)
        return error

    def _record(self, tokens: Sequence[int], finish_reason: str | None) -> None:
        if (tokens or finish_reason) and self._first_token_after is None:
            self._first_token_after = time.monotonic() - self._began
            self.prefilled()
        self._tokens += tokens
        self._finish_reason = finish_reason

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        asked, size, now, keys = self.request, self._routed.block_size, time.monotonic(), []
        if self._first_token_after is not None:  # The next turn starts with the output, too.
            parent, hashed = (asked.keys or [asked.root])[-1], len(asked.keys) * size
            rest = [*asked.prompt[hashed:], *asked.output, *self._tokens][:-1]
            keys = asked.keys + block_keys(parent, rest, size, asked.images, hashed)
        self._member.inflight.close(self._routed, keys, now)
        failed = self._last.error or isinstance(error, Exception)
        reason = self._finish_reason or ("error" if failed else "cancelled")
        counts = self._last.cached_tokens, len(self._tokens)
        outcome = Outcome(self.replica, reason, *counts, self._first_token_after, now - self._began)
        self._router.on_response(self._routed, outcome)
