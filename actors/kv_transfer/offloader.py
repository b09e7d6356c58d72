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
from cache.sealing import seal, unseal
from cache.shares import Share
from cache.tiers import DISK, Listing, Tiers

logger = logging.getLogger("ray.serve")
T = TypeVar("T")
BATCH_BYTES = 64 << 20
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
        self._batch = max(1, BATCH_BYTES // tiers.block_bytes)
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
        sealed = self._read([(e.entry, e.left) for e in leaving if e.left is not None])
        self._handed_over += len(leaving)
        self._submit(partial(self._apply, events, sealed, len(leaving)))

    async def set_shares(self, shares: Mapping[str, Share]) -> None:
        def on_engine() -> Future[None]:
            self._engine.scheduler.set_shares(shares)
            self.drain()
            return self._submit(partial(self.tiers.set_shares, shares))

        await asyncio.shield(asyncio.wrap_future(await self._ask(on_engine)))

    async def export(self, keys: Sequence[BlockHash], start: int) -> list[bytes]:
        def on_engine() -> Future[list[bytes]]:
            self.drain()
            if blocks := self._pool.match(keys[start : start + self._batch]):
                sealed = self._read([(self._pool.entry(block), block) for block in blocks])
                return self._submit(lambda: list(sealed().values()))
            return self._submit(partial(self.tiers.read, keys[start : start + self._batch]))

        return await asyncio.wrap_future(await self._ask(on_engine))

    async def insert(self, chain: Chain, start: int, sealed: Sequence[bytes]) -> int:
        payloads = await self._unseal(chain.keys[start:], sealed)

        def write(blocks: list[int], first: int) -> None:
            self._write(blocks, payloads[first - start :][: len(blocks)])

        held = await self._ask(partial(self._kv.insert, chain, start, start + len(sealed), write))
        await self._ask(self.drain)  # so that whoever asks next finds them
        return held

    async def fill(
        self, request: RequestState, start: int, sealed: list[bytes], came_back: bool
    ) -> bool:
        """Put blocks from `start` on into a request's own, if it still awaits them."""
        payloads = await self._unseal(request.keys[start:], sealed)

        def on_engine() -> bool:
            there = request.computed == start * self._engine.scheduler.config.block_size
            if not (request.waiting_for_kv and request.blocks and there and request.publishes):
                return False
            self._write(request.blocks[start : start + len(sealed)], payloads)
            self._kv.cache_loaded(request, len(sealed), self.tiers.priority, came_back)
            return True

        return await self._ask(on_engine)

    async def locate(self, chains: Sequence[Sequence[BlockHash]]) -> list[list[int]]:
        """The tier of each leading block that is here, for each chain of keys."""
        return await asyncio.wrap_future(self._submit(lambda: list(map(self.tiers_of, chains))))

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
        entries = [e for e in await self._ask(self._pool.entries) if tenant in (None, e.tenant)]
        return await asyncio.to_thread(hottest_chains, entries, blocks)

    async def persist(self) -> None:
        """Copy what is on the device and in host memory to the disk tier, if there is one."""
        if not any(tier.number == DISK for tier in self.tiers.lower):
            return

        def on_engine(entries: Sequence[Entry]) -> Future[None]:
            present = [(e, block) for e in entries for block in self._pool.match([e.key])]
            sealed, by_key = self._read(present), {entry.key: entry for entry in entries}
            return self._submit(lambda: _persist(self.tiers, by_key, sealed()))

        entries = sorted(await self._ask(self._pool.entries), key=lambda e: e.rank, reverse=True)
        for first in range(0, min(len(entries), self.tiers.lower[-1].total), self._batch):
            batch = entries[first : first + self._batch]
            await asyncio.wrap_future(await self._ask(partial(on_engine, batch)))
        await asyncio.wrap_future(self._submit(self.tiers.persist_host))

    async def _unseal(self, keys: Sequence[BlockHash], sealed: Sequence[bytes]) -> list[memoryview]:
        sizes = repeat(self.tiers.block_bytes)
        return await asyncio.to_thread(list, map(unseal, sealed, keys, sizes))

    def _write(self, blocks: Sequence[int], payloads: Sequence[memoryview]) -> None:
        self.drain()
        self._engine.runner.submit(StepPlan(kv_operations=[WriteBlocks(blocks, payloads)]))

    def _read(self, blocks: Sequence[tuple[Entry, int]]) -> Callable[[], dict[BlockHash, bytes]]:
        """On the engine's thread. The result, called on another, gives them sealed."""
        places, size = [block for _, block in blocks], self._batch
        reads = [ReadBlocks(places[at : at + size]) for at in range(0, len(places), size)]
        try:
            future = self._engine.runner.submit(StepPlan(kv_operations=[*reads]))
        except MemoryError as error:
            logger.warning("No memory to copy %d blocks, which are misses: %s", len(blocks), error)
            return dict
        return lambda: {
            entry.key: seal(entry.key, entry.parent, entry.depth, payload)
            for (entry, _), payload in zip(blocks, future.result().payloads, strict=True)
        }

    def _apply(
        self, events: Sequence[BlockEvent], sealed: Callable[[], dict[BlockHash, bytes]], count: int
    ) -> None:
        blocks = sealed()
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

    async def _ask(self, command: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._engine.ask(command))


def _persist(
    tiers: Tiers, entries: Mapping[BlockHash, Entry], sealed: Mapping[BlockHash, bytes]
) -> None:
    for key, block in sealed.items():
        tiers.persist(entries[key], block)
