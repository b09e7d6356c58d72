"""Gateways in this process, around a real Redis, with a model that is a formula."""

import asyncio
from collections import Counter
from types import SimpleNamespace

import httpx
import httpx2
import openai
import pytest

from actors.config import ModelInfo, export_tokenizer
from actors.protocol import EngineOutput
from cache.connection import RedisAddress
from cluster.api.app import create_api
from cluster.chores import start_chores, stop
from cluster.config import Settings
from cluster.jobs.hub import Jobs
from cluster.jobs.queue import JobQueue
from cluster.requests.admission import Admission
from cluster.requests.generation import Generator
from cluster.requests.sharing import Sharing
from cluster.telemetry.history import History
from cluster.telemetry.observer import Observer
from cluster.tenants.limits import Limiter
from cluster.tenants.records import apply_config
from cluster.tenants.registry import Registry
from cluster.tenants.usage import Meter
from cluster.text.tokenizer import ServedModel, Tokenizer
from tests.fakes import next_token


@pytest.fixture(scope="session")
def served(real_model):
    info = ModelInfo(
        "model", 49_152, frozenset(), {}, "cpu", "cpu", "float32", 1, 16, 999, 0, 8192, 64, 8, 150,
        4096, "fair", "max_utilization",
    )  # fmt: skip
    return ServedModel(info, Tokenizer(export_tokenizer(real_model)))


class Formula:
    """Stands in for the dispatcher. It makes `allowance` more tokens, and then waits."""

    def __init__(self):
        self.orders, self.counts, self.allowance = [], Counter(), 10**9

    async def uncached(self, order, info):
        return len(order.prompt)

    async def run(self, choice, info):
        order, output = choice.order, list(choice.order.output)
        seed = [order.sampling.seed, order.sampling.choice] if order.sampling.temperature else []
        self.orders.append(order)
        self.counts["running"] += 1
        try:
            while len(output) < order.max_tokens:
                await asyncio.sleep(0)
                while self.allowance <= 0:  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
                self.allowance -= 1
                self.counts["tokens"] += 1
                output.append(1000 + next_token(seed + order.prompt + output))
                reason = "length" if len(output) == order.max_tokens else None
                yield choice.write(EngineOutput("replica", output[-1:], 0, reason))
        finally:
            self.counts["running"] -= 1


class Gateway:
    def __init__(self, name, settings, served, model):
        async def wait_for_pool(_):
            return SimpleNamespace(model=lambda: served)

        self.redis = redis = RedisAddress(settings.redis_url, "").connect()
        records = apply_config({}, settings.declared())
        registry = Registry(redis, "", {n: r.but(generation="1") for n, r in records.items()}, {})
        store = settings.jobs.open_store(redis, "")
        admission = Admission(
            Limiter(redis, "", 1), Meter(redis, ""), 1, Observer(History(redis, ""))
        )
        fleet = SimpleNamespace(wait_for_pool=wait_for_pool)
        generator = Generator(fleet, admission, model, Sharing(store, 60), ["m"])
        self.jobs = Jobs(settings, store, JobQueue(redis, "", name), registry, generator)
        parts = {"settings": settings, "registry": registry, "generator": generator}
        self.app = create_api(SimpleNamespace(**parts, admission=admission, jobs=self.jobs))
        self.http = self.client()
        self.chores = start_chores(*[(work, min(s, 0.05)) for work, s in self.jobs.chores()[:2]])

    def client(self, tenant="default"):
        transport, headers = httpx.ASGITransport(self.app), {"x-tenant": tenant}
        return httpx.AsyncClient(transport=transport, base_url="http://localhost", headers=headers)

    def openai(self, tenant="default"):
        client = openai.DefaultAsyncHttpxClient(transport=httpx2.ASGITransport(self.app))
        return openai.AsyncOpenAI(
            base_url="http://localhost/v1",
            api_key="unused",
            http_client=client,
            max_retries=0,
            default_headers={"x-tenant": tenant},
        )

    async def die(self):
        """Without a word to Redis."""
        await stop(self.chores)
        await stop(task for lane in self.jobs.worker._running.values() for task in lane.values())


@pytest.fixture
def model():
    return Formula()


@pytest.fixture
async def start(redis_server, served, model, tmp_path, monkeypatch):
    monkeypatch.setattr("cluster.jobs.queue.LEASE_SECONDS", 0.5)
    monkeypatch.setattr("cluster.jobs.worker.IDLE_SECONDS", 0.05)
    monkeypatch.setattr("cluster.jobs.batch_run.REPORT_SECONDS", 0.05)
    for module in "cluster.jobs.service", "cluster.requests.sharing":  # however busy the machine is
        monkeypatch.setattr(f"{module}.STORE_SECONDS", 30)
    gateways = []

    def start_one(**args):
        base = {"redis_url": redis_server.url, "state_dir": tmp_path, "tenants": {"other": {}}}
        gateways.append(Gateway(str(len(gateways)), Settings.parse(base | args), served, model))
        return gateways[-1]

    yield start_one
    for gateway in gateways:
        await gateway.die()
        await gateway.redis.aclose()


@pytest.fixture
def until():
    async def wait(condition):
        async with asyncio.timeout(30):  # only to end a hang
            while not (value := await v if asyncio.iscoroutine(v := condition()) else v):  # noqa: ASYNC110
                await asyncio.sleep(0.02)
        return value

    return wait
