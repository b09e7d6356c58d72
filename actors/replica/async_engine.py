"""An engine with its tiers, as the event loop sees it."""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from actors.engine.cacheless import cache_manager
from actors.engine.core import Engine
from actors.engine.plan import Runner
from actors.engine.scheduler import Scheduler
from actors.kv_transfer.handover import hand_over, pull, warm_up
from actors.kv_transfer.loader import KVLoader
from actors.kv_transfer.offloader import KVOffloader
from actors.kv_transfer.remote import Remote
from actors.protocol import (
    EngineError,
    EngineOutput,
    EngineRequest,
    Fork,
    LinkAddress,
    LoadReport,
    Reading,
    ReplicaInfo,
    Running,
    parent_of,
)
from actors.replica.link_client import LinkClient
from actors.replica.load import LoadReporter
from actors.replica.recent import RecentPrompts
from actors.replica.standing import PrefillSpeed, Standing
from cache.chains import Chain
from cache.keys import BlockHash
from cache.latest import Latest
from cache.tiers import DEVICE, DISK, HOST, TIER_NAMES, Listing, Tiers


class _Open(NamedTuple):
    request: EngineRequest
    on_output: Callable[[EngineOutput], None]
    generated: list[int]


class AsyncEngine:
    """What the link serves. Its public coroutines, and some of its offloader's, are the RPCs."""

    def __init__(
        self,
        info: ReplicaInfo,
        runner: Runner,
        tiers: Tiers,
        tokenizer: Callable[[], dict[str, bytes]],
    ) -> None:
        soon, model = asyncio.get_running_loop().call_soon_threadsafe, info.model
        kv = cache_manager(model)
        self._scheduler = scheduler = Scheduler(model.settings, kv, model.double_cost_context)
        self._info, self._tokenizer, self._recent = info, tokenizer, RecentPrompts()
        self._open: dict[str, _Open] = {}
        self._listings, self._leaving = asyncio.Queue[list[Listing]](), False
        self._peers = Latest[LinkAddress, LinkClient](1024)
        self.core = Engine(
            scheduler, runner, lambda new: soon(self._receive, new), model.settings.step_timeout
        )
        self.offloader = KVOffloader(
            self.core, tiers, lambda new: soon(self._listings.put_nowait, new)
        )
        self._reporter, self._speed = LoadReporter(scheduler), PrefillSpeed()
        self._loader = KVLoader(self.core, self.offloader, self._reach)

    def add(self, request: EngineRequest, on_output: Callable[[EngineOutput], None]) -> None:
        if self._leaving:
            on_output(
                EngineOutput.failure(request.id, EngineError("replica", "refused", "it left"))
            )
        else:
            self._open[request.id] = _Open(request, on_output, [])
            self.core.add(request)

    def abort(self, request_id: str, error: EngineError | None = None) -> None:
        self.core.abort(request_id, error)

    async def rpc(self, method: str, *args: object) -> Any:
        return await (getattr(self, method, None) or getattr(self.offloader, method))(*args)

    async def describe(self) -> ReplicaInfo:
        tiers = {
            TIER_NAMES[tier.number]: {"total": tier.total, "cached": len(tier.entries)}
            for tier in self.offloader.tiers.lower
        }
        adapters = self._scheduler.adapters.loaded
        return replace(self._info, load=self.core.load, tiers=tiers, adapters=adapters)

    async def tokenizer(self) -> dict[str, bytes]:
        return await asyncio.to_thread(self._tokenizer)

    async def check_health(self) -> None:
        self.core.check_health()
        self.offloader.check_health()

    async def listings(self) -> list[Listing]:
        """Waits for changes to which blocks are here."""
        batches = [await self._listings.get()]
        batches += [self._listings.get_nowait() for _ in range(self._listings.qsize())]
        return [listing for batch in batches for listing in batch]

    async def exchange_load(self, remote: dict[str, int]) -> tuple[dict[str, int], LoadReport]:
        return await self.core.call(partial(self._reporter.exchange, remote))

    async def warm_up(self, donors: list[LinkAddress], tenant: str | None) -> None:
        await warm_up(
            self.offloader, [*map(self._reach, donors)], tenant, self._scheduler.pool.total
        )

    async def pull(self, chain: Chain, donor: LinkAddress) -> None:
        await pull(self.offloader, self._reach(donor), chain)

    async def standing(self, tenants: list[str]) -> Standing:
        return await self.core.call(partial(self._standing, tenants))

    async def drain(self) -> None:
        """Return once no request is left, and take no more. Serve knows of none of them."""
        while self._open:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        self._leaving = True

    async def hand_over(self, heirs: list[LinkAddress]) -> None:
        passing = hand_over(self.offloader, [*map(self._reach, heirs)], self._scheduler.pool.total)
        await asyncio.gather(self.offloader.persist(), passing)
        await self.offloader.close()

    async def running(self) -> list[Running]:
        """Without waiting for the step under way, which may be the operator's very concern."""
        scheduler = self._scheduler
        return [
            Running(
                id=parent_of(request.id),
                tenant=request.tenant,
                replica=self._info.id,
                state="running" if request in scheduler.running else "waiting",
                seconds=round(scheduler.clock() - request.arrived_at, 3),
                prompt_tokens=len(request.prompt),
                completion_tokens=request.generated,
            )
            for request in scheduler.requests.copy().values()
            if not request.finish_reason
        ]

    async def cancel(self, parent: str) -> bool:
        """End all the choices of a caller's request. Returns whether any was here."""
        ids = [id for id in self._open if parent_of(id) == parent]
        for id in ids:
            self.core.abort(id, EngineError("request", "cancelled"))
        return bool(ids)

    async def fork(self, root: BlockHash, prompt: list[int]) -> Fork:
        self._recent.keep(self._scheduler.pool.shares.copy())
        return self._recent.fork(root, prompt)

    async def read_metrics(self) -> Reading:
        self._recent.keep(self._scheduler.pool.shares.copy())
        return await self.core.call(self._reading)

    def _reach(self, address: LinkAddress) -> Remote:
        client = self._peers.get(address) or LinkClient(address)
        if evicted := self._peers.put(address, client):
            evicted.close()
        return Remote(client)

    def _standing(self, tenants: list[str]) -> Standing:
        pool, pacer = self._scheduler.pool, self._scheduler.pacer
        prefill = self._speed.read(
            pacer.prefill_seconds, pacer.prefill_work, self._scheduler.clock()
        )
        room = pool.accounts.rooms(tenants, pool.free)
        depth = 1 + sum(tier.total for tier in self.offloader.tiers.lower) / pool.total
        capacity = {t: int(depth * (room[t] + pool.accounts.usage(t))) for t in tenants}
        host, disk = map(self._loader.seconds_per_token, (HOST, DISK))
        return Standing(prefill, host, disk, room, capacity)

    def _reading(self) -> Reading:
        scheduler, pool, lower = self._scheduler, self._scheduler.pool, self.offloader.tiers.lower
        running = Counter(request.tenant for request in scheduler.running)
        waiting = Counter(request.tenant for request in scheduler.requests.values()) - running
        tenants = {t: (running[t], waiting[t], pool.accounts.usage(t)) for t in pool.shares}
        sizes = {TIER_NAMES[DEVICE]: (pool.total - pool.free, pool.total)}
        sizes |= {TIER_NAMES[tier.number]: (len(tier.entries), tier.total) for tier in lower}
        speculator = scheduler.speculator
        drafts = speculator.drafted, speculator.accepted
        reading = Reading(tenants, sizes, pool.held, scheduler.hits, scheduler.preemptions, *drafts)
        speculator.drafted, speculator.accepted = Counter(), Counter()
        scheduler.hits, scheduler.preemptions = Counter(), Counter()
        return reading

    def _receive(self, outputs: list[EngineOutput]) -> None:
        for output in outputs:
            request, on_output, generated = self._open[output.request_id]
            generated += output.token_ids
            on_output(output)
            if output.finish_reason:
                del self._open[request.id]
                share = self._scheduler.pool.shares.get(request.tenant)
                if generated and share and share.cap:
                    self._recent.add(request, generated)
