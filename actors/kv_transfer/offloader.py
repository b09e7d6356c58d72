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
from typing import Any, Protocol, TypeVar

from actors.engine.core import Engine
from actors.engine.request import RequestState
from actors.engine.scheduler import Scheduler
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


class Copier(Protocol):
    block_bytes: int

    def snapshot(self, blocks: Sequence[int]) -> Callable[[], list[memoryview]]:
        """On the engine's thread. The blocks may then be overwritten; call the result elsewhere."""

    def stage(self, payloads: Sequence[memoryview]) -> Any:
        """Off the engine's thread: bring payloads next to the pages."""

    def write(self, blocks: Sequence[int], staged: Any, skip: int) -> None:
        """On the engine's thread: fill `blocks` with the staged payloads from the `skip`th on."""


class KVOffloader:
    """Implements `Holder`, which documents three of the methods."""

    engine: Engine  # set once it exists, as it needs `drain` to start

    def __init__(
        self,
        scheduler: Scheduler,
        copier: Copier,
        tiers: Tiers,
        announce: Callable[[list[Listing]], object],
    ) -> None:
        """`announce` is called on the worker's thread."""
        self.tiers = tiers
        self._scheduler, self._pool, self._copier = scheduler, scheduler.pool, copier
        self._announce = announce
        self._worker = ThreadPoolExecutor(1, "tiers")
        self._batch = max(1, BATCH_BYTES // copier.block_bytes)
        self._handed_over = self._stored = 0  # evicted blocks; each thread writes one of the two
        self._failure: BaseException | None = None
        self._submit(lambda: None)  # announces what was found on disk

    def check_health(self) -> None:
        if self._failure:
            raise self._failure

    def drain(self) -> None:
        """Hand over the pool's events. The engine calls this before it writes to the pages."""
        if not (events := self._pool.take_events()):
            return
        room = BACKLOG_BYTES // self._copier.block_bytes - (self._handed_over - self._stored)
        leaving = [e for e in events if e.left is not None] if self.tiers.lower else []
        leaving = leaving[max(0, len(leaving) - room) :]  # Leaves come first, and matter least.
        sealed = self._snapshot([(e.entry, e.left) for e in leaving if e.left is not None])
        self._handed_over += len(leaving)
        self._submit(partial(self._apply, events, sealed, len(leaving)))

    async def set_shares(self, shares: Mapping[str, Share]) -> None:
        def on_engine() -> Future[None]:
            self._scheduler.set_shares(shares)
            self.drain()
            return self._submit(partial(self.tiers.set_shares, shares))

        await asyncio.shield(asyncio.wrap_future(await self._ask(on_engine)))

    async def export(self, keys: Sequence[BlockHash], start: int) -> list[bytes]:
        def on_engine() -> Future[list[bytes]]:
            self.drain()
            if blocks := self._pool.match(keys[start : start + self._batch]):
                sealed = self._snapshot([(self._pool.entry(block), block) for block in blocks])
                return self._submit(lambda: list(sealed().values()))
            return self._submit(partial(self.tiers.read, keys[start : start + self._batch]))

        return await asyncio.wrap_future(await self._ask(on_engine))

    async def insert(self, chain: Chain, start: int, sealed: Sequence[bytes]) -> int:
        staged = await self._stage(chain.keys[start:], sealed) if sealed else None
        return await self._ask(partial(self._insert, chain, start, start + len(sealed), staged))

    async def fill(
        self,
        request: RequestState,
        keys: list[BlockHash],
        start: int,
        sealed: list[bytes],
        came_back: bool,
    ) -> bool:
        """Put the blocks of `keys` from `start` on into a request's own, if it awaits them."""
        stop, size = start + len(sealed), self._scheduler.limits.block_size
        staged = await self._stage(keys[start:], sealed)

        def on_engine() -> bool:
            waits = request.waiting_for_kv and request.blocks and request.computed == start * size
            if not (waits and request.publishes):
                return False
            self.drain()
            self._copier.write(request.blocks[start:stop], staged, 0)
            for index, key in enumerate(keys[start:stop], start):
                priority = self.tiers.priority(key)
                self._pool.publish(request.order.tenant, request.blocks, index, key, priority)
            self._pool.came_back(request.blocks[start:stop] if came_back else ())
            request.start_from(stop * size)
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
            sealed, by_key = self._snapshot(present), {entry.key: entry for entry in entries}
            return self._submit(lambda: _persist(self.tiers, by_key, sealed()))

        entries = sorted(await self._ask(self._pool.entries), key=lambda e: e.rank, reverse=True)
        for first in range(0, min(len(entries), self.tiers.lower[-1].total), self._batch):
            batch = entries[first : first + self._batch]
            await asyncio.wrap_future(await self._ask(partial(on_engine, batch)))
        await asyncio.wrap_future(self._submit(self.tiers.persist_host))

    async def _stage(self, keys: Sequence[BlockHash], sealed: Sequence[bytes]) -> Any:
        pairs, size = list(zip(sealed, keys, strict=False)), self._copier.block_bytes
        return await asyncio.to_thread(
            lambda: self._copier.stage([unseal(block, key, size) for block, key in pairs])
        )

    def _insert(self, chain: Chain, start: int, stop: int, staged: Any) -> int:
        pool, tenant, table = self._pool, chain.tenant, list[int]()
        if not self._scheduler.keeps_blocks_of(tenant, chain.generation):
            return 0
        pool.accounts.meet(tenant, self._scheduler.clock())
        matched = pool.match(chain.keys)
        revived = pool.cost(table, len(matched), matched)
        room = pool.free + pool.accounts.spare(tenant, stop - len(matched), revived)
        if chain.priority is not None and chain.priority <= pool.coldest():
            room = min(room, pool.free)
        stop = min(stop, len(chain.keys), len(matched) + room)
        if not start <= len(matched) < stop:
            return len(matched)
        pool.grow(tenant, table, stop, matched)
        self.drain()
        self._copier.write(table[len(matched) :], staged, len(matched) - start)
        for index in range(len(matched), stop):
            pool.publish(tenant, table, index, chain.keys[index])
        pool.release(tenant, table, priority=chain.priority)
        self.drain()
        return len(pool.match(chain.keys))

    def _snapshot(
        self, blocks: Sequence[tuple[Entry, int]]
    ) -> Callable[[], dict[BlockHash, bytes]]:
        batches = [blocks[i : i + self._batch] for i in range(0, len(blocks), self._batch)]
        try:
            snapshots = [self._copier.snapshot([block for _, block in batch]) for batch in batches]
        except MemoryError as error:
            logger.warning(
                "No memory to copy %d blocks, so they are misses: %s", len(blocks), error
            )
            return dict
        return lambda: {
            entry.key: seal(entry.key, entry.parent, entry.depth, payload)
            for batch, payloads in zip(batches, snapshots, strict=True)
            for (entry, _), payload in zip(batch, payloads(), strict=True)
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
        return await asyncio.wrap_future(self.engine.ask(command))


def _persist(
    tiers: Tiers, entries: Mapping[BlockHash, Entry], sealed: Mapping[BlockHash, bytes]
) -> None:
    for key, block in sealed.items():
        tiers.persist(entries[key], block)
