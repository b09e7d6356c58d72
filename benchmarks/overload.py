"""Offers the real model ten times the cold prompts that it can take. Does it keep its pace?"""

import argparse
import asyncio
import random
import time
from collections import defaultdict

import httpx
import numpy as np

from benchmarks.cluster import client_of, complete, running_cluster
from benchmarks.harness import Samples, random_tokens, report

PROMPT_TOKENS, OUTPUT_TOKENS, OVERLOAD = 512, 4, 10
CLIENTS = 4, 16
WARM_UP_SECONDS = 8


class Load:
    def __init__(self, client: httpx.AsyncClient) -> None:
        self.answered: list[float] = []  # when
        self.refusals: list[float] = []  # how long each took
        self._client = client

    async def send(self) -> None:
        began = time.perf_counter()
        try:
            await complete(self._client, random_tokens(PROMPT_TOKENS), OUTPUT_TOKENS)
            self.answered.append(time.perf_counter())
        except httpx.HTTPStatusError as error:
            if error.response.status_code != 429:
                raise
            self.refusals.append(time.perf_counter() - began)

    async def pace(self, seconds: float, clients: int = 0, arrivals: float = 0) -> float:
        """Answers a second, with `clients` that each wait for theirs, or `arrivals` a second."""
        began, tasks = time.perf_counter() + WARM_UP_SECONDS, list[asyncio.Task[None]]()

        async def in_turn() -> None:
            while True:
                await self.send()

        async with asyncio.TaskGroup() as group:
            tasks += [group.create_task(in_turn()) for _ in range(clients)]
            due = time.perf_counter()
            while (
                due := due + (random.expovariate(arrivals) if arrivals else 1)
            ) < began + seconds:
                await asyncio.sleep(due - time.perf_counter())
                tasks += [group.create_task(self.send())] if arrivals else []
            counted = [moment for moment in self.answered if moment > began]
            for task in tasks:
                task.cancel()
        await asyncio.sleep(3)  # for the replicas to drop what was cancelled
        return (len(counted) - 1) / (counted[-1] - counted[0])


async def measure(url: str, seconds: float, results: dict[str, Samples]) -> None:
    async with client_of(url) as client:
        best = max([await Load(client).pace(seconds / 2, clients=count) for count in CLIENTS])
        flood = Load(client)
        results["requests/s"]["overloaded"].append(await flood.pace(seconds, 0, OVERLOAD * best))
    results["requests/s"]["best"].append(best)
    for share in 50, 99, 100:
        results["a refusal (ms)"][f"p{share}"].append(1000 * np.percentile(flood.refusals, share))
    print(f"{len(flood.answered)} answered, {len(flood.refusals)} refused", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=80)
    parser.add_argument("--queue-timeout", type=float, help="the tenant's")
    parser.add_argument("--repeats", type=int, default=2)
    args = parser.parse_args()
    results: dict[str, Samples] = defaultdict(lambda: defaultdict(list))
    with running_cluster(tenant_defaults={"queue_timeout": args.queue_timeout}) as url:
        for _ in range(args.repeats):
            asyncio.run(measure(url, args.seconds, results))
    report("overload", results, **vars(args))


if __name__ == "__main__":
    main()
