"""What the gateway adds to Serve's own cost, and how many requests a second gateways carry."""

import argparse
import asyncio
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import httpx

from benchmarks.cluster import client_of, running_cluster
from benchmarks.harness import alternate, report
from benchmarks.tiny import save_model

ECHO = {"name": "echo", "import_path": "benchmarks.echo:app", "route_prefix": "/echo"}
# Warm but for one token, on a tiny model, so that little of the time is the engine's.
BODY = {"prompt": [7] * 129, "max_tokens": 1, "temperature": 0}
ROUTES = {"warmfront": "/v1/completions", "echo": "/echo"}


def latency(client: httpx.Client, route: str) -> float:
    def once() -> float:
        began = time.perf_counter()
        client.post(route, json=BODY).raise_for_status()
        return 1000 * (time.perf_counter() - began)

    return median(once() for _ in range(50))


async def rate(url: str, route: str) -> float:
    async with client_of(url) as client:

        async def send() -> None:
            for _ in range(12):
                (await client.post(route, json=BODY)).raise_for_status()

        began = time.perf_counter()
        await asyncio.gather(*(send() for _ in range(16)))
    return 16 * 12 / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gateways", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as model:
        save_model(Path(model))
        settings = {"shared": {"replicas": 1}, "gateway": {"replicas": args.gateways}}
        with running_cluster(ECHO, model=model, engine={"threads": 1}, **settings) as url:
            client = httpx.Client(base_url=url)
            one = {side: partial(latency, client, route) for side, route in ROUTES.items()}
            many = {s: partial(lambda r: asyncio.run(rate(url, r)), r) for s, r in ROUTES.items()}
            results = {"one at a time (ms)": alternate(one, args.repeats)}
            results["16 at a time (requests/s)"] = alternate(many, 2)
    report("gateway", results, gateways=args.gateways)


if __name__ == "__main__":
    main()
