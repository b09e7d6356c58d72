"""First tokens and throughput over HTTP, of any OpenAI-compatible servers.

Warmfront and llama-server are started anew for each turn, so that neither idles beside the other.
"""

import argparse
import asyncio
import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.cluster import client_of, complete, running_cluster
from benchmarks.harness import Samples, random_tokens, report
from benchmarks.llama import llama_server

THREADS, CLIENTS, PROMPT_TOKENS, OUTPUT_TOKENS = 2, 16, 32, 128
Start = Callable[[], contextlib.AbstractContextManager[str]]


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
        server = args.llama_cpp, args.gguf, flash, THREADS, CLIENTS
        sides[f"llama -fa {flash}"] = partial(llama_server, *server)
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
