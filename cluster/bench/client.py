"""Timed requests to a running cluster."""

import asyncio
import json
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import NamedTuple

import httpx

from cluster.bench.loads import Call, Load

PROBE_OUTPUT, PROBE_STREAMS = 24, 8  # tokens; and streams on each replica


class Answer(NamedTuple):
    first_token: float  # seconds after it was sent
    gaps: list[float]  # seconds between its chunks
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    id: str = ""


class RefusedError(Exception):
    pass


async def complete(
    client: httpx.AsyncClient,
    prompt: str | list[int],
    max_tokens: int,
    tenant: str = "default",
    **more: object,
) -> Answer:
    body: dict[str, object] = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
    body.update(ignore_eos=True, stream=True, stream_options={"include_usage": True}, **more)
    began, moments, last = time.perf_counter(), [], ""
    headers = {"x-tenant": tenant}
    async with client.stream("POST", "/v1/completions", json=body, headers=headers) as response:
        if response.is_error:
            await response.aread()
            response.raise_for_status()
        async for line in response.aiter_lines():
            if line.startswith("data: {"):
                moments.append(time.perf_counter())
                last = line
    end = json.loads(last.removeprefix("data: ") or "{}")
    if not (usage := end.get("usage")):
        raise RefusedError(last)
    return Answer(
        moments[0] - began,
        [after - before for before, after in pairwise(moments[:-1])],
        usage["prompt_tokens"],
        (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0),
        usage["completion_tokens"],
        end["id"],
    )


class Probes(NamedTuple):
    """Seconds, on an idle cluster."""

    prefill: dict[int, float]  # on the replica, by the length of a cold prompt: 1 and two more
    latency: float  # the rest of the longest one's first token, which keeps no replica busy
    lone_token: float  # of output
    deep_token: float  # the same, after the longest of those prompts
    batched_token: float  # the same, beside `PROBE_STREAMS - 1` others


@dataclass
class Driver:
    """Its prompts are random tokens. It samples, since greedy text after those only repeats."""

    client: httpx.AsyncClient
    tenant: str
    options: dict[str, object]
    vocabulary: Sequence[int]

    async def probe(self, length: int, replicas: int) -> Probes:
        async def rounds(tokens: int, output: int) -> list[Answer]:
            return [await self._cold(tokens, output) for _ in range(3)]

        streams = (self._cold(1, 2 * PROBE_OUTPUT) for _ in range(PROBE_STREAMS * replicas))
        batched = await asyncio.gather(*streams)  # first, since it also warms every replica up
        lengths = {1: PROBE_OUTPUT, length // 3: 1, length: PROBE_OUTPUT}
        lone = {tokens: await rounds(tokens, output) for tokens, output in lengths.items()}
        prefill = {tokens: await self._prefill(own) for tokens, own in lone.items()}
        latency = max(0, median(each.first_token for each in lone[length]) - prefill[length])
        return Probes(prefill, latency, _pace(lone[1]), _pace(lone[length]), _pace(batched))

    async def run(self, load: Load, scale: int, ended: Callable[[], object]) -> list[Answer | str]:
        """Send each call at its time, however slow the answers are. A string is a failure."""

        async def send(call: Call) -> Answer | str:
            try:
                return await self._ask(call.prompt(self.vocabulary, scale), max(1, call.output))
            except httpx.HTTPStatusError as error:
                return f"{error.response.status_code} {error.response.text:.200}"
            except (httpx.HTTPError, RefusedError) as error:
                return repr(error)
            finally:
                ended()

        began, tasks = time.monotonic(), []
        for call in load:
            await asyncio.sleep(began + call.at - time.monotonic())
            tasks.append(asyncio.create_task(send(call)))
        return await asyncio.gather(*tasks)

    async def _prefill(self, answers: Sequence[Answer]) -> float:
        records = [await self.client.get(f"/admin/requests/{each.id}") for each in answers]
        return median(float(each.raise_for_status().json()["prefill_seconds"]) for each in records)

    async def _cold(self, tokens: int, output: int) -> Answer:
        salt = {"cache_salt": random.randbytes(8).hex()}
        return await self._ask(random.choices(self.vocabulary, k=tokens), output, **salt)

    async def _ask(self, prompt: list[int], output: int, **more: object) -> Answer:
        options = self.options | {"temperature": 1} | more
        return await complete(self.client, prompt, output, self.tenant, **options)


def _pace(answers: Sequence[Answer]) -> float:
    return median(sum(each.gaps) / max(1, each.completion_tokens - 1) for each in answers)
