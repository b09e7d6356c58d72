"""An engine with its tiers, as the event loop sees it."""

import asyncio
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from actors.engine.core import Engine
from actors.engine.plan import Runner
from actors.engine.scheduler import Scheduler
from actors.kv_transfer.loader import KVLoader
from actors.kv_transfer.offloader import KVOffloader
from actors.protocol import (
    EngineError,
    EngineOutput,
    EngineRequest,
    Fork,
    Peer,
    Reading,
    Running,
    parent_of,
)
from actors.replica.recent import RecentPrompts
from cache.chains import Holder
from cache.keys import BlockHash
from cache.tiers import DEVICE, TIER_NAMES, Listing, Tiers


class _Open(NamedTuple):
    request: EngineRequest
    on_output: Callable[[EngineOutput], None]
    generated: list[int]


class AsyncEngine:
    """`add` and `abort` are as `EngineClient`'s."""

    def __init__(
        self,
        id: str,
        scheduler: Scheduler,
        runner: Runner,
        tiers: Tiers,
        reach: Callable[[Peer], Holder],
        announce: Callable[[list[Listing]], None],
        stuck_seconds: float,
    ) -> None:
        soon = asyncio.get_running_loop().call_soon_threadsafe
        self._id, self._scheduler, self._recent = id, scheduler, RecentPrompts()
        self._open: dict[str, _Open] = {}
        self.core = Engine(scheduler, runner, lambda new: soon(self._receive, new), stuck_seconds)
        self.offloader = KVOffloader(self.core, tiers, lambda new: soon(announce, new))
        KVLoader(self.core, self.offloader, reach)

    def add(self, request: EngineRequest, on_output: Callable[[EngineOutput], None]) -> None:
        self._open[request.id] = _Open(request, on_output, [])
        self.core.add(request)

    def abort(self, request_id: str) -> None:
        self.core.abort(request_id)

    async def running(self) -> list[Running]:
        """Without waiting for the step under way, which may be the operator's very concern."""
        scheduler = self._scheduler
        return [
            Running(
                id=parent_of(request.id),
                tenant=request.tenant,
                replica=self._id,
                state="running" if request in scheduler.running else "waiting",
                seconds=round(scheduler.clock() - request.arrived_at, 3),
                prompt_tokens=len(request.prompt),
                completion_tokens=request.generated,
            )
            for request in scheduler.requests.copy().values()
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
        return await asyncio.wrap_future(self.core.ask(self._reading))

    def _reading(self) -> Reading:
        scheduler, pool, lower = self._scheduler, self._scheduler.pool, self.offloader.tiers.lower
        running = Counter(request.tenant for request in scheduler.running)
        waiting = Counter(request.tenant for request in scheduler.requests.values()) - running
        tenants = {t: (running[t], waiting[t], pool.accounts.usage(t)) for t in pool.shares}
        sizes = {TIER_NAMES[DEVICE]: (pool.total - pool.free, pool.total)}
        sizes |= {TIER_NAMES[tier.number]: (len(tier.entries), tier.total) for tier in lower}
        reading = Reading(tenants, sizes, pool.held, scheduler.hits, scheduler.preemptions)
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
