"""The orders that a replica has in hand, from a gateway's call to its last message."""

import asyncio
import time
from collections.abc import AsyncGenerator
from functools import partial
from typing import NamedTuple

from actors.engine.core import Engine, Report
from actors.engine.request import Equipment, Update
from actors.engine.scheduler import Scheduler
from actors.protocol import HEARTBEAT_SECONDS, EngineOutput, EngineRequest, Load, Running, call_of
from actors.replica.outbox import Outbox
from actors.replica.recent import RecentPrompts
from actors.worker.preprocessor import RequestPreprocessor

_MESSAGES_PER_SECOND = 50  # over all of a replica's streams
_LONGEST_BUNDLE_SECONDS = 0.5  # which makes for more messages, past 25 streams
_LAZY_BUNDLE_SECONDS = 2.0  # only so that work that is later cancelled gets counted
_RECEIPT_SECONDS = 0.1  # for a message to leave the process


class _Unready(NamedTuple):
    """An order whose grammar or adapter is still being prepared."""

    order: EngineRequest
    arrived_at: float
    equipping: asyncio.Future[Equipment]


class AsyncEngine:
    """Lives on the event loop."""

    engine: Engine  # set once it exists, as it needs `receive` to start

    def __init__(
        self, replica: str, scheduler: Scheduler, preprocessor: RequestPreprocessor
    ) -> None:
        self.load, self.recent = Load(), RecentPrompts()
        self._replica, self._scheduler, self._preprocessor = replica, scheduler, preprocessor
        self._outboxes: dict[str, Outbox] = {}
        self._unready: dict[str, _Unready] = {}

    async def run(self, order: EngineRequest, eager: bool) -> AsyncGenerator[EngineOutput]:
        """Run `order` until it ends or the caller leaves.

        Unless `eager`, nobody is waiting for the tokens between the first and the last.
        """
        heartbeat, equipment, output = (
            EngineOutput(self._replica, [], None, None),
            None,
            list[int](),
        )
        if order.suspect:  # If we die now, the gateway knows that it got this far.
            yield heartbeat
            await asyncio.sleep(_RECEIPT_SECONDS)
        if order.grammar or order.adapter:
            equipping = asyncio.ensure_future(self._preprocessor.equip(order))
            self._unready[order.id] = _Unready(order, time.monotonic(), equipping)
            try:
                while (await asyncio.wait([equipping], timeout=HEARTBEAT_SECONDS))[1]:
                    yield heartbeat  # An adapter may be downloading.
            finally:
                del self._unready[order.id]
                equipping.cancel()
            if equipping.cancelled():
                yield heartbeat._replace(finish_reason="cancelled")
                return
            equipment = equipping.result()
        self.engine.submit(order, equipment)
        interval = self._bundle_seconds if eager else lambda: _LAZY_BUNDLE_SECONDS
        outbox = self._outboxes[order.id] = Outbox(self._replica, interval)
        expiry = asyncio.create_task(self._expire(order, outbox))
        try:
            async for message in outbox.messages():
                output += message.tokens
                yield message
        finally:
            expiry.cancel()
            del self._outboxes[order.id]
            self.engine.cancel(order.id)
            if output and (share := self._scheduler.pool.shares.get(order.tenant)) and share.cap:
                self.recent.add(order, output)

    def receive(self, report: Report) -> None:
        self.load = report.load
        for update in report.updates:
            if outbox := self._outboxes.get(update.request_id):
                outbox.put(update)

    def listed(self) -> list[Running]:
        """Without waiting for the step under way, which may be the operator's very concern."""
        running, unready = self._scheduler.running, self._unready.values()
        return [
            self._row(request.order, request.arrived_at, request.generated, request in running)
            for request in self._scheduler.requests.copy().values()
        ] + [self._row(order, since, len(order.output), False) for order, since, _ in unready]

    def cancel(self, call_id: str) -> bool:
        """End all the choices of a call. Returns whether any was here."""
        ids = [id for id in self._outboxes if call_of(id) == call_id]
        for id in ids:
            self._outboxes[id].put(Update(id, None, "cancelled", 0))
        unready = [each for id, each in self._unready.items() if call_of(id) == call_id]
        stopped = [each.equipping.cancel() for each in unready]
        return bool(ids) or any(stopped)

    def _row(
        self, order: EngineRequest, arrived_at: float, generated: int, running: bool
    ) -> Running:
        return Running(
            id=call_of(order.id),
            tenant=order.tenant,
            replica=self._replica,
            state="running" if running else "waiting",
            seconds=round(time.monotonic() - arrived_at, 3),
            prompt_tokens=len(order.prompt),
            completion_tokens=generated,
        )

    async def _expire(self, order: EngineRequest, outbox: Outbox) -> None:
        await asyncio.sleep(order.queue_seconds)
        if await asyncio.wrap_future(self.engine.ask(partial(self._scheduler.expire, order.id))):
            outbox.put(Update(order.id, None, "expired", 0))

    def _bundle_seconds(self) -> float:
        return min(self.load.running / _MESSAGES_PER_SECOND, _LONGEST_BUNDLE_SECONDS)
