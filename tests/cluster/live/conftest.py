"""The tests in this folder share one cluster: a tiny model, two replicas, keys on."""

import itertools
import random

import pytest

from tests.servers import Server, eventually

_names = itertools.count()


@pytest.fixture(scope="package")
def config(tiny_model):
    return {
        "model": str(tiny_model),
        "served_model_name": ["tiny", "org/alias"],
        "admin_key": "admin-secret",
        "engine": {"kv_blocks": 400},
        "tenants": {"acme": {"api_keys": ["acme-secret"]}},
    }


@pytest.fixture(scope="package")
def running(tmp_path_factory, config):
    with Server.configured(tmp_path_factory.mktemp("shared"), **config) as server:
        yield server


@pytest.fixture
def server(running):
    """Every test must leave the cluster whole, with no work, held block or recorded load."""
    yield running
    running.wait_until_ready()
    eventually(lambda: running.work() == {"running": 0, "waiting": 0, "routed": 0, "held": 0}, 30)


@pytest.fixture
def tenant(server):
    """A new tenant, whose cache is therefore cold."""
    name = f"team-{next(_names)}"
    server.http.put(f"/admin/tenants/{name}", json={}).raise_for_status()
    yield name
    server.http.delete(f"/admin/tenants/{name}")


@pytest.fixture
def tokens(request):
    generator = random.Random(request.node.name)
    return lambda count: [generator.randrange(100, 40_000) for _ in range(count)]
