"""Runs a workflow: each step once, as soon as the steps that it uses have ended."""

import asyncio
import inspect
import json
import logging
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from string import Template
from typing import Any, TypeVar

from cluster import offload
from cluster.config.workflows import ITEM, Step, Workflow
from cluster.errors import NotFoundError, RequestError, ServerError
from cluster.jobs.generating import PatientGenerator
from cluster.jobs.journal import Journal
from cluster.jobs.records import WORKFLOWS, Entry, Outcome
from cluster.protocol.auxiliary import WorkflowBody
from cluster.protocol.messages import Prompt, parse_prompt
from cluster.protocol.results import CompletionDelta, collect
from cluster.requests.generation import Generator
from cluster.requests.request import GenerationRequest
from cluster.tenants.records import Tenant
from cluster.validation import Json

logger = logging.getLogger("ray.serve")
T = TypeVar("T")
MAX_ITEMS = 1024
_THREADS = ThreadPoolExecutor(1024)  # for the operator's functions, which may block for long
TENANT_THREADS = 32


@dataclass
class Workflows:
    _workflows: Mapping[str, Workflow]
    _generator: Generator
    _patient: PatientGenerator
    _window: Callable[[str], int]

    def check(self, name: object, body: WorkflowBody) -> Workflow:
        if not isinstance(name, str) or name not in self._workflows:
            raise NotFoundError(f"no workflow {name!r:.80}", code="workflow_not_found")
        workflow = self._workflows[name]
        for input in sorted(body.inputs.keys() ^ set(workflow.inputs)):
            problem = "is required" if input in workflow.inputs else "is not one of its inputs"
            raise RequestError(problem, param=f"inputs.{input:.80}")
        for input in body.inputs.keys() & {step.for_each for step in workflow.steps.values()}:
            _items(body.inputs[input], f"inputs.{input}")
        return workflow

    async def run(self, name: object, body: WorkflowBody, tenant: Tenant, key: str) -> Json:
        workflow, window = self.check(name, body), self._window(tenant.name)
        return await _Run(workflow, body, tenant, key, self._generator.generate, window).result()

    async def run_job(self, journal: Journal) -> Outcome:
        job = journal.job
        body = await offload.in_process(job.tenant, WorkflowBody.read, job.body)
        workflow = self.check(job.route.removeprefix(f"{WORKFLOWS}/"), body)
        tenant, deltas = self._patient.tenant_of(job), partial(self._patient.deltas, job)
        run = _Run(workflow, body, tenant, job.key, deltas, self._window(job.tenant), journal)
        return Outcome(200, await run.result())


class _Run:
    def __init__(
        self,
        workflow: Workflow,
        body: WorkflowBody,
        tenant: Tenant,
        key: str,
        deltas: Callable[[GenerationRequest], AsyncGenerator[CompletionDelta]],
        window: int,
        journal: Journal | None = None,
    ) -> None:
        self._workflow, self._inputs, self._tenant, self._key = workflow, body.inputs, tenant, key
        self._deltas, self._turns, self._journal = deltas, asyncio.Semaphore(window), journal
        self._steps: dict[str, asyncio.Future[Any]] = {}
        self._done: dict[tuple[str, int], Json] = {}  # by step and item
        self._writing = asyncio.Lock()

    async def result(self) -> Json:
        for entry in await self._journal.earlier() if self._journal else ():
            self._done[entry.event["step"], entry.event["item"]] = entry.event
        for name, step in self._workflow.steps.items():
            self._steps[name] = asyncio.ensure_future(self._step(name, step))
        outputs = dict(zip(self._steps, await _all(self._steps.values()), strict=True))
        usage = Counter[str]()
        for done in self._done.values():
            usage.update(done["usage"])
        counts = "prompt_tokens", "cached_tokens", "completion_tokens"
        return {"outputs": outputs, "usage": {name: usage[name] for name in counts}}

    async def _step(self, name: str, step: Step) -> Any:
        values = self._inputs | self._workflow.config_of(step).constants
        values |= {used: await self._steps[used] for used in step.uses & self._steps.keys()}
        items = _items(values[step.for_each], step.for_each) if step.for_each else [None]
        if not step.function:  # Once for all the items, and off the loop, as inputs may be large.
            names = sorted(step.quotes - ({ITEM} if step.for_each else set()))
            quoted = [values[each] for each in names]
            texts, items = await offload.in_thread(
                self._tenant.name,
                lambda: [[*map(_text, each)] for each in (quoted, items)],
                large=offload.is_large((quoted, items)),
            )
            values = dict(zip(names, texts, strict=True))
        each = (values | ({ITEM: item} if step.for_each else {}) for item in items)
        results = await _all(self._once(name, n, step, own) for n, own in enumerate(each))
        return results if step.for_each else results[0]

    async def _once(self, name: str, item: int, step: Step, values: Json) -> Any:
        if (name, item) not in self._done:
            async with self._turns:
                try:
                    done = await (
                        _call(self._tenant.name, step, values)
                        if step.function
                        else self._ask(step, values)
                    )
                except RequestError as error:
                    error.args = (f"{error.args[0]} (in step {name!r})",)
                    raise
            self._done[name, item] = done = done | {"step": name, "item": item}
            if self._journal:
                await self._journal.write(Entry(done))
        return self._done[name, item]["value"]

    async def _ask(self, step: Step, texts: Json) -> Json:
        options = self._workflow.config_of(step)
        async with self._writing:  # One by one, so that few are written if the first is too long.
            large = offload.is_large(texts)
            prompt = await offload.in_thread(self._tenant.name, _prompt, step, texts, large=large)
        request = GenerationRequest(self._tenant, self._key, [prompt], options)
        (answer,) = await collect(self._deltas(request))
        usage = {"prompt_tokens": answer["prompt_tokens"], "cached_tokens": answer["cached_tokens"]}
        usage["completion_tokens"] = len(answer["token_ids"])
        structured = options.schema_of_answer is not None
        try:
            return {
                "value": json.loads(answer["text"]) if structured else answer["text"],
                "usage": usage,
            }
        except ValueError:
            raise RequestError("the output ended before its JSON did") from None


def _prompt(step: Step, texts: Json) -> Prompt:
    if not step.messages:
        return Template(step.prompt or "").substitute(texts)
    turns = ((turn.role, Template(turn.content)) for turn in step.messages)
    return parse_prompt([{"role": r, "content": t.substitute(texts)} for r, t in turns])


async def _call(tenant: str, step: Step, values: Json) -> Json:
    names = [*step.needs, *([ITEM] if step.for_each else [])]
    try:
        # Copied through JSON, so that a function neither changes nor returns what can't be stored.
        arguments = await _copy(tenant, {name: values[name] for name in names})
        async with offload.turns_of(tenant, "functions", TENANT_THREADS):
            value = await asyncio.wrap_future(_THREADS.submit(step.load(), **arguments))
        value = await value if inspect.isawaitable(value) else value
        return {"value": await _copy(tenant, value), "usage": {}}
    except Exception as error:
        logger.exception("The workflow function %s failed.", step.function)
        raise ServerError(f"its function raised {type(error).__name__}") from None


async def _copy(tenant: str, value: object) -> Any:
    text = await offload.in_process(tenant, partial(json.dumps, allow_nan=False), value)
    return await offload.in_process(tenant, json.loads, text)


async def _all(work: Iterable[Awaitable[T]]) -> list[T]:
    """The first failure cancels the rest."""
    tasks = list(map(asyncio.ensure_future, work))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _items(value: object, param: str) -> list[Any]:
    if not isinstance(value, list) or len(value) > MAX_ITEMS:
        raise RequestError(f"should be a list of at most {MAX_ITEMS:,}", param=param)
    return value


def _text(value: object) -> str:
    if isinstance(value, list):
        return "\n".join(map(_text, value))
    spell = partial(json.dumps, ensure_ascii=False)
    return value if isinstance(value, str) else offload.sparing_gil(spell, value)
