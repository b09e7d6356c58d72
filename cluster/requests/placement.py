"""One stay of an order on one replica: the call, its entry in the ledger, and its outcome."""

import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace
from types import TracebackType

from actors.protocol import (
    HEARTBEAT_SECONDS,
    EngineOutput,
    EngineRequest,
    Peer,
    RefusedError,
    ReplicaLostError,
    UnfitRequestError,
    WrongReplicaError,
)
from cache.keys import block_keys
from cluster.errors import (
    CancelledWorkError,
    HopelessError,
    RateLimitError,
    RequestError,
)
from cluster.pools.fleet import Member
from cluster.routing.inflight import InflightTracker
from cluster.routing.protocols import Candidate, Outcome, Request

LATE_SECONDS = 12  # past a heartbeat's time, after which the replica is given up


class Placement:
    """Counts as load from the moment it is made, until its `with` block ends."""

    def __init__(
        self,
        order: EngineRequest,
        request: Request,
        choice: Candidate,
        member: Member,
        peer: Peer | None,
        on_response: Callable[[Request, Outcome], None],
    ) -> None:
        self.choice, self.replica, self.peer = choice, choice.id, peer
        self._order, self._request, self._on_response = order, request, on_response
        self._member, self._inflight = member, member.inflight
        self._output = list(order.output)
        # Whether the order could be why the replica is lost. A suspect one is sent a receipt first.
        self.to_blame = not order.suspect
        self._cached_tokens = 0
        self._finish_reason: str | None = None
        self._began = time.monotonic()
        self._first_token_after: float | None = None
        self._inflight.open(request, request.prompt_tokens - choice.cached_tokens)
        if request.adapter:
            self._inflight.note_adapters({request.adapter: time.time()})

    def prefilled_elsewhere(self) -> None:
        self._inflight.prefilled(self._request)

    async def messages(self, eager: bool) -> AsyncGenerator[EngineOutput]:
        """The replica's messages. Pass each to `record`, and leave once one has a finish reason."""
        order, pool = replace(self._order, peer=self.peer), self._member.pool
        arguments = self._member.model.info.fingerprint, order, eager
        pause = HEARTBEAT_SECONDS
        stream = pool.calls.stream(
            self.replica, "generate", *arguments, silence=lambda: pause + LATE_SECONDS
        )
        try:
            async with aclosing(stream):
                async for message in stream:
                    pause = message.next_within(pause)
                    self._follow(message.replica)
                    self.to_blame = pool.trusts(self.replica)  # and so isn't just draining
                    _raise_if_failed(message, order)
                    yield message
            raise ReplicaLostError(f"replica {self.replica} ended its stream early")
        except UnfitRequestError as error:
            part, problem = error.args
            if part == "adapter":  # It passed this gateway's check, so the nodes disagree.
                raise HopelessError(f"the adapter can't be loaded: {problem}") from None
            raise RequestError(f"the schema can't be enforced: {problem}") from None
        except (ReplicaLostError, WrongReplicaError, RefusedError) as error:
            self.to_blame &= isinstance(error, ReplicaLostError)
            pool.distrust(self.replica)
            raise ReplicaLostError(str(error)) from error

    def record(self, message: EngineOutput) -> None:
        if (message.tokens or message.finish_reason) and self._first_token_after is None:
            self._first_token_after = time.monotonic() - self._began
            self._inflight.prefilled(self._request)
        self._output += message.tokens
        self._cached_tokens = message.cached_tokens or 0
        self._finish_reason = message.finish_reason

    def __enter__(self) -> "Placement":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        order, size, now = self._order, self._request.block_size, time.monotonic()
        computed = []
        if self._first_token_after is not None:  # The next turn starts with the output, too.
            rest = [*order.prompt[len(order.keys) * size :], *self._output[:-1]]
            computed = order.keys + block_keys((order.keys or [order.root])[-1], rest, size)
        self._inflight.close(self._request, computed, now)
        outcome = Outcome(
            self.replica,
            self._finish_reason or ("error" if isinstance(error, Exception) else "cancelled"),
            self._cached_tokens,
            len(self._output) - len(order.output),
            self._first_token_after,
            now - self._began,
        )
        self._on_response(self._request, outcome)

    def _follow(self, replica: str) -> None:
        """Move the entry to the replica that answers, should Serve not have honoured the pin."""
        if replica != self.replica:
            self._inflight.close(self._request, (), time.monotonic())
            member = self._member.pool.members().get(replica)
            self.replica, self._inflight = (
                replica,
                member.inflight if member else InflightTracker(replica, 0),
            )
            self._inflight.open(self._request, self._request.prompt_tokens)


def _raise_if_failed(message: EngineOutput, order: EngineRequest) -> None:
    if message.finish_reason == "error":
        raise ReplicaLostError(f"a step of replica {message.replica} failed; see its log")
    if message.finish_reason == "cancelled":
        raise CancelledWorkError("an operator cancelled the request", code="request_cancelled")
    if message.finish_reason == "grammar":
        raise RequestError("the schema is too complex to enforce on this output")
    if message.finish_reason == "expired":
        raise RateLimitError(
            "queue_timeout",
            f"the request waited out its queue_timeout of {order.queue_seconds:g} s",
        )
