"""Tells the pool what this replica does, and charges tenants here for what the others did."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Mapping
from functools import partial

from actors.engine import Engine
from actors.gauges import Gauge
from cache.board import Board, Post
from cache.connection import REDIS_ERRORS

BUSY_SECONDS, IDLE_SECONDS = 0.25, 1.0


class Tally:
    """Turns the other replicas' running totals into what is new."""

    def __init__(self, replica: str) -> None:
        self._replica = replica
        self._seen: dict[str, Counter[str]] = {}

    def news(self, posts: Mapping[str, Post]) -> Counter[str]:
        totals = {
            who: Counter(post.computed) for who, post in posts.items() if who != self._replica
        }
        new = (total - self._seen.get(who, total) for who, total in totals.items())
        news, self._seen = sum(new, Counter[str]()), totals
        return news


async def keep_in_touch(
    engine: Engine, gauge: Gauge, board: Board, pool: str, replica: str
) -> None:
    tally, remote = Tally(replica), Counter[str]()
    while True:
        post = await asyncio.wrap_future(engine.ask(partial(gauge.read, remote)))
        remote = Counter()
        with contextlib.suppress(*REDIS_ERRORS):  # Each replica is then fair on its own.
            remote = tally.news(await board.of_pool(pool, replica, post))
        await asyncio.sleep(BUSY_SECONDS if post.requests else IDLE_SECONDS)
