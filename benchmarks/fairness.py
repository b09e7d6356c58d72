"""One tenant floods the shared pool, or runs a batch, while another chats. Does the second notice?

A fair cluster and a first-come-first-served one are started in turn, each alone on the machine.
"""

import argparse
import asyncio
import random
import time
from collections import defaultdict

import httpx
import numpy as np

from benchmarks.cluster import client_of, running_cluster
from benchmarks.costly import batch_of, start_batch
from benchmarks.harness import Samples, random_tokens, report
from cluster.bench.client import Answer, complete

FLOOD_REQUESTS, FLOOD_TOKENS, CHAT_TOKENS, OUTPUT_TOKENS = 32, 512, 64, 8
SETTLE_SECONDS, BATCH_LINES, LINE_TOKENS = 6, 20_000, 4


async def chat_for(client: httpx.AsyncClient, seconds: float, done: list[Answer]) -> float:
    """A chat about every two seconds, whether or not the last has ended. Returns the p90 in ms."""
    chats, stop = [], time.perf_counter() + seconds

    async def chat() -> float:
        done.append(await complete(client, random_tokens(CHAT_TOKENS), OUTPUT_TOKENS, "chat"))
        return done[-1].first_token

    while time.perf_counter() < stop:
        chats.append(asyncio.create_task(chat()))
        await asyncio.sleep(random.uniform(1, 3))
    return 1000 * float(np.percentile(await asyncio.gather(*chats), 90))


async def under_flood(client: httpx.AsyncClient, seconds: float) -> tuple[float, float]:
    """The chats' p90, and all tenants' tokens per second from the first request to the last."""
    done, began = list[Answer](), time.perf_counter()

    async def flood() -> None:
        while time.perf_counter() < began + SETTLE_SECONDS + seconds:
            done.append(await complete(client, random_tokens(FLOOD_TOKENS), OUTPUT_TOKENS, "flood"))

    flooding = asyncio.gather(*(flood() for _ in range(FLOOD_REQUESTS)))
    await asyncio.sleep(SETTLE_SECONDS)
    p90 = await chat_for(client, seconds, done)
    await flooding
    tokens = sum(answer.prompt_tokens + answer.completion_tokens for answer in done)
    return p90, tokens / (time.perf_counter() - began)


async def under_batch(client: httpx.AsyncClient, seconds: float) -> float:
    """The chats' p90. The lines are so short that the gateway has much of the work."""
    lines = [{"prompt": random_tokens(LINE_TOKENS), "max_tokens": 1} for _ in range(BATCH_LINES)]
    with httpx.Client(base_url=client.base_url, headers={"x-tenant": "flood"}) as flood:
        batch = start_batch(flood, batch_of(lines))
    p90 = await chat_for(client, seconds, [])
    shown = await client.post(f"{batch}/cancel", headers={"x-tenant": "flood"})
    counts = shown.json()["request_counts"]
    assert 0 < counts["completed"] < BATCH_LINES, "the batch should run throughout"
    print(f"The batch did {counts['completed'] / seconds:.0f} lines a second.")
    return p90


async def measure(url: str, name: str, seconds: float, results: dict[str, Samples]) -> None:
    first_tokens, throughputs, batches = results.values()
    async with client_of(url) as client:
        await chat_for(client, 3, [])
        p90, throughput = await under_flood(client, seconds)
        first_tokens[name].append(p90)
        throughputs[name].append(throughput)
        if name == "fair":
            first_tokens["alone"].append(alone := await chat_for(client, seconds, []))
            batches["with a batch"].append(await under_batch(client, seconds))
            batches["alone"].append(alone)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--replicas", type=int, default=2, help="of one thread each")
    args = parser.parse_args()
    cases = "p90 first token of the chats (ms)", "all tokens/s", "the same p90 (ms)"
    results: dict[str, Samples] = {case: defaultdict(list) for case in cases}
    for name in ["fair", "fcfs"] * args.repeats:
        engine, shared = {"scheduling": name, "threads": 1}, {"replicas": args.replicas}
        with running_cluster(
            engine=engine, shared=shared, tenants={"flood": {}, "chat": {}}
        ) as url:
            asyncio.run(measure(url, name, args.seconds, results))
    report("fairness", results, **vars(args))


if __name__ == "__main__":
    main()
