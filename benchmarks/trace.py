"""The share of a production trace's prompt tokens that the real cluster doesn't compute again.

The trace is Mooncake's conversation trace. Each of its 512-token blocks becomes 16 tokens, and the
model is a tiny random one: reuse depends on neither.
"""

import argparse
import asyncio
import tempfile
from pathlib import Path

from benchmarks.cluster import client_of, running_cluster
from benchmarks.figures import REUSE, figures_of
from benchmarks.harness import report
from benchmarks.loads import BLOCK, Load, pooled_reuse
from benchmarks.tiny import LAYERS, save_model
from cache.sealing import HEADER_BYTES
from cluster.bench.client import Answer, complete
from cluster.bench.loads import read_trace

DEVICE_BLOCKS, HOST_BLOCKS, DISK_BLOCKS = 4000, 8000, 8000
BLOCK_BYTES = LAYERS * 2 * BLOCK * 16 * 4  # one KV head of 16 floats
CLIENTS = 6


async def replay(url: str, load: Load) -> list[Answer]:
    """In order, as fast as a few clients can, for one token each."""
    remaining, answers = iter(load), list[Answer]()
    async with client_of(url) as client:

        async def send_some() -> None:
            for call in remaining:
                answers.append(await complete(client, call.prompt(), 1))

        await asyncio.gather(*(send_some() for _ in range(CLIENTS)))
    return answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--device-only", action="store_true")
    args = parser.parse_args()
    load, sealed = read_trace(args.trace), BLOCK_BYTES + HEADER_BYTES
    on_disk = -(-sealed // 4096) * 4096
    tiers = {"host_cache": HOST_BLOCKS * sealed, "disk_cache": DISK_BLOCKS * on_disk}
    reuse = {}
    with tempfile.TemporaryDirectory() as model:
        save_model(Path(model))
        for name, lower in [("device only", {}), ("with tiers", tiers)][: 2 - args.device_only]:
            with running_cluster(
                model=model, engine={"kv_blocks": DEVICE_BLOCKS, **lower}, shared={"replicas": 2}
            ) as url:
                reuse[name] = [figures_of(asyncio.run(replay(url, load)))[REUSE]]
                print(name, reuse[name], flush=True)
    reuse["pooled LRU"] = [pooled_reuse(load, 2 * DEVICE_BLOCKS)]
    report("trace", {"prompt tokens reused (%)": reuse})


if __name__ == "__main__":
    main()
