"""The HTTP application of one gateway."""

from typing import Literal

from fastapi import FastAPI, Response
from starlette.middleware.cors import CORSMiddleware

from cluster.api.access import Gate
from cluster.api.envelope import add_error_handlers, json_response
from cluster.api.routes import (
    admin,
    anthropic,
    backup,
    batches,
    cache,
    dashboard,
    files,
    jobs,
    openai,
    operations,
    pooling,
    responses,
    tokens,
    usage,
    workflows,
)
from cluster.config.tenants import DEFAULT
from cluster.services import Services


def create_api(services: Services) -> FastAPI:
    api = FastAPI(title="Warmfront", docs_url=None, redoc_url=None)
    api.state.services = services
    api.add_middleware(Gate, services=services)
    # Outside the gate, since a preflight has no key.
    if origins := services.settings.gateway.cors_origins:
        api.add_middleware(CORSMiddleware, origins, ["*"], ["*"], expose_headers=["*"])
    add_error_handlers(api)
    for module in openai, responses, anthropic, tokens, jobs, files, batches, workflows, cache:
        api.include_router(module.routes)
    for module in pooling, usage, admin, backup, operations, dashboard:
        api.include_router(module.routes)

    @api.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @api.get("/ready")
    async def ready(pools: Literal["all"] | None = None) -> Response:
        services.follow_pools()
        fleet = services.fleet
        is_ready = services.registry.find(DEFAULT).settings.enabled and fleet.can_serve(DEFAULT)
        if pools:
            is_ready = all(len(fleet.members(name)) == n for name, n in fleet.targets.items())
        return json_response({"ready": is_ready}, 200 if is_ready else 503)

    return api
