"""The routes that change tenants and pools. The gate has already asked for the admin key."""

import math
import time
from typing import Annotated, Literal

from fastapi import APIRouter, Response
from pydantic import AwareDatetime, Field

from cluster.api.access import Cluster
from cluster.api.envelope import json_response
from cluster.api.routes import models
from cluster.errors import HopelessError, RequestError, UnavailableError
from cluster.tenants.records import Fields
from cluster.validation import Duration, Model, Name, Text

routes = APIRouter(prefix="/admin")
routes.include_router(models.routes)


class KeyBody(Model):
    label: Annotated[Text, Field(max_length=200)] | None = None
    expires_at: AwareDatetime | None = None  # or Unix time
    expires_in: Annotated[Duration, Field(gt=0, le=100 * 365 * 86_400)] | None = None

    def expiry(self) -> int | None:
        if self.expires_in and self.expires_at:
            raise RequestError("can't be given with expires_at", param="expires_in")
        if self.expires_at and self.expires_at.timestamp() <= time.time():
            raise RequestError("should be in the future", param="expires_at")
        if self.expires_in:
            return math.ceil(time.time() + self.expires_in)
        return math.ceil(self.expires_at.timestamp()) if self.expires_at else None


class AdapterBody(Model):
    source: Name
    model: Name | None = None


@routes.patch("/pools/{name:path}")
async def scale(name: str, fields: Fields, cluster: Cluster) -> Response:
    return json_response(await cluster.scale(name, fields))


@routes.get("/tenants")
async def tenants(cluster: Cluster) -> Fields:
    return {"tenants": {name: cluster.admin.describe(name) for name in cluster.registry.tenants}}


@routes.get("/tenants/{name}")
async def tenant(name: str, cluster: Cluster) -> Fields:
    return cluster.admin.describe(name)


@routes.put("/tenants/{name}")
async def put_tenant(name: str, cluster: Cluster, fields: Fields | None = None) -> Fields:
    await cluster.admin.put(name, fields or {})
    return cluster.admin.describe(name)


@routes.patch("/tenants/{name}")
async def patch_tenant(name: str, fields: Fields, cluster: Cluster) -> Fields:
    await cluster.admin.patch(name, fields)
    return cluster.admin.describe(name)


@routes.delete("/tenants/{name}")
async def delete_tenant(name: str, cluster: Cluster) -> Fields:
    tenant = cluster.registry.tenants.get(name)
    await cluster.admin.delete(name)
    if tenant:
        try:
            await cluster.jobs.forget(tenant)
            await cluster.recent.forget(name)
            await cluster.history.forget(name, (m.name for m in cluster.registry.models.values()))
        except UnavailableError as error:
            problem = f"{name!r} is deleted, but its results stay until they expire: {error}"
            raise HopelessError(problem) from None
    return {"name": name, "deleted": True}


@routes.delete("/tenants/{name}/cache")
async def purge(name: str, cluster: Cluster) -> Fields:
    await cluster.admin.purge(name)
    return {"name": name, "purged": True}


@routes.put("/tenants/{name}/adapters/{adapter:path}")
async def put_adapter(name: str, adapter: str, body: AdapterBody, cluster: Cluster) -> Fields:
    model = cluster.registry.find_model(body.model)
    await cluster.admin.set_adapter(name, adapter, body.source, model.key)
    return cluster.admin.describe(name)


@routes.delete("/tenants/{name}/adapters/{adapter:path}")
async def delete_adapter(name: str, adapter: str, cluster: Cluster) -> Fields:
    await cluster.admin.set_adapter(name, adapter, None)
    return cluster.admin.describe(name)


@routes.get("/tenants/{name}/keys")
async def keys(name: str, cluster: Cluster, include: Literal["revoked"] | None = None) -> Fields:
    listed = cluster.admin.keys(name, revoked=bool(include))
    times = await cluster.last_use.of([key["id"] for key in listed])
    return {"keys": [key | {"last_used_at": at} for key, at in zip(listed, times, strict=True)]}


@routes.post("/tenants/{name}/keys")
async def create_key(name: str, cluster: Cluster, body: KeyBody | None = None) -> Fields:
    body = body or KeyBody()
    return await cluster.admin.create_key(name, body.label, body.expiry())


@routes.delete("/tenants/{name}/keys/{id}")
async def revoke_key(name: str, id: str, cluster: Cluster) -> Fields:
    await cluster.admin.revoke_key(name, id)
    return {"id": id, "revoked": True}
