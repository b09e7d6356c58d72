"""Gets each choice's tokens from a replica, and from another if that one is lost."""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from actors.config import ModelInfo
from actors.protocol import (
    EngineError,
    EngineOutput,
    EngineRequest,
    prefill_of,
)
from cluster import offload
from cluster.errors import (
    CancelledWorkError,
    FailedError,
    HopelessError,
    RateLimitError,
    RequestError,
    TooLargeError,
    UnavailableError,
)
from cluster.protocol.results import CompletionDelta, extend
from cluster.requests.choices import Choice
from cluster.requests.placement import Placement, Placer, Survey, Take
from cluster.telemetry.summary import Summary
from cluster.text.logprobs import Packed

logger = logging.getLogger("ray.serve")

FATAL_LOSSES = 2  # after which the request itself is taken to be what kills replicas
ATTEMPTS = 8  # counting those that reached no replica, as when a whole node has died

UNREAD_BYTES, UNREAD_SECONDS = 4 << 20, 2.0  # A reader that is behind by both is dropped.

Emit = Callable[[CompletionDelta], None]


class _Unread:
    """The deltas that wait for their reader. Those of one choice become one."""

    def __init__(self) -> None:
        self.deltas: dict[int, CompletionDelta] = {}
        self.error: Exception | None = None
        self.changed, self._bytes, self._since = asyncio.Event(), 0, 0.0

    def add(self, delta: CompletionDelta) -> None:
        if not self.deltas:
            self._bytes, self._since = 0, time.monotonic()
        self.changed.set()
        if (waiting := self.deltas.setdefault(delta["index"], delta)) is not delta:
            extend(waiting, delta)
            scores = sum(1 + len(entry["top_logprobs"]) for entry in delta.get("logprobs", ()))
            self._bytes += 48 * len(delta["token_ids"]) + 400 * scores  # about, as objects
            if self._bytes > UNREAD_BYTES and time.monotonic() > self._since + UNREAD_SECONDS:
                raise TooLargeError(
                    f"over {UNREAD_BYTES >> 20} MiB were left unread", param="stream"
                )

    def fail(self, error: Exception) -> None:
        self.error = self.error or error
        self.changed.set()


@dataclass
class Attempts:
    """Numbers the tries of some work, and raises when it has had enough of them."""

    request_id: str
    summary: Summary
    losses: int = 0

    def __iter__(self) -> Iterator[int]:
        yield from range(ATTEMPTS)
        raise UnavailableError(f"the request reached no replica in {ATTEMPTS} tries")

    def lost(self, replica: str, error: EngineError, to_blame: bool) -> None:
        logger.warning(
            "Request %s lost its replica: replica %s: %s", self.request_id, replica, error.message
        )
        self.losses += to_blame
        if self.losses >= FATAL_LOSSES:
            problem = f"{FATAL_LOSSES} replicas were lost, or failed, during this request"
            raise HopelessError(f"{problem}, so it is not tried again")
        self.summary.resumes += 1


@dataclass
class Dispatcher:
    placer: Placer

    async def generate(
        self,
        choices: Sequence[Choice],
        model: ModelInfo,
        key: str,
        earlier: Sequence[CompletionDelta],
    ) -> AsyncGenerator[CompletionDelta]:
        """What follows the `earlier` deltas, until it is closed or a choice fails."""
        unread = _Unread()

        def stop() -> None:
            for task in filter(None, (choice.task for choice in choices)):
                if not task.cancelling():
                    task.cancel()

        async def run(choice: Choice) -> None:
            try:
                await self._run(choice, model, key, unread.add)
            except Exception as error:
                unread.fail(error)
                stop()  # now, since the reader may be stuck

        def wake_reader(task: asyncio.Task[None]) -> None:
            # Whoever cancelled it knows the reason, and puts that in this one's place.
            if task.cancelled():
                unread.fail(CancelledWorkError("the request was stopped"))

        unfinished, tenant = choices, choices[0].request.tenant.name
        if earlier:
            unfinished = await offload.in_thread(
                tenant, lambda: [choice for choice in choices if choice.resume(earlier)]
            )
        for choice in unfinished:
            choice.task = asyncio.create_task(run(choice))
            choice.task.add_done_callback(wake_reader)
        try:
            while unread.deltas or not unread.error:
                await unread.changed.wait()
                unread.changed.clear()
                deltas, unread.deltas = unread.deltas, {}
                for delta in deltas.values():
                    yield delta
            raise unread.error
        finally:
            stop()

    async def _run(self, choice: Choice, model: ModelInfo, key: str, emit: Emit) -> None:
        first, summary = choice.engine_request, choice.request.summary
        # A prefill replica must be allowed to keep the prompt until it is fetched.
        room = choice.request.tenant.share(own_pool=False).cap * model.settings.kv_blocks
        for attempt in (attempts := Attempts(first.id, summary)):
            # Random, since a replica may still have a job's request from a gateway that has died.
            id = f"{first.id}-{secrets.token_hex(4)}"
            asked = replace(first, id=id, output=tuple(choice.tokens), suspect=attempt > 0)
            if choice.tokens:
                asked.queue_seconds, asked.scores_prompt = math.inf, False
            with summary.queueing(choice.index):  # for the pool to have a replica
                await self.placer.fleet.wait_for_pool(asked.tenant, key)
            survey = await self.placer.survey(asked, model, key, exact=False)
            with self.placer.place(asked, survey, survey.pool) as placement:
                summary.pool, summary.routing_seconds = survey.pool, time.monotonic() - survey.began
                summary.replica = placement.replica
                if (
                    not attempt
                    and model.cache.blocks_to_run(len(asked.keys)) <= room
                    and self.placer.splits(survey, placement)
                ):
                    attempts.losses += await self._prefill(choice, survey, placement)
                error = await _timed(choice, placement, _writer(choice, placement, emit))
            if not error:
                return
            if error.scope == "request":
                raise error_for_caller(error, asked)
            attempts.lost(placement.replica, error, placement.to_blame)

    async def _prefill(self, choice: Choice, survey: Survey, decoder: Placement) -> bool:
        """Have a prefill replica compute the prompt, and tell `decoder` to fetch it from there.

        If it fails, the decoder computes the prompt. Returns whether that counts as a loss.
        """
        pool, asked = prefill_of(survey.pool), decoder.request
        brief = replace(asked, max_tokens=1, output=(), cache_reuse=0, grammar="")
        brief.keep_seconds = max(0, brief.keep_seconds)  # lest the prompt go before it is fetched
        decoder.prefilled()
        with self.placer.place(brief, survey, pool) as placement:
            error = await _timed(choice, placement, lambda new: (new.token_ids, new.finish_reason))
        if not error:
            asked.peer = placement.as_peer()
        elif error.code in ("cancelled", "expired"):
            raise error_for_caller(error, asked)
        else:
            logger.warning("Request %s lost its prefill replica: %s", asked.id, error.message)
        return placement.to_blame


async def _timed(choice: Choice, placement: Placement, take: Take) -> EngineError | None:
    try:
        return await placement.run(choice.count, take)
    finally:
        choice.request.summary.spend(choice.index, placement.timing.at(time.monotonic()).seconds)


def _writer(choice: Choice, placement: Placement, emit: Emit) -> Take:
    choice.prompt_scores = Packed()  # of an earlier try

    def take(new: EngineOutput) -> tuple[Sequence[int], str | None]:
        if not (delta := choice.write(new, placement.replica)):
            return (), None
        emit(delta)
        return delta["token_ids"], delta["finish_reason"]

    return take


def error_for_caller(error: EngineError, asked: EngineRequest) -> RequestError:
    match error.code:
        case "grammar":
            return RequestError(f"the schema or grammar can't be enforced: {error.message}")
        case "image":
            return RequestError(f"an image can't be read: {error.message}", param="messages")
        case "adapter":  # It passed this gateway's check, so the nodes disagree.
            return HopelessError(f"the adapter can't be loaded: {error.message}")
        case "cancelled":
            return CancelledWorkError("an operator cancelled the request", code="request_cancelled")
        case "expired":
            problem = f"the request waited out its queue_timeout of {asked.queue_seconds:g} s"
            return RateLimitError("queue_timeout", problem)
    return FailedError(f"the request failed in the engine with {error.message}; see the log")
