"""Embeddings through HTTP against sentence-transformers in its own process, and under a flood.

Both get the same texts and threads, in alternating rounds. `make tools-setup` installs the peer.
"""

import argparse
import asyncio
import base64
import json
import os
import random
import subprocess
import time
from collections import defaultdict
from pathlib import Path
from pydoc_data.topics import topics
from statistics import mean

import httpx
import numpy as np

from benchmarks.cluster import ROOT, client_of, running_cluster
from benchmarks.harness import Samples, alternate, report

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
FLOOD_REQUESTS, FLOOD_INPUTS, SETTLE_SECONDS = 8, 256, 1.5
QUERY_WORDS, QUERY_GAP_SECONDS = 12, 0.1
# It reads a line of texts, and prints the seconds that they took and the first one's embedding.
PEER = """
import json, sys, time, torch
from sentence_transformers import SentenceTransformer
torch.set_num_threads(int(sys.argv[2]))
model = SentenceTransformer(sys.argv[1], device="cpu")
for line in sys.stdin:
    texts, began = json.loads(line), time.perf_counter()
    vectors = model.encode(texts, batch_size=int(sys.argv[3]))
    print(json.dumps([time.perf_counter() - began, vectors[0].tolist()]), flush=True)
"""
_WORDS = " ".join(topics.values()).split()  # English that comes with Python


def text_of(words: int, draw: random.Random) -> str:
    start = draw.randrange(len(_WORDS) - words)
    return " ".join(_WORDS[start : start + words])


def mixed_texts(count: int, draw: random.Random) -> list[str]:
    """From 3 to 150 words, with a median of about 30."""
    lengths = (round(draw.lognormvariate(3.4, 0.9)) for _ in range(count))
    return [text_of(min(max(words, 3), 150), draw) for words in lengths]


async def embed(client: httpx.AsyncClient, texts: list[str], tenant: str) -> list[np.ndarray]:
    """In base64, as OpenAI's client asks."""
    body = {"input": texts, "encoding_format": "base64", "truncate_prompt_tokens": -1}
    response = await client.post("/v1/embeddings", json=body, headers={"x-tenant": tenant})
    data = response.raise_for_status().json()["data"]
    return [np.frombuffer(base64.b64decode(each["embedding"]), "<f4") for each in data]


def throughput(url: str, peer: "subprocess.Popen[str]", args: argparse.Namespace) -> Samples:
    draws, firsts = (random.Random(0), random.Random(0)), []

    async def ours() -> float:
        texts, size = mixed_texts(args.texts, draws[0]), args.request_size
        async with client_of(url) as client:
            began = time.perf_counter()
            for start in range(0, len(texts), size):
                vectors = await embed(client, texts[start : start + size], "flood")
                firsts.extend(vectors[: not start])
            return len(texts) / (time.perf_counter() - began)

    def theirs() -> float:
        assert peer.stdin
        assert peer.stdout
        print(json.dumps(mixed_texts(args.texts, draws[1])), file=peer.stdin, flush=True)
        seconds, first = json.loads(peer.stdout.readline())
        assert np.abs(firsts[-1] - first).max() < 1e-3, "the two should do the same work"
        return float(args.texts / seconds)

    sides = {"warmfront": lambda: asyncio.run(ours()), "sentence-transformers": theirs}
    return alternate(sides, args.repeats)


async def queries(client: httpx.AsyncClient, seconds: float, draw: random.Random) -> list[float]:
    """One short text at a time, at random moments. Returns each one's milliseconds."""
    waits, stop = [], time.perf_counter() + seconds
    while time.perf_counter() < stop:
        await asyncio.sleep(draw.uniform(0, 2 * QUERY_GAP_SECONDS))
        began = time.perf_counter()
        await embed(client, [text_of(QUERY_WORDS, draw)], "light")
        waits.append(1000 * (time.perf_counter() - began))
    return waits


async def fairness(url: str, args: argparse.Namespace) -> dict[str, Samples]:
    draw, results = random.Random(1), defaultdict[str, Samples](lambda: defaultdict(list))

    async def flood() -> None:
        while True:
            await embed(client, mixed_texts(FLOOD_INPUTS, draw), "flood")

    async with client_of(url) as client:
        for _ in range(args.repeats):
            alone = await queries(client, args.seconds, draw)
            floods = [asyncio.create_task(flood()) for _ in range(FLOOD_REQUESTS)]
            await asyncio.sleep(SETTLE_SECONDS)
            flooded = await queries(client, args.seconds, draw)
            assert all(task.cancel() for task in floods), "the flood should last throughout"
            await asyncio.sleep(SETTLE_SECONDS)
            for side, waits in ("under a flood", flooded), ("alone", alone):
                results["another tenant's embedding, mean (ms)"][side].append(mean(waits))
                for rank in 50, 90:
                    case = f"another tenant's embedding, p{rank} (ms)"
                    results[case][side].append(float(np.percentile(waits, rank)))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--peer", type=Path, default=ROOT / ".venv/embedders", help="its venv")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--texts", type=int, default=768, help="in a round")
    parser.add_argument("--request-size", type=int, default=256, help="sent one after another")
    parser.add_argument("--batch-size", type=int, default=32, help="the peer's; 32 is its default")
    parser.add_argument("--seconds", type=float, default=4, help="of queries, on each side")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    options = args.model, str(args.threads), str(args.batch_size)
    config = {"engine": {"threads": args.threads}, "tenants": {"flood": {}, "light": {}}}
    pipe, command = subprocess.PIPE, [str(args.peer / "bin/python"), "-c", PEER, *options]
    with (
        subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as peer,
        running_cluster(model=args.model, shared={"replicas": 1}, **config) as url,
    ):
        results = {"texts/s": throughput(url, peer, args)} | asyncio.run(fairness(url, args))
    report("embeddings", results, **vars(args) | {"peer": "sentence-transformers"})


if __name__ == "__main__":
    main()
