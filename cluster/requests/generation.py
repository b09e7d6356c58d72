"""The path that every request takes, whichever door it came through."""

import asyncio
import uuid
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field

from actors.request import Order
from cluster.errors import NotFoundError
from cluster.pools.fleet import Fleet, ServedModel
from cluster.requests.dispatch import Dispatcher
from cluster.requests.options import Options, Prompt
from cluster.requests.orders import make_orders
from cluster.requests.results import Piece
from cluster.tenants.settings import Tenant
from cluster.text.output import Output


@dataclass(frozen=True)
class Call:
    tenant: Tenant
    prompts: Sequence[Prompt]
    options: Options
    streamed: bool
    default_max_tokens: int | None = None  # None: the rest of the context
    id: str = field(default_factory=lambda: uuid.uuid4().hex)


class Generator:
    def __init__(self, fleet: Fleet, dispatcher: Dispatcher, model_names: Sequence[str]) -> None:
        self._fleet, self._dispatcher, self._model_names = fleet, dispatcher, model_names

    def check_model(self, name: str | None) -> str:
        if name is not None and name not in self._model_names:
            message = f"{name!r:.200} is not served here; there is {', '.join(self._model_names)}"
            raise NotFoundError(message, param="model", code="model_not_found")
        return name or self._model_names[0]

    async def pieces(self, call: Call) -> AsyncGenerator[Piece]:
        """The pieces of all choices, as they come. Closing the generator cancels the work."""
        self.check_model(call.options.model)
        pool = await self._fleet.wait_for_pool(call.tenant.name)
        model = next(reversed(pool.members().values())).model  # the newest, during a change
        orders = await asyncio.to_thread(
            make_orders, call.id, model, call.tenant, call.prompts, call.options,
            call.default_max_tokens,
        )  # fmt: skip
        arrived: asyncio.Queue[Piece | Exception] = asyncio.Queue()

        async def forward(index: int) -> None:
            try:
                async with aclosing(self._choice(call, model, orders[index], index)) as pieces:
                    async for piece in pieces:
                        arrived.put_nowait(piece)
            except Exception as error:
                arrived.put_nowait(error)

        tasks = [asyncio.create_task(forward(index)) for index in range(len(orders))]
        try:
            unfinished = len(tasks)
            while unfinished:
                piece = await arrived.get()
                if isinstance(piece, Exception):
                    raise piece
                unfinished -= piece["finish_reason"] is not None
                yield piece
        finally:
            for task in tasks:
                task.cancel()

    async def _choice(
        self, call: Call, model: ServedModel, order: Order, index: int
    ) -> AsyncGenerator[Piece]:
        stops, cached = call.options.stop, len(order.prompt)
        output = Output(model.tokenizer.backend, order.prompt, stops, order.stop_ids)
        eager = call.streamed or bool(stops)
        async with aclosing(self._dispatcher.run(order, model.card, eager)) as messages:
            async for message in messages:
                text, tokens, finish_reason = output.write(message.tokens, message.finish_reason)
                cached = min(cached, message.cached_tokens or 0)
                yield Piece(
                    index=index,
                    text=text,
                    token_ids=tokens,
                    finish_reason=finish_reason,
                    prompt_tokens=len(order.prompt),
                    cached_tokens=cached,
                    replica=message.replica,
                )
                if finish_reason:
                    return
