"""Routing rules side by side on the real cluster, and what the simulator predicts for it.

Two replicas of a tiny random model, with device caches only. They don't pull blocks from each
other, which would hide a bad choice.
"""

import argparse
import asyncio
import random
import tempfile
import time
from pathlib import Path
from statistics import median

import httpx

from benchmarks import loads, peers
from benchmarks.cluster import client_of, running_cluster
from benchmarks.figures import REUSE, figures_of, record
from benchmarks.harness import Samples, report
from benchmarks.simulator import Machine, Simulator
from benchmarks.tiny import save_model
from benchmarks.trace import CLIENTS, replay
from cluster.bench.client import complete

REPLICAS = 2
LEAST_BLOCKS = 256  # hold the trace's longest prompt
PROBE_TOKENS, PROBE_REQUESTS = 1024, 200


async def calibrate(url: str, blocks: int) -> Machine:
    """A cost model, from cold prompts of two lengths on the idle cluster. It warms it up, too."""
    async with client_of(url) as client:
        while (await client.get("/ready?pools=all")).is_error:  # noqa: ASYNC110
            await asyncio.sleep(1)

        async def seconds(tokens: int) -> float:
            prompts = (random.choices(range(loads.VOCABULARY), k=tokens) for _ in range(9))
            return median([(await complete(client, prompt, 1)).first_token for prompt in prompts])

        long, short = await seconds(PROBE_TOKENS), await seconds(1)
    # The clients, the gateway and the engines take turns on the cores, which lone requests hide.
    began = time.perf_counter()
    await replay(url, [loads.Call(0, [n], 1, 1) for n in range(PROBE_REQUESTS)])
    each = (time.perf_counter() - began) / PROBE_REQUESTS
    rate, step = PROBE_TOKENS / max(long - short, 1e-4), max(short - each, 0)
    return Machine(
        blocks,
        1,
        step_seconds=step,
        tokens_per_second=rate,
        seconds_per_output=0,
        gateway_seconds=each,
    )


def compare(
    results: dict[str, Samples], url: str, profile: str, blocks: int, args: argparse.Namespace
) -> None:
    machine = asyncio.run(calibrate(url, blocks))
    for seed in range(args.repeats):
        for name in args.loads:
            load = loads.load_of(name, args.trace, args.requests, seed)
            httpx.delete(f"{url}/admin/tenants/default/cache", timeout=60).raise_for_status()
            record(results, name, profile, figures_of(asyncio.run(replay(url, load))))
            predicted = Simulator(
                profile, REPLICAS, machine, learns=profile == "warmest"
            ).run_closed(load, CLIENTS)
            record(results, f"{name}, simulated", profile, figures_of(predicted))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--requests", type=int, default=450, help="of each load; caches follow")
    parser.add_argument("--loads", nargs="+", choices=loads.NAMES, default=loads.NAMES)
    parser.add_argument("--profiles", nargs="+", default=peers.NAMES)
    parser.add_argument("--repeats", type=int, default=1, help="each on another draw of the loads")
    args, results = parser.parse_args(), dict[str, Samples]()
    blocks = max(LEAST_BLOCKS, 2 * args.requests // 3)  # about 8,000 for the whole trace
    with tempfile.TemporaryDirectory() as model:
        save_model(Path(model))
        for profile in args.profiles:
            plugins = peers.profile_of(profile, blocks * loads.BLOCK)
            with running_cluster(
                model=model,
                engine={"kv_blocks": blocks, "threads": 1},
                shared={"replicas": REPLICAS},
                routing={
                    "profile": plugins,
                    "pull_from_peers": False,
                    "eviction": "learned" if profile == "warmest" else "lru",
                },
            ) as url:
                compare(results, url, profile, blocks, args)
    for seed in range(args.repeats):
        for name in args.loads:
            load = loads.load_of(name, args.trace, args.requests, seed)
            pooled = loads.pooled_reuse(load, REPLICAS * blocks)
            record(results, name, "pooled LRU", {REUSE: pooled})
    report("routing", results, **vars(args) | {"trace": args.trace.name, "blocks": blocks})


if __name__ == "__main__":
    main()
