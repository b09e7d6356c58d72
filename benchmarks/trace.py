"""The share of a production trace's prompt tokens that the real cluster doesn't compute again.

The trace is Mooncake's conversation trace. Each of its 512-token blocks becomes 16 tokens, and the
model is a tiny random one: reuse depends on neither.
"""

import argparse
import asyncio
import json
import random
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.cluster import client_of, running_cluster
from benchmarks.harness import report
from cache.sealing import HEADER_BYTES
from cluster.config import Settings

BLOCK, TRACE_BLOCK = 16, 512
DEVICE_BLOCKS, HOST_BLOCKS, DISK_BLOCKS = 4000, 8000, 8000
LAYERS, WIDTH = 4, 128
BLOCK_BYTES = LAYERS * 2 * BLOCK * 16 * 4  # one KV head of 16 floats
CLIENTS = 6


def save_model(folder: Path) -> None:
    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_hidden_layers": LAYERS}
    heads = {"num_attention_heads": WIDTH // 16, "num_key_value_heads": 1}
    config = AutoConfig.for_model(
        "llama", vocab_size=1024, max_position_embeddings=8192, **sizes, **heads
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    shutil.copy(Settings().source().fetch() / "tokenizer.json", folder)


def prompts(trace: Path) -> Iterator[list[int]]:
    for line in trace.read_text().splitlines():
        request = json.loads(line)
        runs = (random.Random(id).choices(range(1024), k=BLOCK) for id in request["hash_ids"])
        length = -(-request["input_length"] * BLOCK // TRACE_BLOCK)
        yield [token for run in runs for token in run][:length]


async def replay(url: str, trace: Path) -> float:
    """In order, as fast as a few clients can. Returns the percentage that was cached."""
    remaining, usages = prompts(trace), []
    async with client_of(url) as client:

        async def send_some() -> None:
            for prompt in remaining:
                body = {"prompt": prompt, "max_tokens": 1, "temperature": 0}
                response = await client.post("/v1/completions", json=body)
                usages.append(response.raise_for_status().json()["usage"])

        await asyncio.gather(*(send_some() for _ in range(CLIENTS)))
    cached: int = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    total: int = sum(usage["prompt_tokens"] for usage in usages)
    return 100 * cached / total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    trace, sealed = parser.parse_args().trace, BLOCK_BYTES + HEADER_BYTES
    on_disk = -(-sealed // 4096) * 4096
    tiers = {"host_cache": HOST_BLOCKS * sealed, "disk_cache": DISK_BLOCKS * on_disk}
    reuse = {}
    with tempfile.TemporaryDirectory() as model:
        save_model(Path(model))
        for name, lower in ("with tiers", tiers), ("device only", {}):
            with running_cluster(model=model, engine={"kv_blocks": DEVICE_BLOCKS, **lower}) as url:
                reuse[name] = [asyncio.run(replay(url, trace))]
                print(name, reuse[name], flush=True)
    report("trace", {"prompt tokens reused (%)": reuse})


if __name__ == "__main__":
    main()
