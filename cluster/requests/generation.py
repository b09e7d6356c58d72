"""The path that every request takes, whichever door it came through."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import cast

from cluster import offload
from cluster.config.tenants import UNLIMITED
from cluster.errors import NotFoundError, RequestError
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
from cluster.text.tokenizer import ServedModel

USUAL_OUTPUT_TOKENS = 256  # reserved for a request that sets no limit


@dataclass
class Generator:
    fleet: Fleet
    admission: Admission
    dispatcher: Dispatcher
    sharing: Sharing
    names: Sequence[str]  # of the model

    async def generate(self, request: GenerationRequest) -> AsyncGenerator[CompletionDelta]:
        """The deltas of all choices, as they come. Closing the generator cancels the work."""
        self.check_model(request.tenant, request.options.model)
        if request.choices > MAX_CHOICES:  # before they count as queued
            raise RequestError(f"at most {MAX_CHOICES} prompts x n in a request", param="prompt")
        left = request.choices - sum(bool(delta["finish_reason"]) for delta in request.earlier)
        if not left:
            return
        async with self.admission.ticket(request) as ticket:
            model = await self.model_for(request.tenant)
            await fetch_images(request.tenant.name, request.prompts, model)
            ticket.choices, key = await offload.in_thread(
                request.tenant.name, _prepare, request, model, large=request.is_large
            )
            await self.admission.reserve(ticket, await self._estimate(ticket.choices, model))
            compute = partial(self.dispatcher.generate, ticket.choices, model.info)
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

    def model_names(self, tenant: Tenant) -> list[str]:
        return list(dict.fromkeys([*self.names, *tenant.settings.adapters]))

    def check_model(self, tenant: Tenant, name: str | None) -> str:
        if name is not None and name not in (names := self.model_names(tenant)):
            message = f"{name!r:.200} is not served here; there is {', '.join(names):.1000}"
            raise NotFoundError(message, param="model", code="model_not_found")
        return name or self.names[0]

    async def model_for(self, tenant: Tenant, name: str | None = None) -> ServedModel:
        self.check_model(tenant, name)
        return (await self.fleet.wait_for_pool(tenant.name)).model()

    async def _estimate(self, choices: Sequence[Choice], model: ServedModel) -> int:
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
            uncached = await placer.uncached(each, model.info)
            prompt += min(uncached, each.encoder_tokens or uncached)  # Padding is free.
        if options.max_tokens or options.max_completion_tokens:
            return prompt + sum(each.max_tokens for each in asked)
        usual = sum(min(each.max_tokens, USUAL_OUTPUT_TOKENS) for each in asked)
        return prompt + min(usual, max(0, limit - prompt) // 2)


def _prepare(request: GenerationRequest, model: ServedModel) -> tuple[list[Choice], str | None]:
    choices = make_choices(request, model)
    return choices, shared_key(request, [choice.engine_request for choice in choices])
