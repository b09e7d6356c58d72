"""A shuffled batch beside the same lines in file order, and what others feel meanwhile."""

import argparse
import asyncio
import json
import random
import time
from collections.abc import Awaitable, Callable
from statistics import median
from typing import Any

import httpx

from benchmarks.cluster import client_of, running_cluster
from benchmarks.harness import random_tokens, report
from cluster.bench.client import complete

DOCUMENTS, QUESTIONS, DOCUMENT_TOKENS, QUESTION_TOKENS, ANSWER_TOKENS = 20, 10, 512, 16, 8
POSSIBLE = DOCUMENTS * (QUESTIONS - 1) * DOCUMENT_TOKENS
BLOCKS = 4 * (DOCUMENT_TOKENS + QUESTION_TOKENS + ANSWER_TOKENS) // 16
IN_FLIGHT = 16  # of the lines in file order
CHAT_TOKENS = 32


def shuffled_prompts() -> list[list[int]]:
    documents = [random_tokens(DOCUMENT_TOKENS) for _ in range(DOCUMENTS)]
    prompts = [document + random_tokens(QUESTION_TOKENS) for document in documents * QUESTIONS]
    return random.sample(prompts, len(prompts))


def body_of(prompt: list[int]) -> dict[str, Any]:
    return {"prompt": prompt, "max_tokens": ANSWER_TOKENS, "temperature": 0, "ignore_eos": True}


async def as_batch(client: httpx.AsyncClient) -> tuple[float, int]:
    """Seconds, and cached tokens."""
    bodies = enumerate(map(body_of, shuffled_prompts()))
    content = "\n".join(json.dumps({"custom_id": str(n), "body": body}) for n, body in bodies)
    began = time.perf_counter()
    file = await client.post("/v1/files", data={"purpose": "batch"}, files={"file": content})
    asked = {"input_file_id": file.json()["id"], "endpoint": "/v1/completions"}
    batch = (await client.post("/v1/batches", json=asked)).json()
    while batch["status"] in ("validating", "in_progress"):
        await asyncio.sleep(0.5)
        batch = (await client.get(f"/v1/batches/{batch['id']}")).json()
    assert batch["request_counts"]["completed"] == DOCUMENTS * QUESTIONS, batch
    return time.perf_counter() - began, batch["usage"]["input_tokens_details"]["cached_tokens"]


async def in_file_order(client: httpx.AsyncClient) -> tuple[float, int]:
    left, began = iter(shuffled_prompts()), time.perf_counter()

    async def send() -> int:
        return sum([(await complete(client, each, ANSWER_TOKENS)).cached_tokens for each in left])

    cached = sum(await asyncio.gather(*(send() for _ in range(IN_FLIGHT))))
    return time.perf_counter() - began, cached


async def first_token(client: httpx.AsyncClient) -> float:
    return 1000 * (await complete(client, random_tokens(CHAT_TOKENS), 1)).first_token


async def submission(client: httpx.AsyncClient) -> float:
    body, began = body_of(random_tokens(CHAT_TOKENS)), time.perf_counter()
    sent = await client.post("/v1/completions", json=body, headers={"x-synchronous": "false"})
    sent.raise_for_status()
    return 1000 * (time.perf_counter() - began)


async def sampled(measure: Callable[[], Awaitable[float]], count: int, pause: float) -> list[float]:
    return [await asyncio.sleep(pause, await measure()) for _ in range(count)]


async def measure(url: str, repeats: int) -> dict[str, dict[str, list[float]]]:
    async with client_of(url) as client:
        alone = await sampled(lambda: first_token(client), 13, 0.3)
        rounds = [(await as_batch(client), await in_file_order(client)) for _ in range(repeats)]
        batch = asyncio.create_task(as_batch(client))
        beside = await sampled(lambda: first_token(client), 12, 1)
        submitting = await sampled(lambda: submission(client), 50, 0.1)
        assert not batch.done(), "the engine was not saturated to the end"
        await batch
    sides = {"file order": [each[1] for each in rounds], "batch": [each[0] for each in rounds]}
    print(f"The median first token is {median(beside) / median(alone[1:]):.2f} times its own.")
    return {
        "seconds": {side: [seconds for seconds, _ in runs] for side, runs in sides.items()},
        "reuse": {side: [cached / POSSIBLE for _, cached in runs] for side, runs in sides.items()},
        "first token (ms)": {"during a batch": beside, "alone": alone[1:]},
        "submitting a job (ms)": {"during a batch": submitting},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    with running_cluster(shared={"replicas": 1}, engine={"kv_blocks": BLOCKS}) as url:
        report("jobs", asyncio.run(measure(url, parser.parse_args().repeats)), kv_blocks=BLOCKS)


if __name__ == "__main__":
    main()
