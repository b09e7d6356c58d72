"""Work that a long-lived process repeats in the background."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any

from redis import RedisError

logger = logging.getLogger("ray.serve")
Chore = Callable[[], Awaitable[object]]


def start_chores(*chores: tuple[Chore, float]) -> list[asyncio.Task[None]]:
    """Repeat each, with its number of seconds between two runs."""
    return [asyncio.create_task(_repeat(*chore)) for chore in chores]


async def stop(tasks: Iterable[asyncio.Task[Any]]) -> None:
    """Cancel them until they end: redis-py can swallow a cancellation that meets its answer."""
    left = set(tasks)
    while left:
        for task in left:
            task.cancel()
        _, left = await asyncio.wait(left, timeout=1)


async def _repeat(work: Chore, seconds: float) -> None:
    while True:
        try:
            await work()
        except (RedisError, ConnectionError, TimeoutError):  # but not a disk's errors
            pass  # The supervisor reports that, once.
        except Exception:
            logger.exception("A chore failed, and will run again.")
            await asyncio.sleep(5)
        await asyncio.sleep(seconds)


def pauses() -> Iterator[float]:
    """Between two looks at a result that hasn't changed."""
    pause = 0.02
    while True:
        yield pause
        pause = min(1.3 * pause, 0.25)
