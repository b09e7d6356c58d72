"""Gets one order's tokens from a replica, and from another if that one is lost."""

import logging
import math
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from actors.config import ModelInfo
from actors.protocol import (
    EngineOutput,
    EngineRequest,
    Peer,
    ReplicaLostError,
    TokenLogprobs,
    prefill_of,
)
from cluster.errors import HopelessError, ServerError, UnavailableError
from cluster.protocol.results import CompletionDelta
from cluster.requests.choices import Choice
from cluster.requests.placement import Placement
from cluster.requests.placer import Placer, Survey

logger = logging.getLogger("ray.serve")

FATAL_LOSSES = 2  # after which the request itself is taken to be what kills replicas
ATTEMPTS = 8  # counting those that reached no replica, as when a whole node has died


class Dispatcher:
    def __init__(self, placer: Placer) -> None:
        self._placer = placer

    async def run(self, choice: Choice, model: ModelInfo) -> AsyncGenerator[CompletionDelta]:
        """Closing this cancels the work."""
        order, call = choice.order, choice.call
        eager = call.streamed or bool(call.options.stop)
        # A prefill replica must be allowed to keep the prompt until it is fetched.
        may_split = len(order.keys) <= call.tenant.share(own_pool=False).cap * model.kv_blocks
        tokens, cached = list(order.output), len(order.prompt)
        summary, losses = call.summary, 0
        for attempt in range(ATTEMPTS):
            # Random, since a replica may still have a job's order from a gateway that has died.
            id = f"{order.id}-{secrets.token_hex(4)}"
            resumed = replace(order, id=id, output=tuple(tokens), suspect=attempt > 0)
            if tokens:
                resumed = replace(resumed, queue_seconds=math.inf, scores_prompt=False)
            survey = await self._placer.survey(resumed, model)
            try:
                with self._placer.place(resumed, survey, survey.pool) as placement:
                    summary.pool = survey.pool
                    summary.routing_seconds = time.monotonic() - survey.began
                    if (
                        may_split
                        and not attempt
                        and self._placer.splits(resumed, survey, placement)
                    ):
                        before, blamed = await self._prefill(resumed, survey, placement)
                        cached, losses = min(cached, before), losses + blamed
                    async with aclosing(_with_tokens(placement.messages(eager))) as messages:
                        async for message in messages:
                            cached = min(cached, message.cached_tokens or 0)
                            delta = choice.write(message._replace(cached_tokens=cached))
                            kept, reason = delta["token_ids"], delta["finish_reason"]
                            placement.record(EngineOutput(message.replica, kept, cached, reason))
                            tokens += kept
                            yield delta
                            if reason:
                                return
            except ReplicaLostError as error:
                logger.warning("Request %s lost its replica: %s", order.id, error)
                losses += placement.to_blame
                if losses >= FATAL_LOSSES:
                    problem = f"{FATAL_LOSSES} replicas were lost, or failed, during this request"
                    raise HopelessError(f"{problem}, so it is not tried again") from None
                summary.resumes += 1
        raise UnavailableError(f"the request reached no replica in {ATTEMPTS} tries")

    async def uncached(self, order: EngineRequest, model: ModelInfo) -> int:
        """The prompt tokens that the warmest replica would have to compute."""
        survey = await self._placer.survey(order, model)
        return len(order.prompt) - max(c.cached_tokens for c in survey.candidates(survey.pool))

    async def _prefill(
        self, order: EngineRequest, survey: Survey, decoder: Placement
    ) -> tuple[int, bool]:
        """Have a prefill replica compute the prompt, and tell `decoder` to fetch it from there.

        Returns the tokens that were cached before, and whether the order is to blame for a lost
        replica. If it fails, the decoder computes the prompt itself.
        """
        pool = prefill_of(survey.pool)
        brief = replace(order, max_tokens=1, output=(), cache_reuse=0, grammar="")
        decoder.prefilled_elsewhere()
        try:
            with self._placer.place(brief, survey, pool) as placement:
                async with aclosing(placement.messages(eager=False)) as messages:
                    async for message in messages:
                        placement.record(message)
                        if message.finish_reason:
                            decoder.peer = Peer(pool, message.replica, len(order.keys), True)
                            return message.cached_tokens or 0, False
        except (ReplicaLostError, ServerError) as error:
            logger.warning("Request %s lost its prefill replica: %s", order.id, error)
            return len(order.prompt), isinstance(error, ReplicaLostError) and placement.to_blame
        return len(order.prompt), False


async def _with_tokens(messages: AsyncGenerator[EngineOutput]) -> AsyncGenerator[EngineOutput]:
    """Those that have any. The prompt's scores, which come earlier, join the first."""
    scores: list[TokenLogprobs] = []
    async with aclosing(messages):
        async for message in messages:
            scores += message.scores
            if message.tokens:
                yield message._replace(scores=scores)
                scores = []
