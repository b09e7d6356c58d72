"""Reads a running cluster into a backup, without holding anything up.

The order makes the parts fit. Usage is read first, so that no work is billed twice. A batch's files
are read before its job, so that one which hasn't ended has them. Files are read last, so that one
which has ended has its results.
"""

import asyncio
import contextlib
import io
import json
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Mapping
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

from cache.redis_results import RedisResults
from cluster.backup import KEY_USE, MANIFEST, RECORDS, Manifest, SavedResult, State
from cluster.control.release import VERSION
from cluster.jobs.files import FILE_TTL
from cluster.jobs.journal import PAGE_ITEMS
from cluster.jobs.queue import Queued
from cluster.stored import reachable
from cluster.tenants.records import Tenant

CHUNK_BYTES = 1 << 20
Member = str | bytes  # the name of the next one, or more of its content


class _Sink(io.RawIOBase):
    def __init__(self) -> None:
        self.written = bytearray()

    def write(self, data: bytes) -> int:  # type: ignore[override]
        self.written += data
        return len(data)

    def take(self) -> bytes:
        taken, self.written = bytes(self.written), bytearray()
        return taken


async def save(state: State) -> AsyncIterator[bytes]:
    """The first part, which is empty, comes once Redis has answered."""
    with reachable("Redis"):
        await state.meter.catch_up()
        await state.registry.refresh()
    yield b""
    sink = _Sink()
    with (
        ZipFile(sink, "w", ZIP_DEFLATED, compresslevel=1) as archive,
        contextlib.ExitStack() as last,
    ):
        async for part in _members(state):
            if isinstance(part, str):
                last.close()
                member = last.enter_context(archive.open(part, "w", force_zip64=True))
            else:
                await asyncio.to_thread(member.write, part)
            if len(sink.written) >= CHUNK_BYTES:
                yield sink.take()
    yield sink.take()


async def _members(state: State) -> AsyncIterator[Member]:
    records, tenants = state.registry.records, [*state.registry.tenants.values()]
    counts = Counter(tenants=len(tenants), keys=len(state.registry.key_owners), jobs=0, files=0)
    yield RECORDS
    yield json.dumps({name: record.encode() for name, record in records.items()}).encode()
    yield KEY_USE
    yield json.dumps(await state.last_use.export()).encode()
    for name in await state.meter.tenants():
        yield f"usage/{name}.json"
        yield await asyncio.to_thread(_encoded, await state.meter.export(name))
    for tenant in tenants:
        expiries = await _expiries(state, tenant.owner)
        batches = [key for key in expiries if key.startswith("batch_")]
        async for part in _contents(state, state.files.of_batches(tenant.owner, batches)):
            yield part
        yield f"results/{tenant.owner}.jsonl"
        for key, expiry in expiries.items():
            if saved := await _result(state, tenant, key, expiry):
                counts["jobs"] += not key.startswith("once_")
                yield await asyncio.to_thread(saved.encode) + b"\n"
        for file in await asyncio.to_thread(state.files.all, tenant.owner):
            path = state.files.root / tenant.owner / file.id
            async for part in _contents(state, [path, path.with_suffix(".json")]):
                yield part
            counts["files"] += 1
    yield MANIFEST
    yield Manifest(uuid.uuid4().hex, VERSION, int(time.time()), counts).encode()


def _encoded(value: object) -> bytes:
    return json.dumps(value).encode()


async def _expiries(state: State, owner: str) -> Mapping[str, float]:
    """Shared results are only a cache. Other stores don't tell when a result expires."""
    if isinstance(state.store, RedisResults):
        found = await state.store.expiries(owner)
    else:
        now, ttl = time.time(), state.settings.jobs.result_ttl
        keys = await state.store.keys(owner)
        found = {key: now + (FILE_TTL if key.startswith("batch_") else ttl) for key in keys}
    return {key: expiry for key, expiry in found.items() if not key.startswith("shared_")}


async def _result(state: State, tenant: Tenant, key: str, expiry: float) -> SavedResult | None:
    head, items = await state.store.head(tenant.owner, key), list[str]()
    # First, since they go when the job ends.
    notes = await state.queue.notes(Queued.named(tenant.name, tenant.owner, key))
    while head and (page := await state.store.read(tenant.owner, key, len(items), PAGE_ITEMS)):
        items += map(bytes.decode, page.items)
        if len(items) >= page.length:
            end = page.end.decode() if page.end else None
            return SavedResult(key, expiry, head.decode(), items, end, notes)
    return None


async def _contents(state: State, paths: Iterable[Path]) -> AsyncIterator[Member]:
    for path in paths:
        with (
            contextlib.suppress(FileNotFoundError),
            await asyncio.to_thread(path.open, "rb") as file,
        ):
            yield f"files/{path.relative_to(state.files.root)}"
            while chunk := await asyncio.to_thread(file.read, CHUNK_BYTES):
                yield chunk
