"""Offers the real model ten times the cold prompts that it can take. Does it keep its pace?"""

import argparse
import asyncio
import random
import time
from collections import defaultdict

import aiohttp
import numpy as np

from benchmarks.cluster import running_cluster
from benchmarks.harness import Samples, random_tokens, report

PROMPT_TOKENS, OUTPUT_TOKENS, OVERLOAD = 512, 4, 10
OPTIONS = {"temperature": 0, "ignore_eos": True, "stream": True}
CLIENTS = 8  # enough to keep the replicas busy
WARM_UP_SECONDS = 8


class Load:
    def __init__(self, client: aiohttp.ClientSession) -> None:
        # When their first tokens came. Their last ones come in bursts, which would skew a rate.
        self.answered: list[float] = []
        self.refusals: list[float] = []  # how long each took
        self._client = client

    async def send(self) -> None:
        began = time.perf_counter()
        body = {"prompt": random_tokens(PROMPT_TOKENS), "max_tokens": OUTPUT_TOKENS}
        async with self._client.post("/v1/completions", json=body | OPTIONS) as response:
            first_token, events = time.perf_counter(), await response.text()
        if response.status == 429:
            self.refusals.append(time.perf_counter() - began)
        elif '"finish_reason":"length"' in events:
            self.answered.append(first_token)
        else:
            raise RuntimeError(events)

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
            counted = sorted(moment for moment in self.answered if moment > began)
            for task in tasks:
                task.cancel()
        await asyncio.sleep(5)  # for the replicas to drop what was cancelled
        return (len(counted) - 1) / (counted[-1] - counted[0])


async def measure(url: str, seconds: float, results: dict[str, Samples]) -> None:
    """The best pace is taken before and after, as the machine's speed drifts."""
    # The clients share the replicas' cores, and httpx gets slow with hundreds of connections.
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as client:
        before, flood = await Load(client).pace(seconds / 2, CLIENTS), Load(client)
        results["requests/s"]["overloaded"].append(await flood.pace(seconds, 0, OVERLOAD * before))
        after = await Load(client).pace(seconds / 2, CLIENTS)
    results["requests/s"]["best"].append((before + after) / 2)
    for share in 50, 99, 100:
        results["a refusal (ms)"][f"p{share}"].append(1000 * np.percentile(flood.refusals, share))
    print(f"{len(flood.answered)} answered, {len(flood.refusals)} refused", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=80)
    parser.add_argument("--queue-timeout", type=float, help="the tenant's")
    parser.add_argument("--replicas", type=int, default=2, help="of one thread each")
    parser.add_argument("--repeats", type=int, default=2)
    args = parser.parse_args()
    results: dict[str, Samples] = defaultdict(lambda: defaultdict(list))
    sizes = {"shared": {"replicas": args.replicas}, "engine": {"threads": 1}}
    with running_cluster(tenant_defaults={"queue_timeout": args.queue_timeout}, **sizes) as url:
        for _ in range(args.repeats):
            asyncio.run(measure(url, args.seconds, results))
    report("overload", results, **vars(args))


if __name__ == "__main__":
    main()
