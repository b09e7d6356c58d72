"""The gaps between a stream's tokens during a burst of long prompts, on two replicas.

They are both ordinary, or one is for prefill and one for decode. Ordinary ones are also measured
with a second tenant in the pool, which caps every step.
"""

import argparse
import asyncio
from collections import defaultdict

import httpx
import numpy as np

from benchmarks.cluster import client_of, running_cluster
from benchmarks.harness import Samples, random_tokens, report
from cluster.bench.client import complete

STREAMS, STREAM_TOKENS, BURST, BURST_TOKENS = 2, 200, 6, 1024


async def p99_gap_ms(client: httpx.AsyncClient) -> float:
    streams = [complete(client, random_tokens(16), STREAM_TOKENS) for _ in range(STREAMS)]
    streaming = asyncio.gather(*streams)
    await asyncio.sleep(0.5)
    await asyncio.gather(*(complete(client, random_tokens(BURST_TOKENS), 1) for _ in range(BURST)))
    return 1000 * float(np.percentile([gap for each in await streaming for gap in each.gaps], 99))


async def arrange(client: httpx.AsyncClient, replicas: int, prefill_replicas: int) -> None:
    sizes = {"replicas": replicas, "prefill_replicas": prefill_replicas}
    (await client.patch("/admin/pools/shared", json=sizes)).raise_for_status()
    while (await client.get("/ready?pools=all")).is_error:  # noqa: ASYNC110
        await asyncio.sleep(1)
    await asyncio.sleep(2)


async def measure(url: str, repeats: int) -> Samples:
    samples: Samples = defaultdict(list)
    async with client_of(url) as client:
        for _ in range(repeats):
            await arrange(client, 2, 0)
            mixed = await p99_gap_ms(client)
            await client.put("/admin/tenants/second")
            capped = await p99_gap_ms(client)
            await client.delete("/admin/tenants/second")
            await arrange(client, 1, 1)
            samples["split"].append(await p99_gap_ms(client))
            samples["mixed"].append(mixed)
            samples["mixed, capped"].append(capped)
    return samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=2)
    with running_cluster(engine={"threads": 1}) as url:
        samples = asyncio.run(measure(url, parser.parse_args().repeats))
    report("split", {"p99 gap between tokens (ms)": samples})


if __name__ == "__main__":
    main()
