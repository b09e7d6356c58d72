"""Each process's memory over 20,000 requests to a tiny model: streamed, whole, cut off and bad."""

import argparse
import asyncio
import random
import tempfile
from pathlib import Path

import httpx
import psutil

from benchmarks.cluster import client_of, running_cluster
from benchmarks.harness import Samples, random_tokens, report
from benchmarks.tiny import WHOLE_VOCABULARY, save_model
from cluster.bench.client import complete

CLIENTS, PARTS = 10, 10
TENANTS = {"a": {"tokens_per_minute": 10**9}, "b": {}}


async def send(client: httpx.AsyncClient, count: int) -> None:
    for _ in range(count):
        prompt, luck = [7] * 32 + random_tokens(48), random.random()
        tenant, route = random.choice(list(TENANTS)), "/v1/completions"
        if luck < 0.45:
            await complete(client, prompt, 4, tenant)
        elif luck < 0.9:
            chat = {"messages": [{"role": "user", "content": str(prompt[-12:])}], "max_tokens": 4}
            sent = client.post("/v1/chat/completions", json=chat, headers={"x-tenant": tenant})
            (await sent).raise_for_status()
        elif luck < 0.95:
            body = {"prompt": prompt, "max_tokens": 500, "stream": True}
            async with client.stream("POST", route, json=body) as response:
                response.raise_for_status()
        else:
            await client.post(route, json={"prompt": [-1]})


def own_megabytes(process: psutil.Process) -> float:
    """Resident, less the mapped files, which the system takes back and forth."""
    memory = process.memory_info()
    return (memory.rss - memory.shared) / 1e6


async def measure(url: str, requests: int) -> dict[str, Samples]:
    results: dict[str, Samples] = {}
    async with client_of(url) as client:
        status = (await client.get("/admin/status")).json()
        listed = {name: status[name] for name in ("supervisor", "redis")}
        listed |= {"gateway": status["gateways"][0]}
        listed |= {"replica": (replica := status["pools"]["shared"]["replicas"][0])}
        listed |= {"engine": {"pid": replica["engine_pid"]}}
        processes = {name: psutil.Process(each["pid"]) for name, each in listed.items()}
        for process in psutil.Process().children(recursive=True):
            if process.name().startswith(("ray::ServeCont", "raylet", "gcs")):
                processes[process.name()] = process
        for part in range(1, PARTS + 1):
            await asyncio.gather(
                *(send(client, requests // PARTS // CLIENTS) for _ in range(CLIENTS))
            )
            sizes = {name: own_megabytes(p) for name, p in processes.items()}
            print(
                done := part * requests // PARTS,
                *(f"{n} {mb:.0f}" for n, mb in sizes.items()),
                flush=True,
            )
            for name, size in sizes.items():
                results.setdefault(f"{name} (MB)", {})[f"after {done}"] = [size]
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=20_000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as model:
        save_model(Path(model), WHOLE_VOCABULARY)
        settings = {"shared": {"replicas": 1}, "engine": {"kv_blocks": 1000, "threads": 1}}
        with running_cluster(model=model, tenants=TENANTS, **settings) as url:
            results = asyncio.run(measure(url, args.requests))
    report("soak", results, **vars(args))


if __name__ == "__main__":
    main()
