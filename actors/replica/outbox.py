"""Turns the engine's updates into few messages: each costs Ray a millisecond or two of CPU."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator, Callable

from actors.engine.request import Update
from actors.protocol import HEARTBEAT_SECONDS, EngineOutput, TokenLogprobs

MOST_SCORES = 4096  # in a bundle, since gRPC stops at 4 MB


class Outbox:
    """One request's unsent tokens. The first and the last go at once, the rest in bundles."""

    def __init__(self, replica: str, interval: Callable[[], float]) -> None:
        self._interval = interval
        self._replica = replica
        self._unsent: deque[Update] = deque()
        self._ready = asyncio.Event()
        self._quiet_until = 0.0

    def put(self, update: Update) -> None:
        self._unsent.append(update)
        now = asyncio.get_running_loop().time()
        if update.token is None or update.finish_reason:
            self._ready.set()
        elif now >= self._quiet_until:
            self._quiet_until = now + self._interval()
            self._ready.set()

    async def messages(self) -> AsyncIterator[EngineOutput]:
        pause = HEARTBEAT_SECONDS
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._ready.wait()
            yield (message := self._bundle())
            if message.finish_reason:
                return
            pause = message.next_within(pause)

    def _bundle(self) -> EngineOutput:
        tokens, scores, cached, reason = list[int](), list[TokenLogprobs](), None, None
        while self._unsent and not reason and len(scores) < MOST_SCORES:
            _, token, reason, cached, more = self._unsent.popleft()
            tokens += [] if token is None else [token]
            scores += more
        if not self._unsent:
            self._ready.clear()
        return EngineOutput(self._replica, tokens, cached, reason, scores)
