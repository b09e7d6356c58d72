"""Fetches a starting request's blocks from a lower tier or a peer, when that beats computing."""

import asyncio
import logging
import math
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from actors.keeper import Keeper
from actors.remote import TRANSFER_ERRORS
from actors.request import Peer, Request
from actors.scheduler import Scheduler
from cache.chains import Chain, Holder, copy_chain
from cache.keys import Key

logger = logging.getLogger("ray.serve")

CONCURRENT_FETCHES = 4
PEER_SECONDS = 1.0, 10.0  # A pull gets as long as computing would take, within these bounds.


class Rate:
    """How long fetching has lately taken per block."""

    def __init__(self) -> None:
        self._seconds = self._blocks = 0.0

    def beats(self, blocks: int, seconds: float) -> bool:
        if blocks * self._seconds <= seconds * self._blocks or not self._blocks:
            return True
        self._seconds *= 0.8  # Grow hopeful, or one slow spell would be final.
        return False

    def observe(self, blocks: int, seconds: float) -> None:
        self._seconds = 0.95 * self._seconds + seconds
        self._blocks = 0.95 * self._blocks + max(1, blocks)


class Leg(NamedTuple):
    source: Holder
    stop: int  # how many of the chain's blocks the device should have afterwards
    rate: Rate
    timeout: float | None


class Restorer:
    def __init__(
        self, scheduler: Scheduler, keeper: Keeper, reach: Callable[[Peer], Holder]
    ) -> None:
        self._scheduler, self._keeper, self._reach = scheduler, keeper, reach
        self._loop = asyncio.get_running_loop()
        self._rates: dict[object, Rate] = defaultdict(Rate)  # by tier, and for peers
        self._fetching: dict[Key, Future[None]] = {}  # by first block

    def fetch(self, request: Request) -> Future[None] | None:
        """On the engine's thread, as a request is about to start: what it should wait for."""
        order = request.order
        if request.fetched or not request.publishes or not (order.peer or self._keeper.tiers.lower):
            return None
        keys = self._scheduler.blocks.reusable_keys(request)
        start = len(self._scheduler.pool.match(keys))
        self._fetching = {key: each for key, each in self._fetching.items() if not each.done()}
        if start < len(keys) and keys[start] in self._fetching:
            return self._fetching[keys[start]]
        if not (legs := self._legs(request, keys, start)):
            return None
        if len(self._fetching) >= CONCURRENT_FETCHES:
            return next(iter(self._fetching.values()))
        request.fetched, chain = True, Chain(order.tenant, order.generation, keys)
        future = asyncio.run_coroutine_threadsafe(self._run(chain, start, legs), self._loop)
        future.add_done_callback(lambda _: self._keeper.engine.wake())
        self._fetching[keys[start]] = future
        return future

    def _legs(self, request: Request, keys: list[Key], start: int) -> list[Leg]:
        peer, legs = request.order.peer, []
        tiers = self._keeper.tiers_of(keys[start:])
        if tiers and (rate := self._rates[max(tiers)]).beats(len(tiers), self._compute(len(tiers))):
            start += len(tiers)
            legs.append(Leg(self._keeper, start, rate, None))
        if peer and not request.started and (missing := min(peer.blocks, len(keys)) - start) > 0:
            (least, most), rate, seconds = PEER_SECONDS, self._rates["peer"], self._compute(missing)
            if peer.prefilled or rate.beats(missing, seconds):
                timeout = most if peer.prefilled else min(max(seconds, least), most)
                legs.append(Leg(self._reach(peer), start + missing, rate, timeout))
        return legs

    def _compute(self, blocks: int) -> float:
        """Seconds. Until the speed has been measured, fetching is taken to win."""
        tokens = blocks * self._scheduler.limits.block_size
        return tokens / self._scheduler.pacer.tokens_per_second or math.inf

    async def _run(self, chain: Chain, start: int, legs: list[Leg]) -> None:
        for source, stop, rate, timeout in legs:
            # The steps that the engine runs meanwhile are no cost of fetching.
            began, copied = self._keeper.engine.idle_clock(), 0
            try:
                async with asyncio.timeout(timeout):
                    part = chain._replace(keys=chain.keys[:stop])
                    copied = await copy_chain(part, source, self._keeper, start)
            except TRANSFER_ERRORS as error:
                logger.warning("Computing blocks that couldn't be fetched: %r", error)
            except Exception:
                logger.exception("Computing blocks that couldn't be fetched.")
            rate.observe(copied, max(0.0, self._keeper.engine.idle_clock() - began))
            start += copied
