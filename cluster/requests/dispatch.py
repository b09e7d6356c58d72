"""Gets one order's tokens from a replica, and from another if that one is lost."""

import logging
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from actors.messages import HEARTBEAT_SECONDS, Progress, WrongModelError
from actors.request import Order, RefusedError
from actors.settings import ModelCard
from cache.connection import Breaker
from cache.directory import Directory
from cluster.errors import RequestError, ServerError, UnavailableError
from cluster.pools.fleet import Fleet, Member, Pool
from cluster.pools.pinning import ReplicaLostError
from cluster.requests.placement import Placement
from cluster.routing.protocols import Request
from cluster.routing.router import Router

logger = logging.getLogger("ray.serve")

SILENCE_SECONDS = 4 * HEARTBEAT_SECONDS
ATTEMPTS = 3  # bounded, since the request itself may be what kills replicas


class Dispatcher:
    def __init__(self, fleet: Fleet, directory: Directory, router: Router) -> None:
        self._fleet, self._directory, self._router = fleet, directory, router
        self._breaker = Breaker()

    async def run(self, order: Order, model: ModelCard, eager: bool) -> AsyncGenerator[Progress]:
        """Messages with at least one token. Closing the generator cancels the work."""
        output: list[int] = []
        for attempt in range(ATTEMPTS):
            resumed = replace(order, id=f"{order.id}-{attempt}", output=tuple(output))
            pool, placement = await self._place(resumed, model)
            messages = pool.calls.stream(
                placement.replica, "generate", model.fingerprint, resumed, eager,
                silence=SILENCE_SECONDS,
            )  # fmt: skip
            try:
                async with aclosing(messages):
                    async for message in messages:
                        placement.record(message, pool.members())
                        if message.finish_reason == "error":
                            raise ServerError(f"replica {message.replica} failed; see its log")
                        output += message.tokens
                        if message.tokens:
                            yield message
                        if message.finish_reason:
                            return
                raise ReplicaLostError(f"replica {placement.replica} ended its stream early")
            except (ReplicaLostError, WrongModelError) as error:
                logger.warning("Request %s lost its replica: %s", order.id, error)
                placement.finish_reason = "error"
                pool.distrust(placement.replica)
            except RefusedError as error:
                placement.finish_reason = "error"
                code = "context_length_exceeded"
                raise RequestError(str(error), param="prompt", code=code) from None
            finally:
                self._router.on_response(placement.request, placement.close())
        raise UnavailableError(f"the request lost {ATTEMPTS} replicas in turn")

    async def _place(self, order: Order, model: ModelCard) -> tuple[Pool, Placement]:
        request = Request(
            order.id,
            order.tenant,
            len(order.prompt),
            order.max_tokens,
            model.block_size,
            order.keys,
        )
        members: dict[str, Member] = {}
        while not members:  # They may all leave during the lookup.
            pool = await self._fleet.wait_for_pool(order.tenant)
            if not (replicas := list(_serving(pool, model))):
                raise UnavailableError("the model was replaced during this request; try again")
            listed = await self._lookup(request, replicas)
            members = _serving(pool, model)
        # Nothing from here on awaits, so the next request of a burst sees this one.
        now = time.monotonic()
        candidates = [
            member.ledger.candidate(request, listed.get(id), now) for id, member in members.items()
        ]
        choice = self._router.on_request(request, candidates)
        return pool, Placement(order, request, choice, members[choice.id].ledger)

    async def _lookup(self, request: Request, replicas: list[str]) -> dict[str, int]:
        if not request.keys:
            return {}
        found = await self._breaker.call(
            lambda: self._directory.lookup(request.tenant, replicas, request.keys)
        )
        return found or {}


def _serving(pool: Pool, model: ModelCard) -> dict[str, Member]:
    members = pool.members().items()
    return {id: m for id, m in members if m.model.card.fingerprint == model.fingerprint}
