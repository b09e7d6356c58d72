"""JSON answers, and the envelopes for lists and for every error."""

import json
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from functools import partial

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import StreamingResponse
from starlette.types import Scope

from cluster import offload
from cluster.errors import InternalError, RequestError
from cluster.offload.forks import ForkLostError
from cluster.protocol import BODIES, POOLING_BODIES
from cluster.protocol.anthropic.body import MESSAGES
from cluster.protocol.anthropic.output import error_envelope
from cluster.protocol.base import Sliced
from cluster.protocol.decoding import NOT_AN_OBJECT
from cluster.telemetry.log import log_event
from cluster.telemetry.summary import Summary
from cluster.validation import Json, locate, request_error

_dumps = partial(json.dumps, allow_nan=False)
_INFERENCE = {*BODIES, *POOLING_BODIES}


def json_response(
    body: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(_dumps(body), status, headers, "application/json")


def sized_response(
    tenant: str, body: Json, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """For a body that grows with a request. A large one is encoded in the tenant's turns."""
    if not any(isinstance(value, Sliced) for value in body.values()) and not offload.is_large(body):
        return json_response(body, status, headers)

    async def stream(parts: Iterator[bytes]) -> AsyncIterator[bytes]:
        while part := await offload.in_thread(tenant, next, parts, b""):
            yield part

    return StreamingResponse(stream(_parts(body)), status, headers, "application/json")


def _parts(body: Json) -> Iterator[bytes]:
    sliced = {key: value for key, value in body.items() if isinstance(value, Sliced)}
    rest = {key: value for key, value in body.items() if key not in sliced}
    text, comma = offload.sparing_gil(_dumps, rest)[:-1], ", " * bool(rest)
    for key, ((opening, closing), slices) in sliced.items():
        text += f"{comma}{_dumps(key)}: {opening}"
        for number, part in enumerate(slices):
            text += ", " * (number > 0 and opening == "[") + offload.sparing_gil(_dumps, part)[1:-1]
            if len(text) > 2**16:
                yield text.encode()
                text = ""
        text, comma = text + closing, ", "
    yield f"{text}}}".encode()


def page_of(ids: Sequence[str], after: str | None, limit: int) -> tuple[slice, Json]:
    """The part of a list that a page has, and the page without its data."""
    if after and after not in ids:
        raise RequestError("is not in the list", param="after")
    start = ids.index(after) + 1 if after else 0
    part = slice(start, start + limit)
    first, last = (ids[start], ids[part][-1]) if ids[part] else (None, None)
    return part, {
        "object": "list",
        "first_id": first,
        "last_id": last,
        "has_more": part.stop < len(ids),
    }


def error_response(request: Request, error: RequestError) -> Response:
    if not error.logged:  # Its message may quote the caller.
        caller, route = getattr(request.state, "caller", None), request.scope.get("route")
        who = {"tenant": caller.tenant[:63], "key": caller.key} if caller else {}
        log_event("refused", **who, route=route and route.path, status=error.status)
        if request.method == "POST" and route_path(request.scope) in _INFERENCE:
            services = request.app.state.services
            known = caller and caller.tenant in services.registry.tenants
            tenant = caller.tenant if caller and known else ""
            services.history.add(Summary(tenant=tenant, status=error.status))
    return json_response(
        in_dialect(request, error.status, error.envelope()), error.status, error.headers
    )


def route_path(scope: Scope) -> str:
    return str(scope["path"]).removeprefix(scope.get("root_path", ""))


def in_dialect(request: Request, status: int, envelope: Json) -> Json:
    anthropics = route_path(request.scope).startswith(MESSAGES)
    return error_envelope(status, envelope) if anthropics else envelope


def add_error_handlers(api: FastAPI) -> None:
    @api.exception_handler(RequestError)
    async def ours(request: Request, error: RequestError) -> Response:
        return error_response(request, error)

    @api.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        (_source, *path), problem = locate(error.errors())
        if not path:
            path, problem = ["body"], NOT_AN_OBJECT
        return error_response(request, request_error(path, problem))

    @api.exception_handler(HTTPException)
    async def http(request: Request, error: HTTPException) -> Response:
        if isinstance(error.__cause__, RequestError):  # raised while FastAPI read the body
            return error_response(request, error.__cause__)
        if isinstance(error.__cause__, ForkLostError):
            raise error.__cause__
        refusal = RequestError(f"{error.detail}: {request.method} {request.url.path}")
        refusal.status, refusal.headers = error.status_code, dict(error.headers or {})
        return error_response(request, refusal)

    @api.exception_handler(Exception)
    async def unexpected(request: Request, error: Exception) -> Response:
        return error_response(request, InternalError())
