"""What the way to the engine costs, on a tiny model, beside an earlier commit of this clone.

Each side is started anew in every round, so that neither idles beside the other.
"""

import argparse
import asyncio
import compileall
import subprocess
import tempfile
import time
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from statistics import median

import aiohttp
import psutil

from benchmarks.cluster import ROOT, started_cluster
from benchmarks.harness import Samples, report
from benchmarks.tiny import save_model

ROUTE = "/v1/completions"
# Warm but for one token, so that little of the time is the engine's.
BODY = {"prompt": [7] * 129, "max_tokens": 1, "temperature": 0}
CLIENTS, STREAMS, STREAMED_TOKENS, IDLE_SECONDS = 16, 48, 200, 10


async def measure(url: str) -> dict[str, float]:
    async with aiohttp.ClientSession(url, raise_for_status=True) as client:

        async def once() -> float:
            began = time.perf_counter()
            async with client.post(ROUTE, json=BODY) as response:
                await response.read()
            return 1000 * (time.perf_counter() - began)

        async def in_turn(count: int) -> list[float]:
            return [await once() for _ in range(count)]

        async def stream(first: int) -> list[float]:
            body = BODY | {"prompt": [first] * 8, "max_tokens": STREAMED_TOKENS, "stream": True}
            async with client.post(ROUTE, json=body | {"ignore_eos": True}) as response:
                return [time.perf_counter() async for line in response.content if b"{" in line]

        await asyncio.gather(*(in_turn(4) for _ in range(CLIENTS)))
        alone, began = median(await in_turn(100)), time.perf_counter()
        await asyncio.gather(*(in_turn(30) for _ in range(CLIENTS)))
        rate = 30 * CLIENTS / (time.perf_counter() - began)
        streams = await asyncio.gather(*map(stream, range(100, 100 + STREAMS)))
    step = median((moments[-1] - moments[0]) / (STREAMED_TOKENS - 1) for moments in streams)
    gap = median(after - before for moments in streams for before, after in pairwise(moments))
    return {
        "a lone warm request (ms)": alone,
        f"{CLIENTS} clients (requests/s)": rate,
        f"{STREAMS} streams, the gap between chunks (ms)": 1000 * gap,
        f"{STREAMS} streams, a step (ms)": 1000 * step,
    }


def idle_cores(pid: int) -> float:
    processes = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]

    def used() -> float:
        return sum(sum(each.cpu_times()[:2]) for each in processes if each.is_running())

    before = used()
    time.sleep(IDLE_SECONDS)
    return (used() - before) / IDLE_SECONDS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beside", metavar="COMMIT", help="it runs behind Serve's proxy")
    parser.add_argument("--gateways", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    results: dict[str, Samples] = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as model, tempfile.TemporaryDirectory() as earlier:
        save_model(Path(model))
        sides: dict[str, Path | None] = {"warmfront": None}
        if args.beside:
            archive = subprocess.check_output(["git", "archive", args.beside], cwd=ROOT)
            subprocess.run(["tar", "-xC", earlier], input=archive, check=True)
            compileall.compile_dir(earlier, quiet=2)  # as an installation would
            sides[args.beside] = Path(earlier)
        sizes = {"shared": {"replicas": 1}, "gateway": {"replicas": args.gateways}}
        for name, code in [*sides.items()] * args.repeats:
            began = time.perf_counter()
            cluster = started_cluster(
                code, proxy=bool(code), model=model, engine={"threads": 1}, **sizes
            )
            with cluster as (url, pid):
                figures = {"ready after (s)": time.perf_counter() - began} | asyncio.run(
                    measure(url)
                )
                for case, figure in (figures | {"idle (cores)": idle_cores(pid)}).items():
                    results[case][name].append(figure)
    report("gateway", results, **vars(args))


if __name__ == "__main__":
    main()
