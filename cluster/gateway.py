"""The ingress deployment. Its public methods are the handle."""

import asyncio
import gc
import sys
from collections.abc import AsyncIterator, Container
from contextlib import aclosing, suppress
from typing import Any, TypeVar

from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from actors.config import ModelSource
from actors.replica.discovery import watch
from cluster import offload
from cluster.api.app import create_api
from cluster.api.listener import Listener, share_port
from cluster.cache_api.prefixes import Found, Holding, Prefix
from cluster.chores import start_chores, stop
from cluster.config import Settings
from cluster.config.tenants import DEFAULT
from cluster.control import ray_serve
from cluster.errors import RequestError, builtin_error, builtin_errors
from cluster.jobs.records import BATCHES, HANDLE, WORKFLOWS, Job, Outcome
from cluster.offload import forks
from cluster.protocol.auxiliary import WorkflowBody
from cluster.protocol.completions import HandleBody
from cluster.protocol.embeddings import EmbeddingsBody
from cluster.protocol.messages import parse_prompt
from cluster.protocol.options import CacheOptions, Namespace, Options, Queries
from cluster.protocol.rerank import RerankBody
from cluster.protocol.results import CompletionDelta, Prewarmed, Result, result_of
from cluster.requests.request import GenerationRequest
from cluster.services import Services
from cluster.status import PoolState, Status
from cluster.telemetry.log import acting, log_to
from cluster.tenants.records import Tenant
from cluster.text.tokenizer import tokenizer_class
from cluster.validation import Json, Model

M = TypeVar("M", bound=Model)

SUPERVISOR_WAIT_SECONDS = 60.0


@serve.ingress()
class Gateway:
    async def __init__(  # type: ignore[misc]  # Serve awaits it
        self, settings: Settings, source: ModelSource, supervisor: DeploymentHandle[Any]
    ) -> None:
        log_to(settings.log_file)
        tokenizer_class()  # now, while the replicas load
        forks.SERVER.start()
        sys.setswitchinterval(0.001)  # how long the event loop waits for a thread's GIL
        async with asyncio.timeout(SUPERVISOR_WAIT_SECONDS):  # Serve then starts us again.
            records = await supervisor.options(_by_reference=True).records.remote()
        http = await asyncio.to_thread(ray_serve.own_listener, serve.get_replica_context().app_name)
        port = http and share_port(http, ray_serve.session_folder())  # before any job is taken
        self._services = Services(settings, source, records)
        await self._services.budgets.refresh()  # or a restart would open every budget for a moment
        self._api = create_api(self._services)
        self._listener = Listener(self._api, http, port) if http and port else None
        context, self._leaving = serve.get_replica_context(), False
        self._id, self._listed = context.replica_id.unique_id, True
        watch(context.app_name, context.deployment, self._note_running)
        self._chores = start_chores((self._notice_draining, 0.25))
        gc.freeze()  # A full collection would stop the loop to walk all that was imported.

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._api

    async def generate(self, prompt: object, tenant: str = DEFAULT, **options: object) -> Result:
        """Complete a string, a list of token ids or a list of chat messages."""
        with builtin_errors():
            request = await self._request(prompt, tenant, options)
            choices = await self._services.generator.whole(request)
        return result_of(choices)

    async def stream(
        self, prompt: object, tenant: str = DEFAULT, **options: object
    ) -> AsyncIterator[CompletionDelta]:
        """Like `generate`, delta by delta. Call it through `handle.options(stream=True)`."""
        with builtin_errors():
            request = await self._request(prompt, tenant, options)
            async with aclosing(self._services.generator.generate(request)) as deltas:
                async for delta in deltas:
                    yield delta

    async def embed(self, input: object, tenant: str = DEFAULT, **options: object) -> Json:
        """Embed a string, a list of token ids, or a list of either."""
        with builtin_errors():
            body = await _parsed(tenant, EmbeddingsBody, {"input": input, **options})
            return await self._services.jobs.pooler.for_handle(body, tenant)

    async def rerank(
        self, query: object, documents: object, tenant: str = DEFAULT, **options: object
    ) -> Json:
        """Score each document against the query. The best comes first."""
        with builtin_errors():
            fields = {"query": query, "documents": documents, **options}
            body = await _parsed(tenant, RerankBody, fields)
            return await self._services.jobs.pooler.for_handle(body, tenant)

    async def workflow(self, name: str, inputs: object = None, tenant: str = DEFAULT) -> Json:
        """Run one of the config's workflows."""
        with builtin_errors():
            caller = self._services.registry.active(tenant)
            body = await _parsed(tenant, WorkflowBody, {"inputs": inputs})
            return await self._services.jobs.workflows.run(name, body, caller, "handle")

    async def submit(
        self,
        prompt: object,
        tenant: str = DEFAULT,
        *,
        workflow: str | None = None,
        idempotency_key: str | None = None,
        **options: object,
    ) -> str:
        """`generate` as a job, whose id is returned. With `workflow`, `prompt` is its inputs."""
        with builtin_errors():
            if workflow is None:
                route, body = HANDLE, {"prompt": prompt, **options}
                caller = self._caller(tenant, await _parsed(tenant, HandleBody, body))
            else:
                route, body = f"{WORKFLOWS}/{workflow}", {"inputs": prompt, **options}
                caller = self._services.registry.active(tenant)
                self._services.jobs.workflows.check(
                    workflow, await _parsed(tenant, WorkflowBody, body)
                )
            job = Job.new(caller, "handle", route, body)
            return (await self._services.jobs.service.submit(caller, job, idempotency_key)).id

    async def result(self, job: str, tenant: str = DEFAULT, timeout: float | None = None) -> Json:
        """Wait for a job's result, or raise its error. After `timeout` seconds: `TimeoutError`."""
        with builtin_errors():
            found, service = await self._job(job, tenant), self._services.jobs.service
            if not (outcome := (await service.read(found)).outcome):
                with suppress(TimeoutError):
                    async with asyncio.timeout(timeout):
                        (outcome,) = [
                            end async for end in service.follow(found) if isinstance(end, Outcome)
                        ]
        if not outcome:
            raise builtin_error(f"the job hasn't ended after {timeout} s", 408, "timeout")
        if outcome.status != 200:  # It is stored, so there is no `retry_after`.
            error = outcome.body["error"]
            raise builtin_error(error["message"], outcome.status, error["code"])
        return outcome.body

    async def cancel(self, job: str, tenant: str = DEFAULT) -> bool:
        """Stop a job. False if it had already ended."""
        with builtin_errors():
            return await self._services.jobs.service.cancel(await self._job(job, tenant))

    async def query(self, prompts: object, tenant: str = DEFAULT, **options: object) -> list[Found]:
        """For each prompt, how many of its tokens are cached, and where."""
        with builtin_errors():
            asked = await _parsed(tenant, Queries, {"prompts": prompts, **options})
            caller = self._caller(tenant, asked)
            return await self._services.cache.query(caller, asked.parsed(), asked)

    async def prewarm(self, prompt: object, tenant: str = DEFAULT, **options: object) -> Prewarmed:
        """Compute and cache a prompt without generating."""
        with builtin_errors():
            caller, asked = self._services.registry.active(tenant), CacheOptions.parse(options)
            request = GenerationRequest.to_prewarm(caller, "handle", parse_prompt(prompt), asked)
            return await self._services.generator.prewarm(request)

    async def read_cache(self, tokens: object, tenant: str = DEFAULT, **options: object) -> Prefix:
        """Experimental. The longest cached prefix of `tokens`, with a payload for each block."""
        with builtin_errors():
            caller = self._caller(tenant, asked := Namespace.parse(options))
            return await self._services.cache.read(caller, parse_prompt(tokens, "tokens"), asked)

    async def write_cache(
        self, tokens: object, payloads: object, tenant: str = DEFAULT, **options: object
    ) -> Holding:
        """Experimental. Cache what `read_cache` gave, here or in a cluster of the same model."""
        with builtin_errors():
            caller = self._caller(tenant, asked := Namespace.parse(options))
            prompt = parse_prompt(tokens, "tokens")
            return await self._services.cache.write(caller, prompt, payloads, asked)

    async def scale(
        self, tenant: str, replicas: int | dict[str, float], model: str | None = None
    ) -> PoolState:
        """Set the size of a tenant's pool, or of `shared`. Returns at once."""
        acting.set({"actor": "handle"})
        with builtin_errors():
            return await self._services.scale(tenant, {"replicas": replicas, "model": model})

    async def status(self) -> Status:
        return await self._services.status()

    async def __del__(self) -> None:
        if hasattr(self, "_chores"):
            await stop(self._chores)
            self._take_no_more()
            if self._listener:  # Serve has waited only for the calls that it made itself.
                await self._listener.drain()
            await self._services.close()

    def _note_running(self, running: Container[str]) -> None:
        self._listed = self._id in running

    async def _notice_draining(self) -> None:
        if not (self._listed or self._leaving) and await asyncio.to_thread(ray_serve.is_draining):
            self._take_no_more()

    def _take_no_more(self) -> None:
        """What is new is left to the successors, whose config it may need."""
        self._leaving, self._services.jobs.worker.taking = True, False
        if self._listener:
            self._listener.close()

    async def _job(self, id: str, tenant: str) -> Job:
        job = await self._services.jobs.service.find(self._services.registry.active(tenant), id)
        if not job or job.route == BATCHES:
            raise RequestError("is unknown, or has expired", param="job")
        return job

    def _caller(self, tenant: str, asked: Namespace) -> Tenant:
        caller = self._services.registry.active(tenant)
        self._services.generator.check_model(caller, asked.model)
        return caller

    async def _request(
        self, prompt: object, tenant: str, options: dict[str, object]
    ) -> GenerationRequest:
        caller = self._services.registry.active(tenant)
        parsed = await offload.in_process(tenant, parse_prompt, prompt)
        return GenerationRequest(
            caller, "handle", [parsed], await _parsed(tenant, Options, options)
        )


async def _parsed(tenant: str, model: type[M], fields: Json) -> M:
    return await offload.in_process(str(tenant), model.parse, fields)
