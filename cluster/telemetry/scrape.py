"""The whole cluster's metrics, gathered from Ray's exporter on each node."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

import httpx

NODE_SECONDS = 5.0
_NODE_UP = "ray_warmfront_node_up"
_FAMILY = re.compile(r"^# HELP (ray_warmfront_\w+).*\n# TYPE .*\n((?:[^#].*\n)*)", re.MULTILINE)


async def scrape(exporters: Mapping[str, str], headers: Mapping[str, str]) -> str:
    """`exporters` are URLs, by node. One that doesn't answer shows in `node_up`."""
    async with httpx.AsyncClient(
        headers=headers, timeout=NODE_SECONDS, trust_env=False, verify=False
    ) as client:  # They speak plain HTTP, and loading certificates would hold up the event loop.
        answers = await asyncio.gather(*(_read(client, url) for url in exporters.values()))
    lines = [f"# HELP {_NODE_UP} 1 if the node's metrics are here.", f"# TYPE {_NODE_UP} gauge"]
    for node, text in zip(exporters, answers, strict=True):
        lines.append(f'{_NODE_UP}{{node="{node}"}} {int(text is not None)}')
    return "\n".join(lines) + "\n" + await asyncio.to_thread(_merged, filter(None, answers))


async def _read(client: httpx.AsyncClient, url: str) -> str | None:
    try:
        return (await client.get(url)).raise_for_status().text
    except httpx.HTTPError:
        return None


def _merged(pages: Iterable[str]) -> str:
    """Prometheus wants each family once. Every series names its process, so none is repeated."""
    heads, samples = dict[str, str](), defaultdict[str, list[str]](list)
    for family in (family for page in pages for family in _FAMILY.finditer(page)):
        heads[family[1]] = family.string[family.start() : family.start(2)]
        samples[family[1]].append(family[2])
    return "".join(head + "".join(samples[name]) for name, head in heads.items())
