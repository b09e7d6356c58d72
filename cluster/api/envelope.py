"""OpenAI's envelopes, for lists and for every error."""

import json
from collections.abc import Mapping, Sequence

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from cluster.errors import InternalError, RequestError
from cluster.telemetry.log import log_event
from cluster.validation import Json, locate, request_error


def json_response(
    body: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(json.dumps(body, allow_nan=False), status, headers, "application/json")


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
    return json_response(error.envelope(), error.status, error.headers)


def add_error_handlers(api: FastAPI) -> None:
    @api.exception_handler(RequestError)
    async def ours(request: Request, error: RequestError) -> Response:
        return error_response(request, error)

    @api.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        (_source, *path), problem = locate([first])
        if first["type"] == "json_invalid":
            path, problem = ["body"], f"not JSON: {first['ctx']['error']} at character {path[0]}"
        elif not path:
            path, problem = ["body"], "should be a JSON object, sent as application/json"
        return error_response(request, request_error(path, problem))

    @api.exception_handler(HTTPException)
    async def http(request: Request, error: HTTPException) -> Response:
        if isinstance(error.__cause__, RequestError):  # raised while FastAPI read the body
            return error_response(request, error.__cause__)
        if error.__cause__:
            problem = "should be JSON in UTF-8, and not nested without end"
            return error_response(request, RequestError(problem, param="body"))
        refusal = RequestError(f"{error.detail}: {request.method} {request.url.path}")
        refusal.status, refusal.headers = error.status_code, dict(error.headers or {})
        return error_response(request, refusal)

    @api.exception_handler(Exception)
    async def unexpected(request: Request, error: Exception) -> Response:
        return error_response(request, InternalError())
