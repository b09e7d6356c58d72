"""The class of every route: it waits its tenant's turn, and parses its body off the event loop."""

from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute

from cluster import offload
from cluster.protocol.decoding import decode
from cluster.validation import Model

Handler = Callable[[Request], Coroutine[Any, Any, Response]]


class TenantRoute(APIRoute):
    def get_route_handler(self) -> Handler:
        usual, declared = super().get_route_handler(), self.body_field
        kind = declared and declared.field_info.annotation
        model = kind if isinstance(kind, type) and issubclass(kind, Model) else None

        async def handle(request: Request) -> Response:
            await offload.take_turn(request.state.caller.tenant)
            return await usual(_Parsed(request, model))

        return handle


class _Parsed(Request):
    """FastAPI takes an instance of the route's model as it is."""

    def __init__(self, request: Request, model: type[Model] | None) -> None:
        super().__init__(request.scope, request.receive)
        self._model = model

    async def json(self) -> Any:
        return await body_of(self, self._model)


async def body_of(request: Request, model: type[Model] | None = None) -> Any:
    """Without a `model`, the fields as they were sent."""
    tenant, limits = request.state.caller.tenant, request.app.state.services.settings.gateway
    body = await request.body()
    return await offload.in_process(tenant, decode, body, limits.max_json_values, model)
