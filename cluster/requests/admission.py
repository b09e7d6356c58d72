"""A request's standing with its tenant: its place in the queue, its reservation, and its bill."""

import asyncio
import math
import time
import uuid
from collections import Counter, deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Protocol

from cache.shares import count_down
from cluster.config.models import ModelSpec
from cluster.config.tenants import ServiceTier
from cluster.errors import RateLimitError, RequestError
from cluster.protocol.results import CompletionDelta, Tally
from cluster.requests.request import GenerationRequest
from cluster.telemetry.metrics import Observer
from cluster.telemetry.summary import Summary
from cluster.tenants.budgets import Budgets
from cluster.tenants.limits import Limiter, Reservation
from cluster.tenants.records import Tenant
from cluster.tenants.usage import Meter
from cluster.tenants.watchdog import Watch, Watchdog

SAMPLES = 16  # gaps. Until there are as many, the missing ones count as 0.

GIVE_WAY_SECONDS = 0.25
LEFT = 499  # the status that proxies log when the caller has gone
WAIT_MARGIN = 0.8  # of `queue_timeout`, so that a request which is let in seldom expires


class Request(Protocol):
    """To generate, embed or rerank."""

    @property
    def id(self) -> str: ...
    @property
    def tenant(self) -> Tenant: ...
    @property
    def key(self) -> str: ...
    @property
    def service_tier(self) -> ServiceTier: ...
    @property
    def headers(self) -> dict[str, str]: ...
    @property
    def summary(self) -> Summary: ...


class Work(Protocol):
    """A choice, or an input to embed or score."""

    index: int
    reached: int  # tokens of the prompt, as are the next
    cached: int
    unbilled: int  # tokens that were made, and that the caller hasn't taken
    task: asyncio.Task[None] | None


class Backlog:
    """One tenant's choices, of one model and service tier, that have no token yet."""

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
    request: Request
    spec: ModelSpec
    tally: Tally
    backlog: Backlog
    began: float = field(default_factory=time.monotonic)
    choices: Sequence[Work] = ()
    begun: dict[int, float] = field(default_factory=dict)  # choices, and their last delta's time
    reservation: Reservation | None = None
    finished: bool = False
    watch: Watch | None = None

    def stop(self) -> None:
        """End the work now, since the reader may be stuck."""
        for task in filter(None, (choice.task for choice in self.choices)):
            if not task.cancelling():
                task.cancel()


class Admission:
    def __init__(
        self,
        limiter: Limiter,
        meter: Meter,
        budgets: Budgets,
        watchdog: Watchdog,
        gateways: int,
        observer: Observer,
    ) -> None:
        self.budgets, self.watchdog = budgets, watchdog
        self._limiter, self._meter, self._gateways = limiter, meter, gateways
        self._observer, self._open = observer, Counter[str]()
        self._in_hand, self._seen = Counter[tuple[str, str]](), set[tuple[str, str]]()
        self._unanswered: set[Ticket] = set()  # that a caller waits for, and that have no token yet
        self._lull = asyncio.Event()
        # Of the tenants with open requests, by model and tier: each model has its own pace.
        self._backlogs: dict[str, dict[tuple[str, str], Backlog]] = {}

    async def screen(self, tenant: Tenant, key: str) -> None:
        """Refuse a request unread, if even one choice of the tenant's highest tier would be."""
        tier = tenant.settings.max_service_tier
        model = None if len(self.budgets.registry.models) > 1 else ""
        try:
            if refusal := self._refusal(tenant, model, tier, choices=1):
                raise refusal
            await self._limiter.screen(tenant)
        except RequestError as error:
            summary = Summary(uuid.uuid4().hex, tenant.name, key, service_tier=tier)
            summary.status, summary.limit, error.logged = error.status, error.limit, True
            self._observer.ended(summary)
            raise

    @asynccontextmanager
    async def ticket(self, request: Request, spec: ModelSpec) -> AsyncIterator[Ticket]:
        """Covers the whole request, and settles it however it ends.

        One to embed or rerank takes one place in the queue, until its last input is answered.
        """
        places, n, fields = 1, 1, dict[str, str]()
        if isinstance(request, GenerationRequest):
            places, n, fields = request.choices, request.options.n, {**request.options.FIELDS}
        name, tier, summary = request.tenant.name, request.service_tier, request.summary
        summary.id, summary.tenant, summary.key = request.id, name, request.key
        summary.model, summary.service_tier, summary.status = spec.name, tier, LEFT
        refusal, refused = self._refusal(request.tenant, spec.key, tier, places), False
        backlog = self._backlogs.setdefault(name, {}).setdefault((spec.key, tier), Backlog())
        ticket = Ticket(request, spec, Tally(n), backlog)
        self._open[name] += 1
        self._in_hand[name, spec.key] += 1
        backlog.queued += places
        if not summary.job and tier != "flex":
            self._unanswered.add(ticket)
        try:
            # A job is guarded as a whole.
            guard = (
                nullcontext() if summary.job else self.watchdog.guard(request.tenant, request.key)
            )
            async with guard as ticket.watch:
                if refusal:
                    raise refusal
                if ticket.watch:
                    ticket.watch.stop = ticket.stop
                yield ticket
        except RequestError as error:
            error.param = fields.get(error.param or "", error.param)
            error.headers, error.logged = request.headers | error.headers, True
            summary.status, summary.limit, refused = error.status, error.limit, True
            raise
        except Exception:
            summary.status = 500
            raise
        finally:
            self._answered(ticket)
            backlog.leave(places - len(ticket.begun))
            count_down(self._open, name)
            count_down(self._in_hand, (name, spec.key))
            if not refused:  # or a mistake could take a device from another model
                self._seen.add((name, spec.key))
            if name not in self._open:
                del self._backlogs[name]
            summary.status = 200 if ticket.finished else summary.status
            summary.seconds = time.monotonic() - ticket.began
            await asyncio.shield(self._settle(ticket, refused))

    async def reserve(self, ticket: Ticket, tokens: int) -> None:
        request = ticket.request
        ticket.reservation = Reservation(request.id, request.tenant, tokens)
        # Shielded, so that what Redis grants to a caller who has just left is still given back.
        reserving = asyncio.ensure_future(self._limiter.reserve(ticket.reservation))
        try:
            request.headers.update(await asyncio.shield(reserving))
        except asyncio.CancelledError:
            await asyncio.gather(reserving, return_exceptions=True)
            raise

    def record(self, ticket: Ticket, delta: CompletionDelta) -> None:
        """Call it before a delta is yielded. It raises if the request has been stopped."""
        if watch := ticket.watch:
            watch.interrupt = None
            if watch.error:
                raise watch.error
        now, summary = time.monotonic(), ticket.request.summary
        if not ticket.begun:
            summary.first_token_seconds = now - ticket.began
            self._observer.first_token(summary)
            self._answered(ticket)
        if (last := ticket.begun.get(delta["index"])) is None:
            ticket.backlog.start(ticket.began, now)
        elif tokens := len(delta["token_ids"]):
            self._observer.next_tokens(summary, (now - last) / tokens)
        ticket.begun[delta["index"]], summary.replica = now, delta["replica"]
        ticket.tally.add(delta)
        choice = ticket.choices[delta["index"]]
        # It has none if the delta was another request's.
        choice.unbilled = max(0, choice.unbilled - len(delta["token_ids"]))

    def record_input(self, ticket: Ticket, replica: str) -> None:
        """Call it when an input has been embedded or scored. Its tokens are in `ticket.choices`."""
        summary = ticket.request.summary
        summary.inputs, summary.replica = summary.inputs + 1, replica
        self._answered(ticket)
        if summary.inputs == len(ticket.choices):
            ticket.begun[0] = now = time.monotonic()
            ticket.backlog.start(ticket.began, now)

    def take_active(self) -> set[tuple[str, str]]:
        """The tenant and the model's key of each request that was in hand since the last call."""
        active, self._seen = self._seen | self._in_hand.keys(), set()
        return active

    async def give_way(self) -> None:
        """For background work: wait briefly while any caller waits for a first token."""
        if self._unanswered:
            self._lull.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(GIVE_WAY_SECONDS):
                    await self._lull.wait()

    def _answered(self, ticket: Ticket) -> None:
        self._unanswered.discard(ticket)
        if not self._unanswered:
            self._lull.set()

    def _refusal(
        self, tenant: Tenant, model: str | None, tier: ServiceTier, choices: int
    ) -> RequestError | None:
        """`model` is its key, or None if that isn't known yet."""
        if spent := self.budgets.refusal(tenant):
            return spent
        name, terms = tenant.name, tenant.settings
        backlogs = self._backlogs.get(name, {})
        queued = sum(backlog.queued for backlog in backlogs.values())
        headers, patience = self._limiter.last_headers(tenant), terms.queue_timeout
        if queued and queued + choices > math.ceil(terms.max_queued / self._gateways):
            message = f"tenant {name!r} is at its max_queued of {terms.max_queued}"
            return RateLimitError("max_queued", message, headers=headers)
        backlog = None if model is None else backlogs.get((model, tier))
        if backlog and (excess := backlog.wait() - WAIT_MARGIN * patience) > 0:
            message = f"the queue of {name!r} is too long for its queue_timeout of {patience:g} s"
            return RateLimitError("queue_timeout", message, excess, headers)
        return None

    async def _settle(self, ticket: Ticket, refused: bool) -> None:
        request, summary = ticket.request, ticket.request.summary
        if working := [each.task for each in ticket.choices if each.task and not each.task.done()]:
            await asyncio.wait(working)
        for choice in ticket.choices:
            if choice.reached:  # A prompt that was given up halfway stays cached, so it isn't free.
                ticket.tally.add_prompt(choice.index, choice.reached, choice.cached)
        tokens, unread = ticket.tally.tokens, sum(choice.unbilled for choice in ticket.choices)
        tokens = tokens._replace(completion=tokens.completion + unread)
        if tokens.prompt or not refused:
            self._meter.count(
                request.tenant.name,
                request.key,
                request.service_tier,
                tokens,
                finished=ticket.finished,
                model=ticket.spec.name,
                own_prices=ticket.spec.prices,
            )
        summary.prompt_tokens, summary.cached_tokens, summary.completion_tokens = tokens
        self._observer.ended(summary)
        if ticket.reservation:
            await self._limiter.settle(ticket.reservation, tokens.computed)
