"""Time to the first token of a 1,024-token prompt: computed, and from host, disk or a peer."""

import argparse
import asyncio
from collections import defaultdict

from benchmarks.cluster import client_of, running_cluster
from benchmarks.harness import Samples, random_tokens, report
from cluster.bench.client import complete

# The device and the host tier each hold one prompt. Requests alternate between two replicas.
ENGINE = {"kv_blocks": 65, "host_cache": "48MB", "disk_cache": "1GB"}


async def measure(url: str, repeats: int) -> Samples:
    samples: Samples = defaultdict(list)
    async with client_of(url) as client:

        async def time_on_both(prompt: list[int], first: str, second: str = "") -> None:
            for name in first, second:
                answer = await complete(client, prompt, 1)
                if answer.cached_tokens // 16 != (0 if name == "computed" else 63):
                    raise RuntimeError(f"{answer.cached_tokens} tokens were cached for {name!r}")
                samples[name].append(1000 * answer.first_token)
                await asyncio.sleep(0.3)

        for _ in range(repeats):
            (await client.delete("/admin/tenants/default/cache")).raise_for_status()
            oldest, older, newest = (random_tokens(1024) for _ in range(3))
            for prompt in oldest, older, newest:
                await time_on_both(prompt, "computed", "peer")
            for prompt, tier in (older, "host"), (oldest, "disk"):
                found = await client.post("/v1/cache/query", json={"prompts": [prompt]})
                if all(r["tiers"][tier] < 976 for r in found.json()["results"][0]["replicas"]):
                    raise RuntimeError(f"the prompt isn't in the {tier} tier: {found.text}")
                await time_on_both(prompt, tier)
    return {name: values[:: len(values) // repeats] for name, values in samples.items() if name}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=4)
    with running_cluster(engine=ENGINE, routing={"profile": "round_robin"}) as url:
        samples = asyncio.run(measure(url, parser.parse_args().repeats))
    report("tiers", {"first token (ms)": samples})


if __name__ == "__main__":
    main()
