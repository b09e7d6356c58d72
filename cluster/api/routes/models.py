"""The routes that change the models. The gate has already asked for the admin key."""

from fastapi import APIRouter

from cluster.api.access import Cluster
from cluster.services import Services
from cluster.tenants.records import Fields

routes = APIRouter(prefix="/models")


@routes.get("")
async def models(cluster: Cluster) -> Fields:
    keys = *cluster.registry.models, *cluster.registry.unusable
    shown = (_shown(cluster, key) for key in keys)
    return {"models": {each["name"]: each for each in shown}}


@routes.post("")
async def add_model(fields: Fields, cluster: Cluster) -> Fields:
    return _shown(cluster, cluster.catalog.key_of(await cluster.catalog.add(fields)))


@routes.get("/{name:path}")
async def model(name: str, cluster: Cluster) -> Fields:
    return _shown(cluster, cluster.catalog.key_of(name))


@routes.patch("/{name:path}")
async def patch_model(name: str, fields: Fields, cluster: Cluster) -> Fields:
    await cluster.catalog.patch(key := cluster.catalog.key_of(name), fields)
    return _shown(cluster, cluster.catalog.key_of(key))


@routes.delete("/{name:path}")
async def remove_model(name: str, cluster: Cluster) -> Fields:
    await cluster.catalog.remove(key := cluster.catalog.key_of(name))
    return {"name": key, "deleted": True}


def _shown(cluster: Services, key: str) -> Fields:
    return cluster.catalog.describe(key) | {"task": cluster.generator.fleet.task_of(key)}
