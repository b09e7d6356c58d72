"""An engine with its tiers and real threads, but no link and no Ray."""

import asyncio
from dataclasses import replace
from itertools import count, takewhile

from actors.engine.core import Engine
from actors.kv_transfer.loader import KVLoader
from actors.kv_transfer.offloader import KVOffloader
from benchmarks.scheduling import scheduler_for
from cache.sealing import HEADER_BYTES
from cache.stores import DiskStore, MemoryStore
from cache.tiers import DISK, HOST, Tiers

_ticks = count(1)


class Replica:
    """`host` and `disk` are its tiers' sizes in blocks. It fetches from `peer`, a `Holder`."""

    def __init__(self, runner, info, folder, host=0, disk=0, **settings):
        runner.copier.reserve(0)
        self.info, self.copier, loop = info, runner.copier, asyncio.get_running_loop()
        self.disk = DiskStore(folder, "pool") if disk else None
        sealed = self.copier.block_bytes + HEADER_BYTES
        sizes = [(HOST, MemoryStore(), host), (DISK, self.disk, disk)]
        stores = {tier: (store, n * store.footprint(sealed)) for tier, store, n in sizes if n}
        info = replace(info, settings=replace(info.settings, **settings))
        self.scheduler, self.peer, self.updates = scheduler_for(runner, info), None, asyncio.Queue()
        self.scheduler.pool._clock = _ticks.__next__  # one clock for all replicas

        def report(outputs):
            for output in outputs:
                loop.call_soon_threadsafe(self.updates.put_nowait, output)

        self.engine = Engine(self.scheduler, runner, report)
        self.offloader = KVOffloader(self.engine, Tiers(self.copier.block_bytes, stores), list)
        KVLoader(self.engine, self.offloader, lambda _: self.peer)

    async def outputs(self, request):
        self.engine.add(request)
        outputs = []
        while not (outputs and outputs[-1].finish_reason):
            outputs.append(await asyncio.wait_for(self.updates.get(), 200))
        assert not outputs[-1].error
        return outputs

    def preempt_at(self, generated):
        """Once, when a request has at least so many tokens."""
        scheduler, schedule = self.scheduler, self.scheduler.schedule

        def preempting():
            for request in [r for r in scheduler.running if r.generated >= generated]:
                scheduler.restart(request)
                scheduler.schedule = schedule
            return schedule()

        scheduler.schedule = preempting

    async def evict_all(self):
        pool, table = self.scheduler.pool, []

        def evict():
            pool.grow("nobody", table, pool.total)
            pool.release("nobody", table)
            self.offloader.drain()

        await asyncio.wrap_future(self.engine.ask(evict))
        await self.offloader.locate([])

    async def as_peer(self):
        """A copy of all its tenant's blocks, which outlives it."""
        keys = [entry.key for entry, _ in await self.offloader.entries("acme")]
        return Sealed({key: (await self.offloader.export([key], 0))[0] for key in keys})

    def stop(self):
        self.engine.stop()
        self.offloader.check_health()
        if self.disk and not self.disk._lock.closed:
            self.disk.close()


class Sealed(dict):
    async def export(self, keys, start):
        return [self[key] for key in takewhile(self.__contains__, keys[start:])]

    def resumable(self, keys, spec):
        return spec.resumable([*takewhile(self.__contains__, keys)], self.__contains__)
