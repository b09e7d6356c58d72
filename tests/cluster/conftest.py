"""Gateways in this process, around a real Redis, with a model that is a formula."""

import asyncio
from types import SimpleNamespace

import httpx
import httpx2
import openai
import pytest

from actors.config import export_tokenizer
from cache.connection import RedisAddress
from cache.directory import Directory
from cluster.api.app import create_api
from cluster.backup import State
from cluster.cache_api.explain import Explainer
from cluster.cache_api.prefixes import CacheApi
from cluster.chores import start_chores, stop
from cluster.config import Settings
from cluster.jobs.hub import Jobs
from cluster.jobs.queue import JobQueue
from cluster.requests.admission import Admission
from cluster.requests.dispatch import Dispatcher, _Unread
from cluster.requests.generation import Generator
from cluster.requests.placement import Placer
from cluster.requests.sharing import Sharing
from cluster.telemetry.history import History
from cluster.telemetry.metrics import Observer
from cluster.telemetry.recent import RecentRequests
from cluster.tenants.admin import TenantAdmin
from cluster.tenants.budgets import Budgets
from cluster.tenants.catalog import ModelAdmin
from cluster.tenants.last_use import LastUse
from cluster.tenants.limits import Limiter
from cluster.tenants.records import apply_config
from cluster.tenants.registry import Registry
from cluster.tenants.usage import Meter
from cluster.tenants.watchdog import Watchdog
from cluster.text.tokenizer import ServedModel, Tokenizer
from tests.cluster.fakes import FakeFleet, Formula
from tests.fakes import make_model


@pytest.fixture(scope="session")
def served(real_model):
    info = make_model(49_152, frozenset(), {})
    return ServedModel(info, Tokenizer(export_tokenizer(real_model)))


class Gateway:
    def __init__(self, name, settings, served, *engines):
        self.redis = redis = RedisAddress(settings.redis_url, "").connect()
        records = apply_config({}, settings.declared())
        records = {name: record.but(generation="1") for name, record in records.items()}
        registry = Registry(redis, "", records, {}, settings.default_model())
        store = settings.jobs.open_store(redis, "")
        self.meter, self.limiter = Meter(redis, "", 1, settings.prices), Limiter(redis, "", 1)
        self.budgets, self.watchdog = Budgets(registry, self.meter), Watchdog(registry)
        self.last_use = LastUse(redis, "")
        self.history, self.recent = History(redis, ""), RecentRequests(redis, "")
        self.observer = Observer(self.history, self.recent)
        admission = Admission(
            self.limiter, self.meter, self.budgets, self.watchdog, 1, self.observer
        )
        fleet = FakeFleet(registry, served, *engines)
        dispatcher = Dispatcher(Placer(fleet, Directory(redis, ""), settings.routing))
        generator = Generator(fleet, admission, dispatcher, Sharing(store, 60))
        self.registry, self.fleet, self.generator = registry, fleet, generator
        self.jobs = Jobs(settings, store, JobQueue(redis, "", name), registry, generator)
        parts = {"settings": settings, "registry": registry, "generator": generator}
        parts |= {name: vars(self)[name] for name in ("meter", "budgets", "watchdog", "last_use")}
        parts |= {"history": self.history, "recent": self.recent}
        stores = self.meter, self.last_use, store, JobQueue(redis, "", name), self.jobs.files
        parts |= {"state": State(settings, redis, registry, *stores), "spread": self.catch_up}
        hooks = self.catch_up, lambda *adapter: asyncio.sleep(0)
        parts["admin"] = TenantAdmin(registry, settings.admin_key, *hooks, bool(settings.prices))
        self.catalog = parts["catalog"] = ModelAdmin(registry, parts["admin"], self.catch_up)
        parts |= {"cache": CacheApi(fleet), "explainer": Explainer(generator)}
        self.app = create_api(SimpleNamespace(**parts, admission=admission, jobs=self.jobs))
        self.http = self.client()
        self.chores = start_chores(*[(work, min(s, 0.05)) for work, s in self.jobs.chores()[:2]])

    async def join(self):
        """Keep the tenants in Redis, so that the admin routes work, and keep up with the others."""
        await self.registry.change(lambda stored: stored or self.registry.records)
        await self.catch_up()
        chores = self.catch_up, self.meter.flush, self.last_use.flush
        self.chores += start_chores(*[(work, 0.02) for work in chores])
        return self

    async def catch_up(self):
        await self.registry.refresh()
        self.watchdog.sweep()
        self.fleet.follow(self.fleet.targets)
        await self.budgets.refresh()

    def client(self, tenant="default", key=None):
        transport, headers = httpx.ASGITransport(self.app), {"x-tenant": tenant}
        headers |= {"authorization": f"Bearer {key}"} if key else {}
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
def model(monkeypatch):
    """It keeps to its reader's pace, so that each token is an event of its own."""
    model, queues, add = Formula(), [], _Unread.add
    monkeypatch.setattr(_Unread, "add", lambda *args: (queues.append(args[0]), add(*args)))
    model.unread = queues
    return model


@pytest.fixture
async def start(redis_server, served, model, tmp_path, monkeypatch):
    monkeypatch.setattr("cluster.jobs.queue.LEASE_SECONDS", 0.5)
    monkeypatch.setattr("cluster.jobs.worker.IDLE_SECONDS", 0.05)
    monkeypatch.setattr("cluster.jobs.batch_run.REPORT_SECONDS", 0.05)
    for module in "cluster.jobs.service", "cluster.requests.sharing":  # however busy the machine is
        monkeypatch.setattr(f"{module}.STORE_SECONDS", 30)
    gateways = []

    def start_one(replicas=None, prefill=None, pools=None, **args):
        base = {"redis_url": redis_server.url, "state_dir": tmp_path, "tenants": {"other": {}}}
        base["served_model_name"] = "m"
        gateways.append(
            Gateway(
                str(len(gateways)),
                Settings.parse(base | args),
                served,
                replicas or {"replica": model},
                prefill,
                pools,
            )
        )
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
