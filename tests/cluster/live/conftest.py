"""The tests in this folder share one cluster: a tiny model, two replicas, two gateways, keys on."""

import itertools
import os
import random
from pathlib import Path

import pytest

from tests.servers import ROOT, Server, eventually

BRIEF = {"brief": {"max_tokens": 4, "temperature": 0}}
STEPS = {"a": {"prompt": "$text", "config": "brief"}, "b": {"prompt": "$a", "config": "brief"}}
_names = itertools.count()


@pytest.fixture(scope="package")
def config(tiny_model):
    return {
        "model": str(tiny_model),
        "served_model_name": ["tiny", "org/alias"],
        "chat_template": "chatml-tools.jinja",
        "admin_key": "admin-secret",
        "metrics_key": "metrics-secret",
        "log_file": "log.jsonl",
        "engine": {"kv_blocks": 400, "max_adapters": 2},
        "prices": {"input": 0.2, "cached_input": 0.02, "output": 0.8},
        "gateway": {"replicas": 2},
        "workflows": {"twice": {"inputs": "text", "configs": BRIEF, "steps": STEPS}},
        "tenants": {"acme": {"api_keys": ["acme-secret"]}},
    }


@pytest.fixture(scope="package")
def running(tmp_path_factory, config):
    env = {"PYTHONPATH": os.pathsep.join([str(Path(__file__).with_name("hooks")), str(ROOT)])}
    with Server.configured(tmp_path_factory.mktemp("shared"), env, **config) as server:
        yield server


@pytest.fixture
def server(running):
    """Every test must leave the cluster whole, with no work, held block or recorded load."""
    yield running
    while running.sockets:
        running.sockets.pop().close()
    running.wait_until_ready()
    eventually(lambda: not any(running.work().values()) and not running.recorded_load(), 30)


@pytest.fixture
def new_tenant(server):
    """Makes tenants, whose caches are therefore cold."""
    names = []

    def create(**fields):
        names.append(f"team-{next(_names)}")
        server.http.put(f"/admin/tenants/{names[-1]}", json=fields).raise_for_status()
        return names[-1]

    yield create
    for name in names:
        server.http.delete(f"/admin/tenants/{name}")


@pytest.fixture
def tenant(new_tenant):
    return new_tenant()


@pytest.fixture
def tokens(request):
    generator = random.Random(request.node.name)
    return lambda count: [generator.randrange(100, 40_000) for _ in range(count)]
