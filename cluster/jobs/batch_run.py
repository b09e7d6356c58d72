"""Runs a batch's lines at the flex tier, a window of neighbours at a time."""

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from typing import Any, BinaryIO, NamedTuple

from filelock import AsyncFileLock

from cluster import offload
from cluster.chores import stop
from cluster.config import GatewayConfig
from cluster.errors import InternalError, RequestError, ServerError
from cluster.jobs.batch_input import Line, body_of, index_lines
from cluster.jobs.batch_output import Results
from cluster.jobs.conversations import with_history
from cluster.jobs.files import FILE_TTL, Files
from cluster.jobs.generating import PatientGenerator
from cluster.jobs.journal import Journal, patiently
from cluster.jobs.records import RESPONSES, Job, Outcome
from cluster.jobs.service import JobService
from cluster.offload.forks import forked
from cluster.protocol import BODIES, POOLING_BODIES
from cluster.requests.request import GenerationRequest
from cluster.validation import Json

logger = logging.getLogger("ray.serve")
REPORT_SECONDS = 0.5
LONG_LINE = 2 << 20  # bytes


Aside = Callable[..., Awaitable[Any]]


class _Files(NamedTuple):
    aside: Aside  # runs a function on the files' thread
    input: BinaryIO
    results: Results
    long_line: asyncio.Lock  # One at a time is held as objects.


@dataclass
class BatchRunner:
    _files: Files
    _service: JobService
    _generator: PatientGenerator
    _window: Callable[[str], int]
    _gateway: GatewayConfig

    async def run(self, journal: Journal) -> Outcome:
        job = journal.job
        # One thread does all the file work in turn, so none is left once the lock is let go.
        with contextlib.ExitStack() as stack:
            stack.callback((thread := ThreadPoolExecutor(1)).shutdown, wait=False)
            aside: Aside = partial(asyncio.get_running_loop().run_in_executor, thread)
            folder = await aside(self._files.folder, job.owner) / job.id
            try:
                input = await aside((folder / "input").open, "rb")
            except FileNotFoundError:
                problem = "the batch's input is gone: do all gateways share state_dir/files?"
                raise ServerError(problem) from None
            # A gateway that has lost the batch may still be writing, for a moment.
            async with AsyncFileLock(folder / "lock"):
                try:
                    asked = folder / "input", job.body["endpoint"], self._gateway.max_json_values
                    if not (
                        lines := await aside(forked, index_lines, *asked, self._gateway.is_strict)
                    ):
                        raise RequestError("the input file has no lines", code="empty_file")
                    results = await aside(Results, folder)
                    state = await self._work(
                        journal, _Files(aside, input, results, asyncio.Lock()), lines
                    )
                    made = await aside(self._publish, job, results)
                finally:
                    await asyncio.shield(aside(input.close))
        return Outcome(200, state | results.shown(len(lines)) | made)

    def salvage(self, job: Job, failure: Outcome) -> Outcome:
        """Publish the lines that had ended. If even that fails, the batch stays queued."""
        state = {"status": "failed", "failed_at": int(time.time())}
        if (folder := self._files.folder(job.owner) / job.id).exists():
            results = Results(folder)
            state |= results.shown(len(results.done)) | self._publish(job, results)
        return Outcome(200, state | {"errors": {"object": "list", "data": [failure.body["error"]]}})

    async def _work(self, journal: Journal, files: _Files, lines: list[Line]) -> Json:
        job, results, notes = journal.job, files.results, await journal.notes()
        began = json.loads(notes.get("progress", "{}")).get("in_progress_at", int(time.time()))
        left = iter([line for line in lines if line.number not in results.done])
        hands = [self._run_lines(job, files, left) for _ in range(self._window(job.tenant))]
        tasks, done = list(map(asyncio.create_task, hands)), len(results.done)
        try:
            while "cancelling_at" not in notes and time.time() < job.shown["expires_at"]:
                progress = {"status": "in_progress", "in_progress_at": began}
                await journal.note("progress", json.dumps(progress | results.shown(len(lines))))
                if done < (done := len(results.done)):
                    await journal.note("tries", 1)  # It isn't this batch that kills gateways.
                ended, running = await asyncio.wait(tasks, timeout=REPORT_SECONDS)
                for task in ended:
                    task.result()
                if not running:
                    break
                notes = await journal.notes()
        finally:
            await stop(tasks)
        return {"in_progress_at": began} | dict(await files.aside(_ending, notes, lines, results))

    async def _run_lines(self, job: Job, files: _Files, left: Iterator[Line]) -> None:
        for line in left:
            await self._generator.give_way()
            await offload.take_turn(job.tenant)
            try:
                async with files.long_line if line.size > LONG_LINE else contextlib.nullcontext():
                    outcome = await self._answer(job, files, line)
            except RequestError as error:
                outcome = Outcome.of(error)
            except Exception:
                logger.exception("Line %d of %s failed.", line.number, job.id)
                outcome = Outcome.of(InternalError())
            await asyncio.shield(files.aside(files.results.add, line, outcome))  # It is billed.

    async def _answer(self, job: Job, files: _Files, line: Line) -> Outcome:
        if line.problem:
            raise RequestError(line.problem, code="invalid_line")
        route, tenant = job.body["endpoint"], self._generator.tenant_of(job)
        fields = await files.aside(body_of, files.input, line) | {"service_tier": "flex"}
        for field in "stream", "background":
            if fields.get(field):
                raise RequestError("is not for a batch", param=field)
        if route in POOLING_BODIES:
            return await self._generator.pool(job, route, fields, self._gateway.is_strict)
        if route == RESPONSES:
            fields = await patiently(partial(with_history, self._service, tenant, fields))
            fields |= {"store": False}
        body = await offload.in_process(
            job.tenant, BODIES[route].read, fields, self._gateway.is_strict
        )
        return await self._generator.answer(job, body, GenerationRequest.of(body, tenant, job.key))

    def _publish(self, job: Job, results: Results) -> Json:
        """Safe to repeat, should this gateway die before the outcome is stored."""
        ttl, made = (job.body.get("output_expires_after") or {}).get("seconds", FILE_TTL), {}
        for kind, path in results.paths.items():
            if path.stat().st_size:
                id = "file-" + sha256(f"{job.id} {kind}".encode()).hexdigest()[:32]
                target = self._files.folder(job.owner) / id
                target.unlink(missing_ok=True)  # After a restore, it may be another run's.
                target.hardlink_to(path)
                self._files.publish(target, f"{job.id}_{kind}.jsonl", "batch_output", int(ttl))
                made[f"{kind}_file_id"] = id
        return made


def _ending(notes: dict[str, str], lines: list[Line], results: Results) -> Json:
    now, undone = int(time.time()), [line for line in lines if line.number not in results.done]
    if "cancelling_at" in notes:
        asked = int(notes["cancelling_at"])
        return {"status": "cancelled", "cancelling_at": asked, "cancelled_at": now}
    late = Outcome.of(RequestError("the completion window ended first", code="batch_expired"))
    for line in undone:
        results.add(line, late)
    status = (
        "failed" if all(line.problem for line in lines) else "expired" if undone else "completed"
    )
    return {"status": status, "finalizing_at": now, f"{status}_at": now}
