"""A request's standing with its tenant: its place in the queue, its reservation, and its bill."""

import asyncio
import math
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from cluster.errors import RateLimitError, RequestError
from cluster.requests.call import Call
from cluster.requests.results import Piece, Tally
from cluster.tenants.limits import Limiter, Reservation
from cluster.tenants.usage import Meter


@dataclass(eq=False)
class Ticket:
    call: Call
    tally: Tally
    begun: set[int] = field(default_factory=set)  # the choices that have a piece
    reservation: Reservation | None = None
    finished: bool = False


class Admission:
    def __init__(self, limiter: Limiter, meter: Meter, gateways: int) -> None:
        self._limiter, self._meter, self._gateways = limiter, meter, gateways
        self._open: dict[str, set[Ticket]] = defaultdict(set)
        self._queued: Counter[str] = Counter()  # choices that have no token yet
        self._seen: set[str] = set()

    @asynccontextmanager
    async def ticket(self, call: Call) -> AsyncIterator[Ticket]:
        """Covers the whole request, and settles it however it ends."""
        name, limit = call.tenant.name, call.tenant.settings.max_queued
        queued = self._queued[name]
        if queued and queued + call.choices > math.ceil(limit / self._gateways):
            message = f"tenant {name!r} is at its max_queued of {limit}"
            raise RateLimitError(message, headers=self._limiter.last_headers(call.tenant))
        ticket, refused = Ticket(call, Tally(call.options.n)), False
        self._open[name].add(ticket)
        self._seen.add(name)
        self._queued[name] += call.choices
        try:
            yield ticket
        except RequestError as error:
            error.param = call.fields.get(error.param or "", error.param)
            error.headers = call.headers | error.headers
            refused = not ticket.begun
            raise
        finally:
            self._open[name].remove(ticket)
            self._queued[name] -= call.choices - len(ticket.begun)
            tokens = ticket.tally.tokens
            if not refused:
                self._meter.count(name, call.key, tokens, finished=ticket.finished)
            await asyncio.shield(self._settle(ticket, tokens.computed))

    async def reserve(self, ticket: Ticket, tokens: int) -> None:
        call = ticket.call
        ticket.reservation = Reservation(call.id, call.tenant, tokens)
        # Shielded, so that what Redis grants to a caller who has just left is still given back.
        reserving = asyncio.ensure_future(self._limiter.reserve(ticket.reservation))
        try:
            call.headers.update(await asyncio.shield(reserving))
        except asyncio.CancelledError:
            await asyncio.gather(reserving, return_exceptions=True)
            raise

    def record(self, ticket: Ticket, piece: Piece) -> None:
        self._queued[ticket.call.tenant.name] -= piece["index"] not in ticket.begun
        ticket.begun.add(piece["index"])
        ticket.tally.add(piece)

    def take_active(self) -> set[str]:
        """The tenants that have had a request in hand since the last call."""
        active, self._seen = self._seen, {name for name, held in self._open.items() if held}
        return active

    async def _settle(self, ticket: Ticket, computed_tokens: int) -> None:
        if ticket.reservation:
            settling = self._limiter.settle(ticket.reservation, computed_tokens)
            await asyncio.gather(settling, self._meter.flush_briefly())
