"""Work that a long-lived process repeats in the background."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from cache.connection import REDIS_ERRORS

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
        except REDIS_ERRORS:
            pass  # The supervisor reports that, once.
        except Exception:
            logger.exception("%s failed, and will run again.", work.__name__)
            await asyncio.sleep(5)
        await asyncio.sleep(seconds)
