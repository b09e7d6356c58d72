"""Turns the engine's updates into few messages: each costs Ray a millisecond or two of CPU."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from actors.messages import HEARTBEAT_SECONDS, Progress
from actors.request import Update


class Outbox:
    """One request's unsent tokens. The first and the last go at once, the rest in bundles."""

    def __init__(self, replica: str, interval: Callable[[], float]) -> None:
        self._interval = interval
        self._unsent = Progress(replica, [], None, None)
        self._ready = asyncio.Event()
        self._quiet_until = 0.0

    def put(self, update: Update) -> None:
        if update.token is not None:
            self._unsent.tokens.append(update.token)
        self._unsent = self._unsent._replace(
            cached_tokens=update.cached_tokens, finish_reason=update.finish_reason
        )
        now = asyncio.get_running_loop().time()
        if update.finish_reason or now >= self._quiet_until:
            self._quiet_until = now + self._interval()
            self._ready.set()

    async def messages(self) -> AsyncIterator[Progress]:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_SECONDS):
                    await self._ready.wait()
            self._ready.clear()
            message, self._unsent = self._unsent, self._unsent._replace(tokens=[])
            yield message
            if message.finish_reason:
                return
