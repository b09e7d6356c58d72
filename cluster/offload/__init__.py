"""Keeps work that grows with a request off the event loop, and makes it wait its tenant's turn.

A thread will do for Python code, and for native code that lets go of the GIL. One long native call
that holds it, such as parsing JSON, needs a process: see `forks.py`.
"""

import asyncio
import os
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from cluster.offload.forks import forked

T = TypeVar("T")

LARGE = 4096  # values, which take the event loop a few milliseconds at most
TURNS = max(1, (os.cpu_count() or 1) // 4)  # of a tenant at once, for small work and for large
_THREADS = ThreadPoolExecutor(512)  # so many that one waits for its own turn, and for nothing else
_turns = WeakValueDictionary[tuple[object, ...], asyncio.Semaphore]()  # while in use


def turns_of(tenant: str, work: str, count: int) -> asyncio.Semaphore:
    key = asyncio.get_running_loop(), tenant, work
    return _turns.setdefault(key, asyncio.Semaphore(count))


async def take_turn(tenant: str) -> None:
    """Let one caller of each tenant through in each round of the loop, however many have come."""
    async with turns_of(tenant, "loop", 1):
        await asyncio.sleep(0)


async def in_thread(tenant: str, work: Callable[..., T], *args: Any, large: bool = True) -> T:
    """The turn lasts until the work ends, even if its caller has left."""

    def release(done: asyncio.Future[T]) -> None:
        done.exception()  # or asyncio would log it, if the caller has left
        turn.release()

    await (turn := turns_of(tenant, "large" if large else "small", TURNS)).acquire()
    running = asyncio.get_running_loop().run_in_executor(_THREADS, work, *args)
    running.add_done_callback(release)
    return await asyncio.shield(running)


async def in_process(tenant: str, work: Callable[..., T], *args: Any) -> T:
    """Unless `args` are small: then it is done here and now."""
    return await in_thread(tenant, forked, work, *args) if is_large(args) else work(*args)


def sparing_gil(work: Callable[..., T], *args: Any) -> T:
    """`in_process`, for a caller that is on a thread already."""
    return forked(work, *args) if is_large(args) else work(*args)


def is_large(value: object) -> bool:
    """Counts values, but no more than it has to. Bytes are taken for JSON."""
    left, pending = LARGE, [value]
    while pending:
        kind = type(value := pending.pop())
        if kind is str:
            left -= len(value) >> 4  # type: ignore[arg-type]
        elif isinstance(value, dict | list | tuple | array):
            if (left := left - len(value)) >= 0 and not _is_token_ids(value):
                pending += [*value, *value.values()] if isinstance(value, dict) else value
        elif isinstance(value, bytes):
            if (left := left - (len(value) >> 8)) >= 0:
                left -= value.count(b",") + value.count(b"[") + value.count(b"{")
        elif hasattr(value, "__dict__") and not callable(value):
            pending.append(vars(value))
        if left < 0:
            return True
    return False


def _is_token_ids(values: Any) -> bool:
    return len(values) > 64 and set(map(type, values)) == {int}
