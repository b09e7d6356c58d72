"""Conversations on the real model: two replicas, beside SGLang's router over two llama-servers."""

import argparse
import asyncio
import contextlib
import random
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.cluster import client_of, running_cluster
from benchmarks.figures import figures_of, record
from benchmarks.harness import Samples, report
from benchmarks.llama import llama_server, sglang_router
from cluster.bench.client import Answer, complete

CLIENTS, CONVERSATIONS, TURNS = 3, 9, 4
DOCUMENT_WORDS, TURN_WORDS, OUTPUT_TOKENS = 400, 30, 8
WORDS = "time", "year", "people", "way", "day", "thing", "life", "child", "world", "school"


@contextlib.contextmanager
def their_stack(args: argparse.Namespace, flash: str) -> Iterator[str]:
    server = partial(llama_server, args.llama_cpp, args.gguf, flash, 1, CONVERSATIONS)
    with server() as one, server() as other, sglang_router(args.python, [one, other]) as url:
        yield url


async def converse(url: str, seed: int) -> list[Answer]:
    """Prompts are text, which is what SGLang's router matches."""
    rng, answers = random.Random(seed), list[Answer]()
    chats = [" ".join(rng.choices(WORDS, k=DOCUMENT_WORDS)) for _ in range(CONVERSATIONS)]
    async with client_of(url) as client:
        while (await client.get("/ready?pools=all")).status_code == 503:  # noqa: ASYNC110
            await asyncio.sleep(1)

        async def take_turns(own: list[str]) -> None:
            for _ in range(TURNS):
                own = [" ".join([chat, *rng.choices(WORDS, k=TURN_WORDS)]) for chat in own]
                answers.extend([await complete(client, c, OUTPUT_TOKENS, model="m") for c in own])

        await asyncio.gather(*(take_turns(chats[n::CLIENTS]) for n in range(CLIENTS)))
    return answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER", required=True)
    parser.add_argument("--gguf", type=Path, required=True, help="the same model, for llama.cpp")
    parser.add_argument("--python", type=Path, required=True, help="that has sglang-router")
    parser.add_argument("--repeats", type=int, default=3)
    args, results = parser.parse_args(), dict[str, Samples]()
    ours = partial(running_cluster, engine={"threads": 1}, served_model_name="m")
    theirs = {f"sglang -fa {flash}": partial(their_stack, args, flash) for flash in ("on", "off")}
    for seed in range(args.repeats):
        for side, start in ({"warmfront": ours} | theirs).items():
            with start() as url:
                record(results, "chat", side, figures_of(asyncio.run(converse(url, seed))))
    report("stacks", results)


if __name__ == "__main__":
    main()
