"""Refuses a completion that its tenant's queue has no room for, without reading its body.

Serve fetches a body with two more calls to its proxy, which start at the request's first wait.
A refusal that never waits saves them, and leaves that processor time to the engines.
"""

from fastapi import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from cluster.api.access import calling_tenant, route_path
from cluster.api.envelope import error_response
from cluster.errors import RequestError
from cluster.requests.admission import Admission

_PATHS = {"/v1/completions", "/v1/chat/completions"}  # Only a response's body says if it is a job.
_JOB_HEADERS = {b"x-synchronous", b"x-starting-token"}


class Shedder:
    def __init__(self, app: ASGIApp, admission: Admission) -> None:
        self._app, self._admission = app, admission

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if _would_queue(scope):
            request = Request(scope)
            try:
                self._admission.screen(await calling_tenant(request), request.state.caller.key)
            except RequestError as error:
                return await error_response(request, error)(scope, receive, send)
        return await self._app(scope, receive, send)


def _would_queue(scope: Scope) -> bool:
    return (
        scope.get("method") == "POST"
        and route_path(scope) in _PATHS
        and _JOB_HEADERS.isdisjoint(name for name, _ in scope["headers"])
    )
