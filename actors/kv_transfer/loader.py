"""Fills a starting request's blocks from a lower tier or a peer, when that beats computing.

The request holds its blocks meanwhile, so a fetch takes no room that admission didn't grant.
"""

import asyncio
import logging
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from itertools import islice, repeat
from typing import NamedTuple

from actors.engine.core import Engine
from actors.engine.request import Missing, RequestState
from actors.kv_transfer.checkpoints import CheckpointFetcher
from actors.kv_transfer.offloader import Blocks, KVOffloader
from actors.kv_transfer.remote import TRANSFER_ERRORS
from actors.protocol import LinkAddress, Peer
from cache.chains import Holder
from cache.keys import BlockHash
from cache.tiers import TIER_NAMES

logger = logging.getLogger("ray.serve")

CONCURRENT_FETCHES = 4
PEER_SECONDS = 1.0, 10.0  # A pull gets as long as computing would take, within these bounds.


class Rate:
    """How long fetching has lately taken per block."""

    def __init__(self) -> None:
        self._seconds = self._blocks = 0.0

    def beats(self, blocks: int, seconds: float) -> bool:
        if not self._blocks or blocks * self._seconds <= seconds * self._blocks:
            return True
        self._seconds *= 0.8  # Grow hopeful, or one slow spell would be final.
        return False

    @property
    def seconds_per_block(self) -> float:
        return self._seconds / (self._blocks or 1)

    def observe(self, blocks: int, seconds: float) -> None:
        self._seconds = 0.95 * self._seconds + seconds
        self._blocks = 0.95 * self._blocks + max(1, blocks)


class Leg(NamedTuple):
    read: Callable[[int], Awaitable[Sequence[memoryview]]]  # a batch, from that block on
    stop: int  # how many blocks the request should have afterwards
    rate: Rate
    names: Iterator[str]  # of where each block comes from
    timeout: float | None = None
    came_back: bool = True  # False for blocks that were computed for this very request


class KVLoader:
    def __init__(
        self, engine: Engine, offloader: KVOffloader, reach: Callable[[LinkAddress], Holder]
    ) -> None:
        self._engine, self._offloader, self._reach = engine, offloader, reach
        self._scheduler, engine.scheduler.fetch = engine.scheduler, self.fetch
        self._checkpoints = CheckpointFetcher(engine, offloader, reach)
        engine.scheduler.locate = self.locate
        self._loop = asyncio.get_running_loop()
        self._rates: dict[object, Rate] = defaultdict(Rate)  # by tier, and for peers
        self._turns, self._loading = asyncio.Semaphore(CONCURRENT_FETCHES), set[Future[None]]()

    def seconds_per_token(self, tier: int) -> float:
        """Of fetching from there, or 0 if that hasn't been measured."""
        return self._rates[tier].seconds_per_block / self._scheduler.config.block_size

    def locate(self, request: RequestState) -> None:
        """On the engine's thread: choose where a request that needs its prefix whole will start."""
        kv, peer, request.fetchable = self._scheduler.kv, request.peer, 0
        if not self._is_whole(request) or not self._may_fetch(request):
            return
        keys, hit = kv.reusable_keys(request), kv.hit(request)
        here = len(self._offloader.tiers_of(keys))
        request.seen_blocks = max(request.seen_blocks, here)
        offers = [(kv.resumable(request, here, self._offloader.tiers.best.__contains__), "tiers")]
        if peer and not request.started:
            theirs = min(peer.blocks, len(keys))
            offers.append((kv.resumable(request, theirs, lambda _: True), "peer"))
        for blocks, source in offers:
            gain, forced = blocks - hit, source == "peer" and peer and peer.prefilled
            if gain > 0 and (forced or self._rates[source].beats(gain, self._compute(gain))):
                request.fetchable = max(request.fetchable, blocks)

    def fetch(self, request: RequestState) -> Future[None] | None:
        """On the engine's thread, once a request has its blocks: what it should wait for."""
        if request.missing:
            return self._start(self._run_whole(request, request.missing))
        if self._is_whole(request) or not self._may_fetch(request):
            return None
        keys = self._scheduler.kv.reusable_keys(request)
        start = request.computed // self._scheduler.config.block_size
        legs = self._legs(request, keys, start)
        return self._start(self._run(request, start, legs)) if legs else None

    def _is_whole(self, request: RequestState) -> bool:
        return bool(request.encoder_tokens or self._scheduler.kv.spec.branches)

    def _may_fetch(self, request: RequestState) -> bool:
        sources = request.peer or self._offloader.tiers.lower
        return bool(sources and request.publishes and not request.fetch_failed)

    def _start(self, work: Coroutine[None, None, None]) -> Future[None]:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        self._loading.add(future)
        future.add_done_callback(self._loading.discard)
        future.add_done_callback(lambda _: self._engine.wake())
        return future

    def _legs(self, request: RequestState, keys: list[BlockHash], start: int) -> list[Leg]:
        peer, legs = request.peer, []
        tiers = self._offloader.tiers_of(keys[start:])
        if tiers and (rate := self._rates[max(tiers)]).beats(len(tiers), self._compute(len(tiers))):
            few = len(self._loading) < CONCURRENT_FETCHES  # Each may take a batch of memory.
            early = {start: self._offloader.read_lower(keys, start)} if few else {}
            start += len(tiers)
            legs.append(
                Leg(
                    partial(self._from_tiers, keys, early),
                    start,
                    rate,
                    (TIER_NAMES[tier] for tier in tiers),
                )
            )
        if peer and not request.started and (missing := min(peer.blocks, len(keys)) - start) > 0:
            rate, timeout = self._rates["peer"], self._patience(peer, missing)
            if peer.prefilled or rate.beats(missing, self._compute(missing)):
                source, names = (
                    partial(self._from_peer, peer.address, keys[: start + missing]),
                    repeat("prefill" if peer.prefilled else "peer"),
                )
                legs.append(Leg(source, start + missing, rate, names, timeout, not peer.prefilled))
        return legs

    async def _from_tiers(
        self, keys: list[BlockHash], early: dict[int, Future[Blocks]], start: int
    ) -> list[memoryview]:
        if start not in early:
            asked = self._engine.ask(partial(self._offloader.read, keys, start))
            early[start] = await asyncio.wrap_future(asked)
        return [payload for _, payload in await asyncio.wrap_future(early.pop(start))]

    async def _from_peer(
        self, peer: LinkAddress, keys: list[BlockHash], start: int
    ) -> list[memoryview]:
        return await self._offloader.unseal(
            keys[start:], await self._reach(peer).export(keys, start)
        )

    def _patience(self, peer: Peer, blocks: int) -> float:
        least, most = PEER_SECONDS
        return most if peer.prefilled else min(max(self._compute(blocks), least), most)

    def _compute(self, blocks: int) -> float:
        """Seconds. Until the speed has been measured, fetching is taken to win."""
        tokens = blocks * self._scheduler.config.block_size
        return tokens / self._scheduler.pacer.tokens_per_second or math.inf

    async def _run(self, request: RequestState, held: int, legs: list[Leg]) -> None:
        # The steps that the engine runs meanwhile are no cost of fetching.
        offloader, clock = self._offloader, self._engine.idle_clock
        for leg in legs:
            first, began = held, None
            with _computing_instead():
                async with asyncio.timeout(leg.timeout), self._turns:
                    began = clock()
                    while held < leg.stop and (batch := await leg.read(held)):
                        if not await offloader.fill(request, held, batch, leg.came_back):
                            return  # It was preempted or cancelled.
                        held += len(batch)
                        request.fetched += islice(leg.names, len(batch))
            if began is not None:
                leg.rate.observe(held - first, max(0.0, clock() - began))

    async def _run_whole(self, request: RequestState, missing: Missing) -> None:
        best, clock, fetched = self._offloader.tiers.best, self._engine.idle_clock, False
        peer = None if all(key in best for key, _ in missing) else request.peer
        spared, began = request.fetchable, None
        with _computing_instead():
            async with asyncio.timeout(peer and self._patience(peer, spared)), self._turns:
                began = clock()
                await self._checkpoints.fetch(request, missing, peer)
                fetched = True
        if began is not None and request.missing is missing:
            rate = self._rates["peer" if peer else "tiers"]
            rate.observe(spared * fetched, max(0.0, clock() - began))

        def on_engine() -> None:
            if request.missing is not missing:  # It was preempted or cancelled.
                return
            request.missing = ()
            if fetched:
                self._scheduler.kv.cache_blocks(request, self._offloader.tiers.priority)
            else:  # After a peer, the tiers may still have an earlier checkpoint.
                request.peer, request.fetch_failed = None, not peer
                self._scheduler.restart(request)

        await self._engine.call(on_engine)


@contextmanager
def _computing_instead() -> Iterator[None]:
    try:
        yield
    except TRANSFER_ERRORS as error:
        logger.warning("Computing blocks that couldn't be fetched: %r", error)
    except Exception:
        logger.exception("Computing blocks that couldn't be fetched.")
