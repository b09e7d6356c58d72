"""A replica's blocks in all its tiers: moving them down, reading them out and taking them in.

Three threads meet here. The engine's owns the block pool and the pages. A worker owns the lower
tiers and does everything slow, in the order in which the engine's thread hands it over. The event
loop's only waits for both.
"""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import repeat
from typing import TypeVar

from actors.engine.core import Engine
from actors.engine.plan import ReadBlocks, StepPlan, WriteBlocks
from actors.engine.request import RequestState
from cache.blocks import BlockEvent, Entry
from cache.chains import Chain, hottest_chains
from cache.keys import BlockHash
from cache.sealing import BATCH_BYTES, seal, unseal
from cache.shares import Share
from cache.tiers import DISK, Listing, Tiers

logger = logging.getLogger("ray.serve")
T = TypeVar("T")
Blocks = list[tuple[Entry, memoryview]]

BACKLOG_BYTES = 1 << 30  # of evicted blocks waiting for the worker; past it they are dropped


class KVOffloader:
    """Implements `Holder`, which documents three of the methods."""

    def __init__(
        self, engine: Engine, tiers: Tiers, announce: Callable[[list[Listing]], object]
    ) -> None:
        """`announce` is called on the worker's thread."""
        self.tiers, self._engine, self._announce = tiers, engine, announce
        self._kv, self._pool = engine.scheduler.kv, engine.scheduler.pool
        self._worker = ThreadPoolExecutor(1, "tiers")
        self.batch = max(1, BATCH_BYTES // tiers.block_bytes)
        self._handed_over = self._stored = 0  # evicted blocks; each thread writes one of the two
        self._failure: BaseException | None = None
        engine.drain = self.drain
        self._submit(lambda: None)  # announces what was found on disk

    def check_health(self) -> None:
        if self._failure:
            raise self._failure

    def drain(self) -> None:
        """Hand over the pool's events. The engine calls this before it writes to the pages."""
        if not (events := self._kv.take_events()):
            return
        room = BACKLOG_BYTES // self.tiers.block_bytes - (self._handed_over - self._stored)
        leaving = [e for e in events if e.left is not None] if self.tiers.lower else []
        leaving = leaving[max(0, len(leaving) - room) :]  # Leaves come first, and matter least.
        read = self._read([(e.entry, e.left) for e in leaving if e.left is not None])
        self._handed_over += len(leaving)
        self._submit(partial(self._apply, events, read, len(leaving)))

    async def set_shares(self, shares: Mapping[str, Share]) -> None:
        def on_engine() -> Future[None]:
            self._engine.scheduler.set_shares(shares)
            self.drain()
            return self._submit(partial(self.tiers.set_shares, shares))

        await asyncio.shield(asyncio.wrap_future(await self._engine.call(on_engine)))

    async def export(self, keys: Sequence[BlockHash], start: int) -> list[bytes]:
        blocks = await asyncio.wrap_future(await self._engine.call(partial(self.read, keys, start)))
        sealing = (seal(e.key, e.parent, e.depth, payload) for e, payload in blocks)
        return await asyncio.to_thread(list, sealing)

    def read(self, keys: Sequence[BlockHash], start: int) -> Future[Blocks]:
        """On the engine's thread: one batch from `keys[start]` on, from whichever tier has it."""
        self.drain()
        if blocks := self._pool.match(keys[start : start + self.batch]):
            return self._submit(self._read([(self._pool.entry(block), block) for block in blocks]))
        return self.read_lower(keys, start)

    def read_lower(self, keys: Sequence[BlockHash], start: int) -> Future[Blocks]:
        """Ahead of the evictions that haven't been drained, which could push these blocks down."""
        return self._submit(partial(self.tiers.read, keys[start : start + self.batch]))

    async def insert(self, chain: Chain, start: int, sealed: Sequence[bytes | memoryview]) -> int:
        payloads = await self.unseal(chain.keys[start:], sealed)

        def write(blocks: list[int], first: int) -> bool:
            return self.write(blocks, payloads[first - start :][: len(blocks)])

        stop = start + len(sealed)
        held = await self._engine.call(partial(self._kv.insert, chain, start, stop, write))
        await self._engine.call(self.drain)  # so that whoever asks next finds them
        return held

    async def fill(
        self, request: RequestState, start: int, payloads: Sequence[memoryview], came_back: bool
    ) -> bool:
        """Put blocks from `start` on into a request's own, if it still awaits them."""

        def on_engine() -> bool:
            there = request.computed == start * self._engine.scheduler.config.block_size
            if not (request.waiting_for_kv and request.blocks and there and request.publishes):
                return False
            if not self.write(request.blocks[start : start + len(payloads)], payloads):
                return False
            self._kv.cache_loaded(request, len(payloads), self.tiers.priority, came_back)
            return True

        return await self._engine.call(on_engine)

    async def locate(self, chains: Sequence[Sequence[BlockHash]]) -> list[list[int]]:
        """The tier of each leading block that a request could reuse, for each chain of keys."""
        spec, has = self._kv.spec, self.tiers.best.__contains__

        def usable(keys: Sequence[BlockHash]) -> list[int]:
            tiers = self.tiers_of(keys)
            return tiers[: spec.resumable(keys[: len(tiers)], has)]

        return await asyncio.wrap_future(self._submit(lambda: list(map(usable, chains))))

    def tiers_of(self, keys: Sequence[BlockHash]) -> list[int]:
        tiers = []
        for key in keys:
            if (tier := self.tiers.best.get(key)) is None:
                break
            tiers.append(tier)
        return tiers

    async def entries(self, tenant: str) -> list[tuple[Entry, int]]:
        return await asyncio.wrap_future(self._submit(partial(self.tiers.entries, tenant)))

    async def hottest(self, tenant: str | None, blocks: int) -> list[Chain]:
        held = await self._engine.call(self._pool.entries)
        entries = [e for e in held if tenant in (None, e.tenant)]
        return await asyncio.to_thread(hottest_chains, entries, blocks)

    async def persist(self) -> None:
        """Copy what is on the device and in host memory to the disk tier, if there is one."""
        if not any(tier.number == DISK for tier in self.tiers.lower):
            return

        def on_engine(entries: Sequence[Entry]) -> Future[None]:
            present = [(e, block) for e in entries for block in self._pool.match([e.key])]
            read = self._read(present)
            return self._submit(lambda: self.tiers.persist(read()))

        held = await self._engine.call(self._pool.entries)
        entries = sorted(held, key=lambda e: e.rank, reverse=True)
        for first in range(0, min(len(entries), self.tiers.lower[-1].total), self.batch):
            batch = entries[first : first + self.batch]
            await asyncio.wrap_future(await self._engine.call(partial(on_engine, batch)))
        await asyncio.wrap_future(self._submit(self.tiers.persist_host))

    async def close(self) -> None:
        for tier in self.tiers.lower:
            await asyncio.wrap_future(self._submit(tier.store.close))

    async def unseal(
        self, keys: Sequence[BlockHash], sealed: Sequence[bytes | memoryview]
    ) -> list[memoryview]:
        sizes = repeat(self.tiers.block_bytes)
        return await asyncio.to_thread(list, map(unseal, sealed, keys, sizes))

    def write(self, blocks: Sequence[int], payloads: Sequence[memoryview]) -> bool:
        """On the engine's thread."""
        self.drain()
        try:
            self._engine.runner.submit(StepPlan(kv_operations=[WriteBlocks(blocks, payloads)]))
        except MemoryError as error:
            logger.warning("No memory to copy %d blocks, which are misses: %s", len(blocks), error)
            return False
        return True

    def _read(self, blocks: Sequence[tuple[Entry, int]]) -> Callable[[], Blocks]:
        """On the engine's thread. The result, called on another, gives their KV."""
        places, size = [block for _, block in blocks], self.batch
        reads = [ReadBlocks(places[at : at + size]) for at in range(0, len(places), size)]
        try:
            future = self._engine.runner.submit(StepPlan(kv_operations=[*reads]))
        except MemoryError as error:
            logger.warning("No memory to copy %d blocks, which are misses: %s", len(blocks), error)
            return list
        entries = [entry for entry, _ in blocks]
        return lambda: list(zip(entries, future.result().payloads, strict=True))

    def _apply(self, events: Sequence[BlockEvent], read: Callable[[], Blocks], count: int) -> None:
        blocks = {entry.key: payload for entry, payload in read()}
        for event in events:
            if event.stored:
                self.tiers.stored(event.entry)
            else:
                self.tiers.evicted(event.entry, blocks.get(event.entry.key))
        self._stored += count

    def _submit(self, work: Callable[[], T]) -> Future[T]:
        def run() -> T:
            try:
                return work()
            except Exception as error:  # The tiers can't be trusted after this.
                self._failure = error
                raise
            finally:
                if listings := self.tiers.take_listings():
                    self._announce(listings)

        return self._worker.submit(run)
