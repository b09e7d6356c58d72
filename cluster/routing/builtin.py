"""The plugins that come with Warmfront."""

import logging
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256

from cluster.routing.protocols import Candidate, Outcome, Request

logger = logging.getLogger("ray.serve")

UNMEASURED_HOST, UNMEASURED_DISK = 0.02, 0.05


@dataclass
class Overload:
    """Drops replicas with more than `factor` x the mean + `slack` requests in flight."""

    factor: float = 1.25
    slack: float = 8

    def keep(self, request: Request, replicas: Sequence[Candidate]) -> list[Candidate]:
        limit = self.factor * sum(r.requests for r in replicas) / len(replicas) + self.slack
        return [replica for replica in replicas if replica.requests <= limit]


@dataclass
class NewPrefill:
    """The time that the replica would take to compute or fetch what it lacks on its device.

    `host` and `disk` replace the measured costs of fetching a token.
    """

    host: float | None = None
    disk: float | None = None

    def cost(self, request: Request, replica: Candidate) -> float:
        work = request.work(replica.cached_tokens + replica.movable_tokens)
        if replica.host_tokens or replica.disk_tokens:
            host = (replica.host_cost or UNMEASURED_HOST) if self.host is None else self.host
            disk = (replica.disk_cost or UNMEASURED_DISK) if self.disk is None else self.disk
            work += host * replica.host_tokens + disk * replica.disk_tokens
        return replica.slowness * work


@dataclass
class QueuedPrefill:
    """The time that the replica has to spend on other prompts first.

    The fair scheduler lets a short prompt pass a long one, unless that has waited long enough. So
    `passing` of what longer prompts have beyond this one's length doesn't count.
    """

    passing: float = 0.75

    def cost(self, request: Request, replica: Candidate) -> float:
        passed = self.passing * (replica.passable_tokens + replica.passable_extra)
        return replica.slowness * (replica.queued_tokens + replica.queued_extra - passed)


class Eviction:
    """The tokens of its own that the tenant would lose there, as its share of the cache is full."""

    def cost(self, request: Request, replica: Candidate) -> float:
        return replica.evicted_tokens


class InFlight:
    """The requests that the replica already has."""

    def cost(self, request: Request, replica: Candidate) -> float:
        return replica.requests


class ColdAdapter:
    """1 if the replica would have to load the request's adapter."""

    def cost(self, request: Request, replica: Candidate) -> float:
        return bool(request.adapter) and not replica.has_adapter


class Cheapest:
    """The lowest cost. Ties go to the least busy, then the least recently given a cold prompt.

    A prompt is cold if under half of it is cached on the cheapest replica. For those, any cost
    within `margin`, or within `ratio` of the lowest, is a tie: otherwise a chat template's common
    head would draw every new conversation to one replica.

    A request with an affinity has its ties decided by that instead.
    """

    _REMEMBERED = 4096  # replicas come and go

    def __init__(self, margin: float = 0, ratio: float = 0) -> None:
        self._margin, self._ratio = float(margin), float(ratio)
        self._turns = 0
        self._last_turn: OrderedDict[str, int] = OrderedDict()

    def pick(self, request: Request, costs: Mapping[Candidate, float]) -> Candidate:
        cheapest = min(costs, key=costs.__getitem__)
        limit = costs[cheapest]
        if 2 * cheapest.cached_tokens < request.prompt_tokens:
            limit += max(self._margin, self._ratio * abs(limit))
        tied = [replica for replica, cost in costs.items() if cost <= limit]
        choice = min(tied, key=lambda replica: self._preference(request, replica))
        if self._takes_turn(request, choice):
            self._last_turn[choice.id] = self._turns = self._turns + 1
            self._last_turn.move_to_end(choice.id)
            if len(self._last_turn) > self._REMEMBERED:
                self._last_turn.popitem(last=False)
        return choice

    def _preference(self, request: Request, replica: Candidate) -> tuple[int, ...]:
        if request.affinity:  # the same replica from every gateway, for as long as it lives
            named = f"{request.tenant} {replica.id} {request.affinity}".encode()
            return tuple(sha256(named).digest())
        # Load first, since each gateway knows only its own turns.
        queue = round(replica.queued_tokens + replica.queued_extra)
        return queue, replica.requests, self._last_turn.get(replica.id, 0)

    def _takes_turn(self, request: Request, choice: Candidate) -> bool:
        return 2 * choice.cached_tokens < request.prompt_tokens


class InTurn(Cheapest):
    """Picks the lowest cost. Ties go to the replica least recently given any prompt."""

    def _takes_turn(self, request: Request, choice: Candidate) -> bool:
        return True

    def _preference(self, request: Request, replica: Candidate) -> tuple[int, ...]:
        return (self._last_turn.get(replica.id, 0),)


class Log:
    """Writes a line for each response."""

    def on_response(self, request: Request, outcome: Outcome) -> None:
        logger.info(
            "%s of %s, %d tokens: %s", request.id, request.tenant, request.prompt_tokens, outcome
        )


PLUGINS: dict[str, type] = {
    "overload": Overload,
    "new_prefill": NewPrefill,
    "queued_prefill": QueuedPrefill,
    "eviction": Eviction,
    "in_flight": InFlight,
    "cold_adapter": ColdAdapter,
    "cheapest": Cheapest,
    "in_turn": InTurn,
    "log": Log,
}
