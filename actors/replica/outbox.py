"""Turns a request's outputs into few messages: each costs Ray a millisecond or two of CPU."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from actors.protocol import EngineOutput, TokenLogprobs

HEARTBEAT_SECONDS, LONGEST_HEARTBEAT_SECONDS = 4.0, 64.0
MOST_LOGPROBS = 4096  # in a message, since gRPC stops at 4 MB


def next_within(message: EngineOutput, last: float) -> float:
    """How long a healthy replica may now be silent. A long queue's heartbeats would slow it."""
    return HEARTBEAT_SECONDS if message.token_ids else min(2 * last, LONGEST_HEARTBEAT_SECONDS)


class Outbox:
    """The first token and the last go at once, and the rest in bundles."""

    def __init__(self, request_id: str, interval: Callable[[], float]) -> None:
        self._id, self._interval, self._unsent = request_id, interval, deque[EngineOutput]()
        self._ready, self._quiet_until, self._pause = asyncio.Event(), 0.0, HEARTBEAT_SECONDS

    def put(self, output: EngineOutput) -> None:
        self._unsent.append(output)
        now = asyncio.get_running_loop().time()
        if not output.token_ids or output.finish_reason:
            self._ready.set()
        elif now >= self._quiet_until:
            self._quiet_until = now + self._interval()
            self._ready.set()

    async def take(self) -> EngineOutput:
        """The next message, which is empty if it is only a heartbeat."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._pause):
                await self._ready.wait()
        last, tokens, logprobs = EngineOutput(self._id), list[int](), list[TokenLogprobs]()
        while self._unsent and len(logprobs) < MOST_LOGPROBS:
            tokens += (last := self._unsent.popleft()).token_ids
            logprobs += last.logprobs
        if not self._unsent:
            self._ready.clear()
        message = replace(last, token_ids=tokens, logprobs=logprobs)
        self._pause = next_within(message, self._pause)
        return message
