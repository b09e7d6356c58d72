"""Computes identical deterministic requests once, through a log in the result store.

One request writes the log and the others read it. Whoever appends next owns it, so if the writer
leaves or falls silent, a reader goes on from the deltas that are there. If the store is away or
full, each request computes for itself.
"""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from hashlib import sha256

from actors.protocol import EngineRequest
from cache.connection import STORE_SECONDS, Breaker
from cache.results import Page, QuotaError, ResultStore
from cluster import offload
from cluster.chores import pauses
from cluster.config.models import ModelSpec
from cluster.protocol.results import CompletionDelta
from cluster.requests.request import GenerationRequest
from cluster.stored import Stored
from cluster.tenants.records import Tenant

# From the deltas so far to those that follow.
Compute = Callable[[Sequence[CompletionDelta]], AsyncGenerator[CompletionDelta]]

BEAT_SECONDS, SILENCE_SECONDS = 2.0, 6.0
_TEXT_OPTIONS = {"stop", "echo", "tools", "tool_choice", "response_format"}
# These enter a key only when they are set, so that the stored keys of other requests stay valid.
_LATER_OPTIONS = {"min_tokens", "include_stop_str_in_output", "skip_special_tokens", "priority"}


@dataclass(frozen=True)
class Shared(Stored):
    writer: str  # empty once it has left
    piece: CompletionDelta | None = None
    origin: str = ""  # the first writer, which tells a log from one made after it expired


def shared_key(
    request: GenerationRequest,
    engine_requests: Sequence[EngineRequest],
    spec: ModelSpec | None = None,
) -> str | None:
    """None unless the tenant shares results and this one is deterministic."""
    greedy = engine_requests[0].sampling.greedy
    fixed = greedy or request.options.seed is not None
    if (
        not (request.tenant.settings.result_cache and fixed and request.generates)
        or request.earlier
    ):
        return None
    echoed = request.prompts if request.options.echo else None
    text_options = request.options.model_dump(include=_TEXT_OPTIONS)
    # With the tier, since a request must not wait for one that ranks below it.
    digest = sha256(ascii((text_options, request.is_chat, echoed, request.service_tier)).encode())
    if later := request.options.model_dump(include=_LATER_OPTIONS, exclude_defaults=True):
        digest.update(ascii(later).encode())
    if spec and spec.key:  # Models with the same weights may still read an output differently.
        digest.update(ascii((spec.key, spec.source, spec.chat_template, spec.tool_format)).encode())
    first, n = engine_requests[0].sampling, request.options.n
    # As in the stored keys. Spelled once, since a bias or a prompt may be long.
    draws = ascii(replace(first, seed=0) if greedy else first).replace("SamplingParams", "Sampling")
    for asked in engine_requests[::n]:  # Its root has the model, adapter, tenant and salt.
        parts = asked.root, asked.prompt, asked.max_tokens, sorted(asked.stop_ids), asked.grammar
        images = [(image.start, image.digest) for image in asked.images]
        spelled = ascii((parts, images) if images else parts)
        for number in range(n):
            digest.update(f"({spelled}, {draws.replace('choice=0', f'choice={number}')})".encode())
    return f"shared_{digest.hexdigest()}"


class Sharing:
    def __init__(self, store: ResultStore, ttl: float) -> None:
        self._store, self._ttl, self._breaker = store, ttl, Breaker(STORE_SECONDS)

    async def deltas(
        self, request: GenerationRequest, key: str, compute: Compute
    ) -> AsyncGenerator[CompletionDelta]:
        log, seen = (
            _Log(self._store, self._breaker, request.tenant, key),
            list[CompletionDelta](),
        )
        await log.open(self._ttl, request.tenant.settings.max_result_bytes // 2)
        async with aclosing(log.read_until_ours()) as theirs:
            async for delta in theirs:
                seen.append(delta)
                ours = {
                    "cached_tokens": delta["prompt_tokens"],
                    "service_tier": request.service_tier,
                }
                yield {**delta, **ours}  # type: ignore[typeddict-item]
        beating = asyncio.create_task(log.beat())
        try:
            async with aclosing(compute(seen)) as own:
                async for delta in own:
                    await log.write(delta)
                    log.stalled = True  # Should our caller stop reading, another takes over.
                    yield delta
                    log.stalled = False
        finally:
            beating.cancel()
            await asyncio.shield(log.write(leaving=True))


class _Log:
    """One request's place in it. It is never finished: a reader knows its own last delta."""

    def __init__(self, store: ResultStore, breaker: Breaker, tenant: Tenant, key: str) -> None:
        self._store, self._breaker, self._name = store, breaker, (tenant.owner, key)
        self._offload = partial(offload.in_process, tenant.name)
        self._writer, self._length, self._ours = secrets.token_hex(8), 0, False
        self._origin, self.stalled = self._writer, False
        self._writing = asyncio.Lock()

    async def open(self, ttl: float, quota: int) -> None:
        head = Shared("").encode()
        with contextlib.suppress(QuotaError):
            await self._breaker.call(lambda: self._store.create(*self._name, head, ttl, quota))

    async def read_until_ours(self) -> AsyncGenerator[CompletionDelta]:
        """Ends when this request has to compute, as the writer or for itself alone."""
        writer, heard, waits = "", time.monotonic(), pauses()
        while page := await self._breaker.call(self._next_page):
            items: list[Shared] = await self._offload(Shared.decode_all, page.items)
            if self._length and (
                page.length < self._length or {i.origin for i in items} - {self._origin}
            ):
                return
            for item in items:
                self._length, self._origin, writer = self._length + 1, item.origin, item.writer
                if item.piece:
                    yield item.piece
                heard, waits = time.monotonic(), pauses()
            if self._length < page.length:
                continue
            if writer and time.monotonic() < heard + SILENCE_SECONDS:
                await asyncio.sleep(next(waits))
            elif (won := await self._append(Shared(self._writer))) is not False:
                self._ours = bool(won)
                return

    async def beat(self) -> None:
        while self._ours:
            await asyncio.sleep(BEAT_SECONDS)
            if not self.stalled:
                await asyncio.shield(self.write())

    async def write(self, delta: CompletionDelta | None = None, *, leaving: bool = False) -> None:
        async with self._writing:
            item = Shared("" if leaving else self._writer, delta)
            self._ours = self._ours and bool(await self._append(item)) and not leaving

    async def _next_page(self) -> Page | None:
        return await self._store.read(*self._name, self._length, 1000)

    async def _append(self, item: Shared) -> bool | None:
        items = [await self._offload(Shared.encode, replace(item, origin=self._origin))]
        done = await self._breaker.call(
            lambda: self._store.append(*self._name, self._length, items)
        )
        self._length += bool(done)
        return done
