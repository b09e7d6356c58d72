"""Gets one order's tokens from a replica, and from another if that one is lost."""

import logging
import math
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from actors.messages import HEARTBEAT_SECONDS, Progress, WrongReplicaError
from actors.request import Order, RefusedError
from actors.settings import ModelCard
from cache.connection import Breaker
from cache.directory import Directory
from cluster.errors import RateLimitError, RequestError, ServerError, UnavailableError
from cluster.pools.fleet import Fleet, Member, Pool
from cluster.pools.pinning import ReplicaLostError
from cluster.requests.placement import Placement
from cluster.routing.protocols import Candidate, Request
from cluster.routing.router import Router
from cluster.text.output import Output

logger = logging.getLogger("ray.serve")

SILENCE_SECONDS = 4 * HEARTBEAT_SECONDS
ATTEMPTS = 3  # bounded, since the request itself may be what kills replicas


class Dispatcher:
    def __init__(self, fleet: Fleet, directory: Directory, router: Router) -> None:
        self._fleet, self._directory, self._router = fleet, directory, router
        self._breaker = Breaker()

    async def run(
        self, order: Order, model: ModelCard, output: Output, eager: bool
    ) -> AsyncGenerator[tuple[str, Progress]]:
        """Messages with at least one token, and their text. Closing this cancels the work."""
        tokens: list[int] = []
        for attempt in range(ATTEMPTS):
            resumed = replace(order, id=f"{order.id}-{attempt}")
            if tokens:
                resumed = replace(resumed, output=tuple(tokens), queue_seconds=math.inf)
            pool, placement = await self._place(resumed, model)
            arguments = model.fingerprint, resumed, eager
            messages = pool.calls.stream(
                placement.replica, "generate", *arguments, silence=SILENCE_SECONDS
            )
            try:
                async with aclosing(messages):
                    async for received in messages:
                        _raise_if_failed(received, order)
                        text, kept, reason = output.write(received.tokens, received.finish_reason)
                        message = received._replace(tokens=kept, finish_reason=reason)
                        placement.record(message, pool.members())
                        tokens += kept
                        if kept:
                            yield text, message
                        if reason:
                            return
                raise ReplicaLostError(f"replica {placement.replica} ended its stream early")
            except (ReplicaLostError, WrongReplicaError, RefusedError) as error:
                logger.warning("Request %s lost its replica: %s", order.id, error)
                placement.finish_reason = "error"
                pool.distrust(placement.replica)
            except RequestError:
                placement.finish_reason = "error"
                raise
            finally:
                self._router.on_response(placement.request, placement.close())
        raise UnavailableError(f"the request lost {ATTEMPTS} replicas in turn")

    async def uncached(self, order: Order, model: ModelCard) -> int:
        """The prompt tokens that the warmest replica would have to compute."""
        _, candidates = await self._survey(_request(order, model), model)
        return len(order.prompt) - max(candidate.cached_tokens for candidate in candidates)

    async def _place(self, order: Order, model: ModelCard) -> tuple[Pool, Placement]:
        request = _request(order, model)
        pool, candidates = await self._survey(request, model)
        # Nothing awaits between reading the ledgers and writing one, so a burst sees itself.
        choice = self._router.on_request(request, list(candidates))
        return pool, Placement(order, request, choice, candidates[choice].ledger)

    async def _survey(
        self, request: Request, model: ModelCard
    ) -> tuple[Pool, dict[Candidate, Member]]:
        members: dict[str, Member] = {}
        while not members:  # They may all leave during the lookup.
            pool = await self._fleet.wait_for_pool(request.tenant)
            if not (replicas := list(_serving(pool, model))):
                raise UnavailableError("the model was replaced during this request; try again")
            listed = await self._lookup(request, replicas)
            members = _serving(pool, model)
        now = time.monotonic()
        return pool, {
            m.ledger.candidate(request, listed.get(id), now): m for id, m in members.items()
        }

    async def _lookup(self, request: Request, replicas: list[str]) -> dict[str, int]:
        if not request.keys:
            return {}
        found = await self._breaker.call(
            lambda: self._directory.lookup(request.tenant, replicas, request.keys)
        )
        return found or {}


def _raise_if_failed(message: Progress, order: Order) -> None:
    if message.finish_reason == "error":
        raise ServerError(f"replica {message.replica} failed; see its log")
    if message.finish_reason == "expired":
        raise RateLimitError(
            f"the request waited out its queue_timeout of {order.queue_seconds:g} s"
        )


def _request(order: Order, model: ModelCard) -> Request:
    length = len(order.prompt)
    return Request(order.id, order.tenant, length, order.max_tokens, model.block_size, order.keys)


def _serving(pool: Pool, model: ModelCard) -> dict[str, Member]:
    members = pool.members().items()
    return {id: m for id, m in members if m.model.card.fingerprint == model.fingerprint}
