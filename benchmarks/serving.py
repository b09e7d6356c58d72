"""First tokens and throughput over HTTP, of any OpenAI-compatible servers.

Each server is started anew for each turn, so that none idles beside another.
"""

import argparse
import asyncio
import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.cluster import client_of, running_cluster
from benchmarks.harness import Samples, random_tokens, report
from benchmarks.llama import llama_server, vllm_server
from cluster.bench.client import complete
from cluster.config import Settings

THREADS, CLIENTS, PROMPT_TOKENS, OUTPUT_TOKENS = 2, 16, 32, 128
Start = Callable[[], contextlib.AbstractContextManager[str]]


async def measure(url: str) -> dict[str, float]:
    async with client_of(url) as client:
        client.headers["authorization"] = f"Bearer {os.environ.get('OPENAI_API_KEY', 'unused')}"
        model = (await client.get("/v1/models")).raise_for_status().json()["data"][0]["id"]
        ask = partial(complete, client, model=model)

        async def first_token(prompts: list[list[int]]) -> float:
            return median([1000 * (await ask(prompt, 1)).first_token for prompt in prompts])

        async def rate(streams: int, head: list[int], new: int) -> float:
            """They sample, as greedy text after random tokens repeats and so is easy to draft."""
            prompts, began = (
                [head + random_tokens(new) for _ in range(streams)],
                time.perf_counter(),
            )
            asking = (ask(prompt, OUTPUT_TOKENS, temperature=1) for prompt in prompts)
            tokens = sum(answer.completion_tokens for answer in await asyncio.gather(*asking))
            return tokens / (time.perf_counter() - began)

        await ask(random_tokens(256), 16)
        *_, last = cold = [random_tokens(1024) for _ in range(3)]
        return {
            "first token, cold 1,024 tokens (ms)": await first_token(cold),
            "first token, 1,008 cached and 16 new (ms)": await first_token(
                [last[:1008] + random_tokens(16) for _ in range(9)]
            ),
            f"{CLIENTS} streams that share 1,024 tokens (tokens/s)": await rate(CLIENTS, last, 4),
            "one stream (tokens/s)": median([await rate(1, [], PROMPT_TOKENS) for _ in range(3)]),
            f"{CLIENTS} streams (tokens/s)": await rate(CLIENTS, [], PROMPT_TOKENS),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", action="append", default=[], help="of a server that is running")
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER", help="of its programs")
    parser.add_argument("--gguf", type=Path, nargs="+", default=[], help="the model, for llama.cpp")
    parser.add_argument("--vllm", type=Path, metavar="PYTHON", help="of an environment that has it")
    parser.add_argument("--dtypes", nargs="+", default=["float32"], help="for Warmfront and vLLM")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    running: Any = contextlib.nullcontext
    sides: dict[str, Start] = {url: partial(running, url.removesuffix("/v1")) for url in args.url}
    for dtype in () if sides else args.dtypes:
        engine = {"threads": THREADS, "dtype": dtype}
        sides[f"warmfront {dtype}"] = partial(
            running_cluster, shared={"replicas": 1}, engine=engine
        )
    for dtype in args.dtypes if args.vllm else ():
        model = Settings().source().fetch()
        sides[f"vllm {dtype}"] = partial(vllm_server, args.vllm, model, dtype, THREADS, CLIENTS)
    for gguf, flash in product(args.gguf, ("on", "off")):
        server = args.llama_cpp, gguf, flash, THREADS, CLIENTS
        sides[f"llama {gguf.stem} -fa {flash}"] = partial(llama_server, *server)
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
