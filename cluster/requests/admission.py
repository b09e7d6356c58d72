"""A request's standing with its tenant: its place in the queue, its reservation, and its bill."""

import asyncio
import math
import time
import uuid
from collections import defaultdict, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from cluster.config.tenants import ServiceTier
from cluster.errors import RateLimitError, RequestError
from cluster.protocol.results import CompletionDelta, Tally
from cluster.requests.request import SERVICE_TIERS, GenerationRequest
from cluster.telemetry.observer import Observer
from cluster.telemetry.summary import Summary
from cluster.tenants.limits import Limiter, Reservation
from cluster.tenants.records import Tenant
from cluster.tenants.usage import Meter

SAMPLES = 16  # gaps. Until there are as many, the missing ones count as 0.

LEFT = 499  # the status that proxies log when the caller has gone
WAIT_MARGIN = 0.8  # of `queue_timeout`, so that a request which is let in seldom expires


class Backlog:
    """One tenant's choices of one service tier that have no token yet."""

    def __init__(self) -> None:
        self.queued = 0
        self._gaps: deque[float] = deque(maxlen=4 * SAMPLES)  # between two starts
        self._last_start = -math.inf

    def start(self, arrived: float, now: float) -> None:
        if arrived <= self._last_start:  # Otherwise the gap tells of arrivals, and not of capacity.
            self._gaps.append(now - self._last_start)
        self._last_start = now
        self.leave(1)

    def leave(self, choices: int) -> None:
        self.queued -= choices
        if not self.queued:  # The next burst may be of other prompts.
            self._gaps.clear()

    def wait(self) -> float:
        """Seconds, at the pace of the latest starts."""
        return self.queued * sum(self._gaps) / max(len(self._gaps), SAMPLES)


@dataclass(eq=False)
class Ticket:
    call: GenerationRequest
    tally: Tally
    backlog: Backlog
    began: float = field(default_factory=time.monotonic)
    begun: dict[int, float] = field(default_factory=dict)  # choices, and their last piece's time
    reservation: Reservation | None = None
    finished: bool = False


class Admission:
    def __init__(self, limiter: Limiter, meter: Meter, gateways: int, observer: Observer) -> None:
        self._limiter, self._meter, self._gateways = limiter, meter, gateways
        self._observer = observer
        self._open: dict[str, set[Ticket]] = defaultdict(set)
        self._backlogs: dict[tuple[str, str], Backlog] = defaultdict(Backlog)  # by tenant and tier
        self._seen: set[str] = set()

    def screen(self, tenant: Tenant, key: str) -> None:
        """Refuse a request unread, if even one choice of the tenant's highest tier would be."""
        tier = tenant.settings.max_service_tier
        if refusal := self._refusal(tenant, tier, choices=1):
            summary = Summary(uuid.uuid4().hex, tenant.name, key, tier)
            summary.status, summary.limit, refusal.logged = refusal.status, refusal.limit, True
            self._observer.ended(summary)
            raise refusal

    @asynccontextmanager
    async def ticket(self, call: GenerationRequest) -> AsyncIterator[Ticket]:
        """Covers the whole request, and settles it however it ends."""
        name, summary, refused = call.tenant.name, call.summary, False
        ticket = Ticket(call, Tally(call.options.n), self._backlogs[name, call.service_tier])
        summary.id, summary.tenant, summary.key = call.id, name, call.key
        summary.service_tier, summary.status = call.service_tier, LEFT
        refusal = self._refusal(call.tenant, call.service_tier, call.choices)
        self._open[name].add(ticket)
        self._seen.add(name)
        ticket.backlog.queued += call.choices
        try:
            if refusal:
                raise refusal
            yield ticket
        except RequestError as error:
            error.param = call.fields.get(error.param or "", error.param)
            error.headers, error.logged = call.headers | error.headers, True
            summary.status, summary.limit, refused = error.status, error.limit, not ticket.begun
            raise
        except Exception:
            summary.status = 500
            raise
        finally:
            self._open[name].remove(ticket)
            ticket.backlog.leave(call.choices - len(ticket.begun))
            tokens = ticket.tally.tokens
            if not refused:
                self._meter.count(name, call.key, tokens, finished=ticket.finished)
            summary.prompt_tokens, summary.cached_tokens, summary.completion_tokens = tokens
            summary.status = 200 if ticket.finished else summary.status
            summary.seconds = time.monotonic() - ticket.began
            self._observer.ended(summary)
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

    def record(self, ticket: Ticket, delta: CompletionDelta) -> None:
        now, summary = time.monotonic(), ticket.call.summary
        if not ticket.begun:
            summary.first_token_seconds = now - ticket.began
            self._observer.first_token(summary)
        if (last := ticket.begun.get(delta["index"])) is None:
            ticket.backlog.start(ticket.began, now)
        elif tokens := len(delta["token_ids"]):
            self._observer.next_tokens(summary, (now - last) / tokens)
        ticket.begun[delta["index"]], summary.replica = now, delta["replica"]
        ticket.tally.add(delta)

    def take_active(self) -> set[str]:
        """The tenants that have had a request in hand since the last call."""
        active, self._seen = self._seen, {name for name, held in self._open.items() if held}
        return active

    def _refusal(self, tenant: Tenant, tier: ServiceTier, choices: int) -> RateLimitError | None:
        name, terms = tenant.name, tenant.settings
        queued = sum(self._backlogs[name, each].queued for each in SERVICE_TIERS)
        headers, patience = self._limiter.last_headers(tenant), terms.queue_timeout
        if queued and queued + choices > math.ceil(terms.max_queued / self._gateways):
            message = f"tenant {name!r} is at its max_queued of {terms.max_queued}"
            return RateLimitError("max_queued", message, headers=headers)
        if (excess := self._backlogs[name, tier].wait() - WAIT_MARGIN * patience) > 0:
            message = f"the queue of {name!r} is too long for its queue_timeout of {patience:g} s"
            return RateLimitError("queue_timeout", message, excess, headers)
        return None

    async def _settle(self, ticket: Ticket, computed_tokens: int) -> None:
        if ticket.reservation:
            settling = self._limiter.settle(ticket.reservation, computed_tokens)
            await asyncio.gather(settling, self._meter.flush_briefly())
