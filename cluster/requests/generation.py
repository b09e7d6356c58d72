"""The path that every request takes, whichever door it came through."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from actors.protocol import EngineRequest
from cluster.config.tenants import UNLIMITED
from cluster.errors import NotFoundError, RequestError
from cluster.pools.fleet import Fleet
from cluster.protocol.options import MAX_CHOICES
from cluster.protocol.results import CompletionDelta, Prewarmed
from cluster.requests.admission import Admission
from cluster.requests.choices import Choice
from cluster.requests.dispatch import Dispatcher
from cluster.requests.preprocessing import make_choices
from cluster.requests.request import GenerationRequest
from cluster.requests.sharing import Sharing, shared_key
from cluster.tenants.records import Tenant
from cluster.text.tokenizer import ServedModel

USUAL_OUTPUT_TOKENS = 256  # reserved for a request that sets no limit


class Generator:
    def __init__(
        self,
        fleet: Fleet,
        admission: Admission,
        dispatcher: Dispatcher,
        sharing: Sharing,
        model_names: Sequence[str],
    ) -> None:
        self._fleet, self._admission, self._dispatcher = fleet, admission, dispatcher
        self._sharing, self._model_names = sharing, model_names

    def model_names(self, tenant: Tenant) -> list[str]:
        return list(dict.fromkeys([*self._model_names, *tenant.settings.adapters]))

    def check_model(self, tenant: Tenant, name: str | None) -> str:
        if name is not None and name not in (names := self.model_names(tenant)):
            message = f"{name!r:.200} is not served here; there is {', '.join(names):.1000}"
            raise NotFoundError(message, param="model", code="model_not_found")
        return name or self._model_names[0]

    async def model_for(self, tenant: Tenant, name: str | None) -> ServedModel:
        self.check_model(tenant, name)
        return (await self._fleet.wait_for_pool(tenant.name)).model()

    async def deltas(self, call: GenerationRequest) -> AsyncGenerator[CompletionDelta]:
        """The pieces of all choices, as they come. Closing the generator cancels the work."""
        self.check_model(call.tenant, call.options.model)
        if call.choices > MAX_CHOICES:  # before they count as queued
            raise RequestError(f"at most {MAX_CHOICES} prompts x n in a request", param="prompt")
        unfinished = call.choices - sum(bool(delta["finish_reason"]) for delta in call.earlier)
        if not unfinished:
            return
        async with self._admission.ticket(call) as ticket:
            model = (await self._fleet.wait_for_pool(call.tenant.name)).model()
            choices, key = await asyncio.to_thread(_prepare, call, model)
            orders = [choice.order for choice in choices]
            await self._admission.reserve(ticket, await self._estimate(call, model, orders))

            def compute(earlier: Sequence[CompletionDelta]) -> AsyncGenerator[CompletionDelta]:
                left = [choice for choice in choices if choice.resume(earlier)]
                return _interleave([self._dispatcher.run(choice, model.info) for choice in left])

            source = self._sharing.deltas(call, key, compute) if key else compute(call.earlier)
            async with aclosing(source):
                async for delta in source:
                    self._admission.record(ticket, delta)
                    unfinished -= delta["finish_reason"] is not None
                    if not unfinished:
                        ticket.finished = True
                        break
                    yield delta
        yield delta  # after settling, so that the caller's next request sees this one's effect

    async def prewarm(self, call: GenerationRequest) -> Prewarmed:
        (delta,) = [delta async for delta in self.deltas(call)]
        return Prewarmed(
            prompt_tokens=delta["prompt_tokens"],
            cached_tokens=delta["cached_tokens"],
            replica=delta["replica"],
        )

    async def _estimate(
        self, call: GenerationRequest, model: ServedModel, orders: Sequence[EngineRequest]
    ) -> int:
        """The tokens to reserve: uncached prompt plus output."""
        limit = call.tenant.settings.tokens_per_minute
        if limit == UNLIMITED:
            return 0
        firsts = orders[:: call.options.n]
        prompt = sum([await self._dispatcher.uncached(order, model.info) for order in firsts])
        if call.options.max_tokens or call.options.max_completion_tokens:
            return prompt + sum(order.max_tokens for order in orders)
        usual = sum(min(order.max_tokens, USUAL_OUTPUT_TOKENS) for order in orders)
        return prompt + min(usual, max(0, limit - prompt) // 2)


def _prepare(call: GenerationRequest, model: ServedModel) -> tuple[list[Choice], str | None]:
    choices = make_choices(call, model)
    return choices, shared_key(call, [choice.order for choice in choices])


async def _interleave(
    sources: Sequence[AsyncGenerator[CompletionDelta]],
) -> AsyncGenerator[CompletionDelta]:
    """Runs the sources together, until it is closed or one of them raises."""
    arrived: asyncio.Queue[CompletionDelta | Exception] = asyncio.Queue()

    async def forward(source: AsyncGenerator[CompletionDelta]) -> None:
        try:
            async with aclosing(source):
                async for delta in source:
                    arrived.put_nowait(delta)
        except Exception as error:
            arrived.put_nowait(error)

    tasks = [asyncio.create_task(forward(source)) for source in sources]
    try:
        while not isinstance(delta := await arrived.get(), Exception):
            yield delta
        raise delta
    finally:
        for task in tasks:
            task.cancel()
