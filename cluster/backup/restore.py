"""Fills a running cluster from a backup. Every step can be repeated, should one be cut short."""

import asyncio
import json
import os
import re
import shutil
import sys
import time
import zlib
from collections.abc import Awaitable, Callable
from typing import IO, Any
from zipfile import BadZipFile, ZipFile

from filelock import FileLock, Timeout

from actors.protocol import SHARED
from cluster.backup import KEY_USE, MANIFEST, RECORDS, Manifest, SavedResult, State
from cluster.errors import ConflictError, RequestError, ServerError
from cluster.jobs.journal import PAGE_ITEMS
from cluster.jobs.queue import Queued
from cluster.jobs.records import Job
from cluster.stored import reachable
from cluster.telemetry.log import log_admin
from cluster.tenants.records import Record, Records, apply_config, shared_keys

_OWNER = r"[\w-]+\.\d+"
_FILE = re.compile(rf"files/({_OWNER})/(file-\w+|batch_\w+)(\.json|/input|/output|/error)?")
_RESULTS, _USAGE = re.compile(rf"results/({_OWNER})\.jsonl"), re.compile(r"usage/([\w-]+)\.json")
_REMEDY = "restore into a new state_dir or redis_prefix"

Unfinished = dict[Queued, tuple[int, dict[str, str]]]  # when each was made, and its notes


async def restore(
    state: State, file: IO[bytes], spread: Callable[[], Awaitable[None]]
) -> dict[str, Any]:
    """`spread` returns once every gateway knows the tenants."""
    state.files.root.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        with FileLock(state.files.root / "restoring", timeout=0):
            return await _restore(state, file, spread)
    except Timeout:
        raise ConflictError("a restore is still running; wait for it to end") from None


async def _restore(
    state: State, file: IO[bytes], spread: Callable[[], Awaitable[None]]
) -> dict[str, Any]:
    archive, manifest, saved = await asyncio.to_thread(_open, file)
    declared, marker = state.settings.declared(), f"{state.settings.redis_prefix}:restoring:1"
    # What this config lacks would otherwise be disabled, as if it had been taken out.
    undeclared = [n for n, r in saved.items() if r.declared is not None and n not in declared]
    kept = {name: saved[name].but(declared=None) for name in undeclared if not saved[name].dropped}
    records = apply_config(saved | kept, declared)
    _check_fit(state, records)
    with reachable("Redis"):
        if (begun := await state.redis.get(marker)) not in (None, manifest.id.encode()):
            raise ConflictError("another backup is partly restored here; restore that one again")
        await state.registry.refresh()
        # That generation is made once, at random, and so names an installation.
        if not (applied := state.registry.records[SHARED].generation == saved[SHARED].generation):
            _check_unchanged(state)
        elif not begun:
            raise ConflictError(f"the backup is of this cluster, or is restored already; {_REMEDY}")
        if not begun:
            await _check_no_jobs(state)
            await state.redis.set(marker, manifest.id)
        jobs = await _restore_results(state, archive)
        for name in archive.namelist():
            if found := _USAGE.fullmatch(name):
                usage = await asyncio.to_thread(json.load, archive.open(name))
                await state.meter.restore(found[1], usage, manifest.id)
        await state.last_use.restore(json.loads(archive.read(KEY_USE)))
    await asyncio.to_thread(_restore_files, state, archive, {job.id for job in jobs})
    if not applied:
        await state.registry.amend(lambda _: records)
    await spread()
    with reachable("Redis"):
        for job, (_, notes) in sorted(jobs.items(), key=lambda each: each[1][0]):
            await state.queue.add(job, sys.maxsize)
            for name in notes.keys() - {"entry", "tries"}:
                await state.queue.note(job, name, notes[name])
        await state.redis.delete(marker)
    log_admin("restore", backup=manifest.id)
    summary = {"created": manifest.created, **manifest.counts, "resumed_jobs": len(jobs)}
    return summary | {"not_in_config": sorted(kept)}


def _open(file: IO[bytes]) -> tuple[ZipFile, Manifest, Records]:
    try:
        archive = ZipFile(file)
        manifest = Manifest.decode(archive.read(MANIFEST))
        if damaged := archive.testzip():
            raise BadZipFile(f"{damaged} fails its checksum")
        stored = json.loads(archive.read(RECORDS))
        return archive, manifest, {name: Record.decode(text) for name, text in stored.items()}
    except ServerError:
        raise RequestError("the backup is of a newer Warmfront; upgrade this cluster") from None
    except (BadZipFile, zlib.error, EOFError, KeyError, ValueError, TypeError) as error:
        raise RequestError(f"this isn't a whole Warmfront backup: {error}") from None


def _check_fit(state: State, records: Records) -> None:
    keys, settings = {key for each in records.values() for key in each.keys}, state.settings
    if keys and not settings.admin_key:
        raise ConflictError("the backup has tenants' keys, which need admin_key in the config")
    if keys & {settings.admin_key, settings.metrics_key} or shared_keys(records):
        raise ConflictError("the config gives one of the backup's keys to someone else")


def _check_unchanged(state: State) -> None:
    fresh = apply_config({}, state.settings.declared())
    for name, record in state.registry.records.items():
        if name != SHARED and (name not in fresh or record.fields != fresh[name].fields):
            raise ConflictError(f"this cluster isn't empty: it has changes to {name!r}; {_REMEDY}")


async def _check_no_jobs(state: State) -> None:
    """Its usage is kept, as are any files: they may have outlived a Redis that was lost."""
    for tenant in state.registry.tenants.values():
        if any(not key.startswith("shared_") for key in await state.store.keys(tenant.owner)):
            raise ConflictError(f"this cluster isn't empty: {tenant.name!r} has jobs; {_REMEDY}")


async def _restore_results(state: State, archive: ZipFile) -> Unfinished:
    store, jobs = state.store, Unfinished()
    for found in filter(None, map(_RESULTS.fullmatch, archive.namelist())):
        owner, lines = found[1], map(SavedResult.decode, archive.open(found[0]))
        while saved := await asyncio.to_thread(next, lines, None):
            if (ttl := saved.expires_at - time.time()) < 1:
                continue
            await store.create(owner, saved.key, saved.head.encode(), ttl, sys.maxsize)
            for at in range(0, len(saved.items), PAGE_ITEMS):
                items = [item.encode() for item in saved.items[at : at + PAGE_ITEMS]]
                await store.append(owner, saved.key, at, items)
            if saved.end:
                await store.finish(owner, saved.key, saved.end.encode(), ttl)
            elif not saved.key.startswith("once_"):
                job = await asyncio.to_thread(Job.decode, saved.head.encode())
                jobs[Queued.of(job)] = job.created, saved.notes
    return jobs


def _restore_files(state: State, archive: ZipFile, unfinished: set[str]) -> None:
    for found in filter(None, map(_FILE.fullmatch, archive.namelist())):
        owner, id, rest = found.groups("")
        path = state.files.folder(owner) / (id + rest)
        if (id.startswith("file-") or id in unfinished) and not path.exists():
            path.parent.mkdir(exist_ok=True)
            with (
                archive.open(found[0]) as saved,
                (draft := path.with_suffix(".draft")).open("wb") as copy,
            ):
                shutil.copyfileobj(saved, copy)
                copy.flush()
                os.fsync(copy)
            draft.replace(path)
