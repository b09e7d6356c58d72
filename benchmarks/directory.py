"""The time to route an 8,000-token prompt from its keys, with a million entries in Redis."""

import asyncio
import gc
import random
import subprocess
import tempfile
import time
from statistics import median, quantiles
from types import SimpleNamespace
from typing import Any
from unittest.mock import Mock

from actors.config import EngineSettings, ModelInfo
from actors.protocol import EngineRequest
from benchmarks.harness import report
from cache.connection import REDIS_ERRORS, RedisAddress
from cache.directory import Directory
from cluster.config import RoutingConfig
from cluster.control.embedded_redis import find_binary
from cluster.requests.placement import Placer
from cluster.routing.inflight import InflightTracker

ENTRIES, BLOCKS, COMMON_BLOCKS = 1_000_000, 500, 32  # Every replica has the system prompt.
INFO = ModelInfo("", 1, frozenset(), {}, EngineSettings(block_size=16))


def fleet_of(replicas: int) -> Any:
    members: dict[str, Any] = {}
    pool = SimpleNamespace(name="shared", members=lambda: members)
    for id in map(str, range(replicas)):
        inflight, model = InflightTracker(id, ENTRIES // replicas), SimpleNamespace(info=INFO)
        members[id] = SimpleNamespace(inflight=inflight, pool=pool, model=model, client=Mock())
    return SimpleNamespace(
        wait_for_pool=lambda *_: asyncio.sleep(0, pool), holders=lambda *_: members
    )


async def measure(url: str, replicas: int) -> list[list[float]]:
    """Milliseconds, in three rounds."""
    async with RedisAddress(url, "").connect() as redis:
        await redis.flushall()
        directory, fleet = Directory(redis, "", lease=3600), fleet_of(replicas)
        common, chains = [random.randbytes(16) for _ in range(COMMON_BLOCKS)], []
        for number in range(ENTRIES // (BLOCKS - COMMON_BLOCKS)):
            chains.append(common + [random.randbytes(16) for _ in range(BLOCKS - COMMON_BLOCKS)])
            await directory.update("t", str(number % replicas), dict.fromkeys(chains[-1], 0), ())
        placer, prompt = Placer(fleet, directory, RoutingConfig()), [0] * (16 * BLOCKS + 1)
        gc.freeze()  # or a collection walks `chains` for longer than a lookup may take

        async def route() -> float:
            number = random.randrange(len(chains))
            order, began = (
                EngineRequest("", "t", prompt, b"", chains[number], 16),
                time.perf_counter(),
            )
            survey = await placer.survey(order, INFO)
            with placer.place(order, survey, survey.pool) as placement:
                assert placement.replica == str(number % replicas)
                return 1000 * (time.perf_counter() - began)

        return [[await route() for _ in range(min(300, 50_000 // replicas))] for _ in range(3)]


async def wait_for(url: str) -> None:
    async with asyncio.timeout(10), RedisAddress(url, "").connect() as redis:
        while True:
            try:
                await redis.ping()
                return
            except REDIS_ERRORS:
                await asyncio.sleep(0.05)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        options = "--port", "0", "--unixsocket", f"{folder}/socket", "--save", "", "--dir", folder
        url, command = f"unix://{folder}/socket", [str(find_binary()), *options]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
            try:
                asyncio.run(wait_for(url))
                runs = {f"{n} replicas": asyncio.run(measure(url, n)) for n in (8, 64, 512)}
            finally:
                server.kill()
    medians = {side: list(map(median, rounds)) for side, rounds in runs.items()}
    tails = {side: [quantiles(each, n=100)[-1] for each in rounds] for side, rounds in runs.items()}
    report("directory", {"median (ms)": medians, "p99 (ms)": tails}, entries=ENTRIES)


if __name__ == "__main__":
    main()
