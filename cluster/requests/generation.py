"""The path that every request takes, whichever door it came through."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import cast

from cluster import offload
from cluster.config.models import ModelSpec
from cluster.config.tenants import UNLIMITED
from cluster.errors import RequestError
from cluster.pools.fleet import Fleet
from cluster.protocol.options import MAX_CHOICES
from cluster.protocol.results import CompletionDelta, Prewarmed, collect
from cluster.requests.admission import Admission
from cluster.requests.choices import Choice
from cluster.requests.dispatch import Dispatcher
from cluster.requests.images import fetch_images
from cluster.requests.preprocessing import make_choices
from cluster.requests.request import GenerationRequest
from cluster.requests.sharing import Sharing, shared_key
from cluster.tenants.records import Tenant
from cluster.tenants.registry import Registry
from cluster.text.tokenizer import ServedModel

USUAL_OUTPUT_TOKENS = 256  # reserved for a request that sets no limit


@dataclass
class Generator:
    fleet: Fleet
    admission: Admission
    dispatcher: Dispatcher
    sharing: Sharing

    @property
    def registry(self) -> Registry:
        return self.fleet.registry

    async def generate(self, request: GenerationRequest) -> AsyncGenerator[CompletionDelta]:
        """The deltas of all choices, as they come. Closing the generator cancels the work."""
        spec = self.registry.resolve(request.tenant, request.options.model)
        if request.choices > MAX_CHOICES:  # before they count as queued
            raise RequestError(f"at most {MAX_CHOICES} prompts x n in a request", param="prompt")
        left = request.choices - sum(bool(delta["finish_reason"]) for delta in request.earlier)
        if not left:
            return
        async with self.admission.ticket(request, spec) as ticket:
            model, choices, key = await self.prepare(request, spec)
            prompts = (each.engine_request for each in choices[:: request.options.n])
            request.summary.prompt_length = sum(p.encoder_tokens or len(p.prompt) for p in prompts)
            ticket.choices, tokens = choices, await self._estimate(choices, model, spec)
            await self.admission.reserve(ticket, tokens)
            compute = partial(self.dispatcher.generate, choices, model.info, spec.key)
            source = self.sharing.deltas(request, key, compute) if key else compute(request.earlier)
            async with aclosing(source):
                async for delta in source:
                    self.admission.record(ticket, delta)
                    left -= delta["finish_reason"] is not None
                    if not left:
                        ticket.finished = True
                        break
                    yield delta
        yield delta  # after settling, so that the caller's next request sees this one's effect

    async def whole(self, request: GenerationRequest) -> list[CompletionDelta]:
        return await collect(self.generate(request))

    async def prewarm(self, request: GenerationRequest) -> Prewarmed:
        (done,) = await self.whole(request)
        return cast(Prewarmed, {name: dict(done)[name] for name in Prewarmed.__annotations__})

    def check_model(self, tenant: Tenant, name: str | None) -> str:
        """The name that the answer is to have."""
        spec = self.registry.resolve(tenant, name)
        return name or spec.name

    async def model_for(self, tenant: Tenant, name: str | None = None) -> ServedModel:
        key = self.registry.resolve(tenant, name).key
        return (await self.fleet.wait_for_pool(tenant.name, key)).model()

    async def prepare(
        self, request: GenerationRequest, spec: ModelSpec
    ) -> tuple[ServedModel, list[Choice], str | None]:
        """Wait for the model. The last is the key that the result is shared under, if any."""
        tenant = request.tenant
        _check_generates(spec, self.fleet.known(spec.key))  # rather than wake it for nothing
        with request.summary.queueing():
            model = (await self.fleet.wait_for_pool(tenant.name, spec.key)).model()
        _check_generates(spec, model)
        await fetch_images(tenant.name, request.prompts, model)
        cache_reuse = self.registry.cache_reuse(tenant, spec)

        def choices_and_key() -> tuple[list[Choice], str | None]:
            choices = make_choices(request, model, cache_reuse)
            return choices, shared_key(request, [each.engine_request for each in choices], spec)

        return model, *await offload.in_thread(tenant.name, choices_and_key, large=request.is_large)

    async def _estimate(
        self, choices: Sequence[Choice], model: ServedModel, spec: ModelSpec
    ) -> int:
        """The tokens to reserve: uncached prompt plus output."""
        options, limit = (
            choices[0].request.options,
            choices[0].request.tenant.settings.tokens_per_minute,
        )
        if limit == UNLIMITED:
            return 0
        asked, placer = [choice.engine_request for choice in choices], self.dispatcher.placer
        prompt = 0
        for each in asked[:: options.n]:
            uncached = await placer.uncached(each, model.info, spec.key)
            prompt += min(uncached, each.encoder_tokens or uncached)  # Padding is free.
        if options.max_tokens or options.max_completion_tokens:
            return prompt + sum(each.max_tokens for each in asked)
        usual = sum(min(each.max_tokens, USUAL_OUTPUT_TOKENS) for each in asked)
        return prompt + min(usual, max(0, limit - prompt) // 2)


def _check_generates(spec: ModelSpec, model: ServedModel | None) -> None:
    if model and (pooling := model.info.pooling):
        route = {"embed": "/v1/embeddings", "rerank": "/v1/rerank"}[pooling.task]
        problem = f"{spec.name!r} {pooling.task}s and doesn't generate; use it at {route}"
        raise RequestError(problem, param="model")
