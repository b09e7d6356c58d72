"""First tokens and throughput over HTTP, of any OpenAI-compatible servers.

Warmfront and llama-server are started anew for each turn, so that neither idles beside the other.
"""

import argparse
import asyncio
import contextlib
import os
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import httpx

from benchmarks.cluster import client_of, complete, free_port, running_cluster
from benchmarks.harness import Samples, random_tokens, report

THREADS, CLIENTS, PROMPT_TOKENS, OUTPUT_TOKENS = 2, 16, 32, 128
Start = Callable[[], contextlib.AbstractContextManager[str]]


@contextlib.contextmanager
def llama_server(folder: Path, gguf: Path, flash: str) -> Iterator[str]:
    url = f"http://127.0.0.1:{(port := free_port())}"
    sizes = {"--port": port, "-t": THREADS, "-tb": THREADS, "-np": CLIENTS, "-c": CLIENTS * 1280}
    command = [str(folder / "llama-server"), "-m", str(gguf), "-fa", flash]
    command += [str(word) for pair in sizes.items() for word in pair]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None and not _answers(f"{url}/health"):
                time.sleep(0.1)
            yield url
        finally:
            server.terminate()


def _answers(url: str) -> bool:
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(url).is_success
    return False


async def measure(url: str) -> dict[str, float]:
    async with client_of(url) as client:
        client.headers["authorization"] = f"Bearer {os.environ.get('OPENAI_API_KEY', 'unused')}"
        model = (await client.get("/v1/models")).raise_for_status().json()["data"][0]["id"]
        ask, prompt = partial(complete, client, model=model), random_tokens(1024)
        await ask(random_tokens(PROMPT_TOKENS), 4)
        cold, *warm = [1000 * (await ask(prompt, 4)).first_token for _ in range(10)]
        began = time.perf_counter()
        streams = (ask(random_tokens(PROMPT_TOKENS), OUTPUT_TOKENS) for _ in range(CLIENTS))
        tokens = sum(answer.completion_tokens for answer in await asyncio.gather(*streams))
    return {
        "first token, cold 1,024 tokens (ms)": cold,
        "first token, warm 1,024 tokens (ms)": median(warm),
        f"{CLIENTS} streams (tokens/s)": tokens / (time.perf_counter() - began),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", action="append", default=[], help="of a server that is running")
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER", help="of its programs")
    parser.add_argument("--gguf", type=Path, help="the same model, for llama.cpp")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    running: Any = contextlib.nullcontext
    sides: dict[str, Start] = {url: partial(running, url.removesuffix("/v1")) for url in args.url}
    ours = partial(running_cluster, shared={"replicas": 1}, engine={"threads": THREADS})
    sides = sides or {"warmfront": ours}
    for flash in ("on", "off") if args.llama_cpp else ():
        sides[f"llama -fa {flash}"] = partial(llama_server, args.llama_cpp, args.gguf, flash)
    results: dict[str, Samples] = defaultdict(lambda: defaultdict(list))
    for name, start in [*sides.items()] * args.repeats:
        began = time.perf_counter()
        with start() as url:
            figures = {"ready after (s)": time.perf_counter() - began}
            for case, figure in (figures | asyncio.run(measure(url))).items():
                results[case][name].append(figure)
    report("serving", results, threads=THREADS)


if __name__ == "__main__":
    main()
