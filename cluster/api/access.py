"""Who is calling. It runs before routing, so a route is closed unless it is listed as open."""

from dataclasses import dataclass
from ipaddress import ip_address
from typing import Annotated
from urllib.parse import urlsplit

from fastapi import Depends, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from cluster.api.bodies import limited
from cluster.api.envelope import error_response, route_path
from cluster.api.routes import dashboard
from cluster.config.keys import hash_key, key_id
from cluster.config.tenants import DEFAULT
from cluster.errors import ForbiddenError, RequestError, UnauthorizedError
from cluster.jobs.records import WORKFLOWS
from cluster.protocol import POOLING_BODIES
from cluster.protocol.anthropic.body import MESSAGES
from cluster.services import Services
from cluster.telemetry.log import acting
from cluster.telemetry.summary import traceparent
from cluster.tenants.records import Tenant

# Routes that queue. `/v1/responses` is missing, since only its body says whether it is a job.
_NEVER_JOBS = ("/v1/cache/prewarm",)
_JOBS_BY_HEADER = ("/v1/completions", "/v1/chat/completions", MESSAGES, *POOLING_BODIES)
_TRUE = {"1", "on", "t", "true", "y", "yes"}  # as the route reads a header

METRICS = "/metrics"
OPEN_PATHS = {"/health", "/ready", *dashboard.FILES}
_FORWARDING = ("forwarded", "x-forwarded-", "x-real-ip", "via")


@dataclass(frozen=True)
class Caller:
    tenant: str
    admin: bool
    key: str  # as usage names it


_SCRAPER = Caller("", False, "metrics")


class Gate:
    def __init__(self, app: ASGIApp, services: Services) -> None:
        self._app, self._services = app, services

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            request, path = Request(scope), route_path(scope)
            try:
                if path not in OPEN_PATHS:
                    request.state.caller = caller = self._identify(request, path)
                    traceparent.set(request.headers.get("traceparent", ""))
                    if path == METRICS and not (caller.admin or caller is _SCRAPER):
                        raise ForbiddenError("this route needs metrics_key or the admin key")
                    if path.startswith("/admin"):
                        if not caller.admin:
                            raise ForbiddenError("this route needs the admin key")
                        address = request.client.host if request.client else None
                        acting.set({"actor": caller.key, "address": address})
                if _would_queue(request, path):
                    await self._services.admission.screen(await calling_tenant(request), caller.key)
                receive = limited(receive, path, int(request.headers.get("content-length", 0)))
            except RequestError as error:
                return await error_response(request, error)(scope, receive, send)
        return await self._app(scope, receive, send)

    def _identify(self, request: Request, path: str) -> Caller:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        key = key.strip() if scheme.lower() == "bearer" else ""
        # Hashes are compared, so the time taken tells nothing of a key.
        key_hash = hash_key(key or request.headers.get("x-api-key", "").strip())
        if key_hash == self._services.settings.metrics_key:
            if path != METRICS:
                raise ForbiddenError(f"this key can only read {METRICS}")
            return _SCRAPER
        admin_key, named = self._services.settings.admin_key, request.headers.get("x-tenant")
        admin = Caller(DEFAULT if named is None else named, True, "admin" if admin_key else "local")
        if not admin_key:
            if not _is_direct_and_local(request, self._services.settings.gateway.cors_origins):
                raise ForbiddenError(
                    "without admin_key in its config, this server answers only direct calls from "
                    "its own machine"
                )
            return admin
        if key_hash == admin_key:
            return admin
        if not (owner := self._services.registry.key_owners.get(key_hash)):
            message = "send a valid key as `Authorization: Bearer KEY`"
            raise UnauthorizedError(message, code="invalid_api_key")
        self._services.registry.check_key(id := key_id(key_hash))
        self._services.last_use.note(id)
        if named not in (None, owner):
            raise ForbiddenError("only the admin key may act as another tenant", param="X-Tenant")
        return Caller(owner, False, id)


async def _services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


async def calling_tenant(request: Request) -> Tenant:
    return (await _services(request)).registry.active(request.state.caller.tenant)


async def _caller(request: Request) -> Caller:
    caller: Caller = request.state.caller
    return caller


Calling = Annotated[Caller, Depends(_caller)]
Cluster = Annotated[Services, Depends(_services)]
CallingTenant = Annotated[Tenant, Depends(calling_tenant)]


def _is_direct_and_local(request: Request, origins: list[str]) -> bool:
    """A proxy or a web page on this machine also connects from loopback, on others' behalf."""
    headers = request.headers
    if not request.client or any(name.startswith(_FORWARDING) for name in headers):
        return False
    urls = ["//" + headers.get("host", "localhost")]
    urls += [origin for origin in headers.getlist("origin") if origin not in origins]
    try:
        return all(
            map(is_loopback, [request.client.host, *(urlsplit(u).hostname or "" for u in urls)])
        )
    except ValueError:
        return False


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _would_queue(request: Request, path: str) -> bool:
    headers = request.headers
    waits = (
        headers.get("x-synchronous", "true").lower() in _TRUE and "x-starting-token" not in headers
    )
    by_header = path in _JOBS_BY_HEADER or path.startswith(f"{WORKFLOWS}/")
    return request.method == "POST" and (path in _NEVER_JOBS or (by_header and waits))
