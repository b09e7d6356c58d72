"""The class of every route: it waits its tenant's turn, and parses its body off the event loop."""

from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute

from cluster import offload
from cluster.protocol.decoding import decode
from cluster.protocol.lenient import ClientBody

Handler = Callable[[Request], Coroutine[Any, Any, Response]]


class TenantRoute(APIRoute):
    def get_route_handler(self) -> Handler:
        usual, declared = super().get_route_handler(), self.body_field
        kind = declared and declared.field_info.annotation
        model = kind if isinstance(kind, type) and issubclass(kind, ClientBody) else None

        async def handle(request: Request) -> Response:
            await offload.take_turn(request.state.caller.tenant)
            response = await usual(parsed := _Parsed(request, model))
            response.headers.update(parsed.ignored)
            return response

        return handle


class _Parsed(Request):
    """FastAPI takes an instance of the route's model as it is."""

    def __init__(self, request: Request, model: type[ClientBody] | None) -> None:
        super().__init__(request.scope, request.receive)
        self._model, self.ignored = model, dict[str, str]()

    async def json(self) -> Any:
        body = await body_of(self, self._model)
        self.ignored = body.ignored_header if isinstance(body, ClientBody) else {}
        return body


async def body_of(request: Request, model: type[ClientBody] | None = None) -> Any:
    """Without a `model`, the fields as they were sent."""
    tenant, limits = request.state.caller.tenant, request.app.state.services.settings.gateway
    body = await request.body()
    return await offload.in_process(
        tenant, decode, body, limits.max_json_values, model, limits.is_strict
    )
