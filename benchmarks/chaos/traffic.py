"""Clients of several tenants that know every right answer, and note how each request ended."""

import asyncio
import json
import random
import time
from dataclasses import dataclass
from typing import Any

import httpx

from benchmarks.cluster import client_of

TENANTS: dict[str, dict[str, object]] = {
    "chat": {"weight": 3, "max_concurrent": 1000},
    "agents": {"tokens_per_minute": 10**8, "max_cache_share": 0.5},
    "reports": {},
}
ROUTE = "/v1/completions"
PATIENCE_SECONDS = 180
_NUMBERS = {"type": "array", "items": {"enum": [1, 22, 333]}, "minItems": 40}
_SCHEMA = {"type": "json_schema", "json_schema": {"name": "numbers", "schema": _NUMBERS}}
_STYLES: list[dict[str, object]] = [
    {"temperature": 0, "ignore_eos": True},
    {"temperature": 0, "stop": ["zz", "ing"]},
    {"seed": 7, "frequency_penalty": 0.5, "top_k": 40},
    {"seed": 8, "response_format": _SCHEMA},
]


class CutOffError(Exception):
    """The answer ended without a word from Warmfront, as when its gateway dies."""


@dataclass
class Ended:
    kind: str  # "plain", "stream" or "job"
    outcome: str  # "right", "wrong", "cut off", "refused", "lost", or an error's text
    began: float
    at: float


class Traffic:
    def __init__(self, url: str, rng: random.Random) -> None:
        self.ended: list[Ended] = []
        self.stopping = False
        self._http, self._rng = client_of(url), rng
        self._http.headers["connection"] = "close"  # so that no request meets an earlier fault
        self._cases: list[tuple[dict[str, object], str]] = []

    async def learn_answers(self) -> None:
        heads = [[self._rng.randrange(100, 30_000) for _ in range(n)] for n in (20, 200, 700)]
        for n, style in enumerate(_STYLES * len(heads)):
            body = style | {"prompt": [*heads[n % len(heads)], 100 + n], "max_tokens": 100}
            self._cases.append((body, await self._plain(body, {})))

    async def client(self, kind: str) -> None:
        while not self.stopping:
            body, expected = self._rng.choice(self._cases)
            headers, began = {"x-tenant": self._rng.choice(list(TENANTS))}, time.monotonic()
            try:
                async with asyncio.timeout(PATIENCE_SECONDS):
                    outcome = await self._ask(kind, body, expected, headers)
            except (httpx.TransportError, CutOffError):
                outcome = "cut off"
            except (RuntimeError, TimeoutError) as error:
                outcome = str(error) or "no answer"
            self.ended.append(Ended(kind, outcome, began, time.monotonic()))
            await asyncio.sleep(self._rng.uniform(0.2, 1))

    async def _ask(
        self, kind: str, body: dict[str, object], expected: str, headers: dict[str, str]
    ) -> str:
        if kind == "job":
            return await self._job(body, expected, headers)
        send = self._stream if kind == "stream" else self._plain
        text = await send(body, headers)
        return "right" if text == expected else "wrong"

    async def _plain(self, body: object, headers: dict[str, str]) -> str:
        return _text((await self._http.post(ROUTE, json=body, headers=headers)).text)

    async def _stream(self, body: dict[str, object], headers: dict[str, str]) -> str:
        response = await self._http.post(ROUTE, json=body | {"stream": True}, headers=headers)
        events = [event.removeprefix("data: ") for event in response.text.strip().split("\n\n")]
        return "".join(map(_text, events[:-1] if events[-1] == "[DONE]" else [*events, ""]))

    async def _job(self, body: dict[str, object], expected: str, headers: dict[str, str]) -> str:
        sent = await self._http.post(ROUTE, json=body, headers=headers | {"x-synchronous": "false"})
        if not sent.is_success:
            return "refused" if sent.status_code == 503 else _text(sent.text)
        headers = headers | {"x-starting-token": sent.headers["x-next-token"]}
        while True:
            await asyncio.sleep(0.5)
            try:
                page = await self._http.post(ROUTE, headers=headers)
                if page.status_code == 400:
                    return "lost"
                if page.status_code not in (202, 503):
                    return "right" if _text(page.text) == expected else "wrong"
            except (httpx.TransportError, CutOffError):
                continue


def _text(answer: str) -> str:
    try:
        parsed: Any = json.loads(answer)
    except ValueError:
        raise CutOffError from None
    if "error" in parsed:
        raise RuntimeError(parsed["error"]["message"])
    return str(parsed["choices"][0]["text"])
