"""The simulated H100 of `benchmarks.standin` behind a real gateway, with streaming clients.

The clients, the gateway and the engine share this machine. So it also reports the gateway's
processor time for each second of the device's, which is how many gateways one device needs.
"""

import argparse
import asyncio
import contextlib
import random
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from benchmarks.cluster import started_cluster
from benchmarks.harness import Samples, random_tokens, report
from benchmarks.tiny import WHOLE_VOCABULARY, save_model

CLIENTS, WARM_UP_SECONDS = 256, 15
OPTIONS = {"top_p": 0.9, "repetition_penalty": 1.1, "ignore_eos": True, "stream": True}
# Every process of the cluster runs this as it starts. The engine's notes the device's busy time.
HOOK = """
import pathlib, sys, threading, time
if "engine_process" in " ".join(sys.orig_argv):
    from benchmarks import standin
    def load(*args, real=standin.loading.load):
        standin.loading.load = real
        runner, info = standin.load(*args)
        def note():
            with pathlib.Path(__file__).with_name("busy").open("w", buffering=1) as file:
                while not time.sleep(0.1):
                    print(time.monotonic(), runner.busy_seconds, file=file)
        threading.Thread(target=note, daemon=True).start()
        return runner, info
    standin.loading.load = load
"""


@contextlib.contextmanager
def simulated_cluster(**args: Any) -> Iterator[tuple[str, Path]]:
    """Each replica has a simulated device. Yields the URL, and the file with their busy time."""
    with tempfile.TemporaryDirectory() as model, tempfile.TemporaryDirectory() as hooks:
        save_model(Path(model), WHOLE_VOCABULARY)
        Path(hooks, "sitecustomize.py").write_text(HOOK)
        with started_cluster(Path(hooks), model=model, **args) as (url, _):
            yield url, Path(hooks, "busy")


async def measure(url: str, notes: Path, seconds: float, repeats: int) -> dict[str, Samples]:
    results: dict[str, Samples] = defaultdict(lambda: defaultdict(list))
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(url, connector=connector, raise_for_status=True) as http:
        status, tokens = await (await http.get("/admin/status")).json(), 0
        gateways = [psutil.Process(gateway["pid"]) for gateway in status["gateways"]]

        async def client() -> None:
            nonlocal tokens
            most = random.randint(1, 512)  # so that they are at all stages of their output
            while True:
                body = {"prompt": random_tokens(random.randint(256, 1536)), "max_tokens": most}
                async with http.post("/v1/completions", json=body | OPTIONS) as response:
                    if b'"finish_reason":"length"' not in (events := await response.read()):
                        raise RuntimeError(events[-300:])
                tokens, most = tokens + most, random.randint(128, 512)

        def reading() -> list[float]:
            clocks = map(float, notes.read_text().splitlines()[-2].split())
            return [*clocks, sum(sum(each.cpu_times()[:2]) for each in gateways), tokens]

        async with asyncio.TaskGroup() as group:
            clients = [group.create_task(client()) for _ in range(CLIENTS)]
            await asyncio.sleep(WARM_UP_SECONDS)
            for _ in range(repeats):
                before = reading()
                await asyncio.sleep(seconds)
                passed, busy, used, made = (b - a for a, b in zip(before, reading(), strict=True))
                results["simulated H100, % of the time busy"]["HTTP"].append(100 * busy / passed)
                results["gateway cores for each busy second"]["HTTP"].append(used / busy)
                results["output (tokens/s)"]["HTTP"].append(made / passed)
            for task in clients:
                task.cancel()
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gateways", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    sizes = {"shared": {"replicas": 1}, "gateway": {"replicas": args.gateways}}
    with simulated_cluster(**sizes) as (url, notes):
        results = asyncio.run(measure(url, notes, args.seconds, args.repeats))
    report("standin-http", results, simulated=True, **vars(args))


if __name__ == "__main__":
    main()
