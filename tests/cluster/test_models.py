"""Several models behind one gateway: the catalog, and a request's way to the right one."""

import asyncio
import json
from dataclasses import replace

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers

from actors.config import Pooling
from cache.connection import RedisAddress
from cluster.config import Settings
from cluster.errors import RequestError
from cluster.tenants.records import apply_config
from cluster.tenants.registry import Registry
from cluster.text.tokenizer import ServedModel, Tokenizer
from tests.cluster.fakes import Formula
from tests.fakes import make_model

pytestmark = pytest.mark.anyio

TEMPLATE = "{% for m in messages %}<{{ m.content }}>{% endfor %}"
SMALL = {"model": "org/small", "served_model_name": "tiny", "chat_template": TEMPLATE}
INFO = make_model(256, max_model_len=300)  # with the default model's fingerprint, to be told apart
ASK, CHAT = {"prompt": "Hello there", "max_tokens": 3}, [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def files():
    """Of a tokenizer with a token for each byte."""
    vocab = {byte: id for id, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Backend(models.BPE(vocab, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    config = {"tokenizer_class": "PreTrainedTokenizerFast"}
    return {
        "tokenizer.json": backend.to_str().encode(),
        "tokenizer_config.json": json.dumps(config).encode(),
    }


@pytest.fixture
def small():
    return Formula(first_id=32)


@pytest.fixture
def both(start, files, small):
    async def start_both(**args):
        pools = {"small/shared": (ServedModel(INFO, Tokenizer(files, TEMPLATE)), {"s": small})}
        return await start(pools=pools, **{"models": {"small": SMALL}} | args).join()

    return start_both


def complete(http, model=None, **fields):
    return http.post("/v1/completions", json=ASK | {"model": model} | fields)


def error_of(response):
    return response.status_code, (error := response.json()["error"])["code"] or error["param"]


async def listed(http):
    return {each["id"]: each for each in (await http.get("/v1/models")).json()["data"]}


def registry_of(args, records=None):
    settings = Settings.parse(args)
    records = apply_config(records or {}, settings.declared())
    return Registry(None, "", records, settings.default_fields(), settings.default_model())


def with_a(tenant, **model):
    return {"models": {"a": {"model": "x/y"} | model}, "tenants": {"t": tenant}}


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"models": {"a": {}}}, "models.a.model: Field required"),
        ({"models": {"a b": SMALL}}, "models.a b: a model's name should"),
        ({"models": {"../a": SMALL}}, "a model's name should"),
        ({"models": {"m": SMALL}, "served_model_name": "m"}, "models.m: 'm' names the default"),
        ({"models": {"a": SMALL, "b": SMALL}}, "b.served_model_name: 'tiny' names the model 'a'"),
        (with_a({}, engine={"block_sise": 4}), "models.a.engine.block_sise: unknown key; did"),
        (with_a({}, chat_template="{% if %}"), "models.a.chat_template: line 1 of"),
        (with_a({"adapters": {"a": "./x"}}), "models.a: 'a' names an adapter of tenant 't'"),
        (with_a({"allowed_models": ["aa"]}), "t.allowed_models: no model 'aa'; did you mean 'a'"),
        (with_a({"models": {"b": {}}}), "tenants.t.models.b: no model 'b'"),
        (with_a({"models": {"b": {}}}, served_model_name="b"), "is an alias; write 'a'"),
        (with_a({"isolated": True, "models": {"a": {}}}), "tenants.t.isolated"),
        (
            with_a({"adapters": {"x": "./x"}, "models": {"a": {"adapters": {"x": "./y"}}}}),
            "'x' names an adapter of another model too",
        ),
        ({"tenant_defaults": {"allowed_models": "a"}}, "tenant_defaults.allowed_models: no model"),
        (
            with_a({}, engine={"tensor_parallel": 2}) | {"engine": {"gpu_fraction": 0.5}},
            "models.a.engine.gpu_fraction: must be 1",
        ),
    ],
)
def test_a_mistake_in_the_config_is_named(args, message):
    with pytest.raises(RequestError) as caught:
        Settings.parse(args)
    assert message in str(caught.value)


def test_a_models_engine_goes_over_the_top_levels():
    top = {"kv_blocks": 64, "max_running": 3, "threads": 2, "task": "generate", "cache_reuse": 32}
    own = {"kv_cache": "1GB", "threads": "auto", "cache_reuse": False}
    args = with_a({"cache_reuse": 32}, engine=own, chat_template="chatml-tools.jinja")
    registry = registry_of(args | {"engine": top})
    spec = registry.models["a"]
    assert spec.engine == type(spec.engine)(
        kv_cache="1GB", max_running=3, threads="auto", cache_reuse=0
    )
    assert "<tool_call>" in spec.chat_template
    reuse = [
        registry.cache_reuse(t, s)
        for t in registry.tenants.values()
        for s in registry.models.values()
    ]
    assert reuse == [32, 0, 32, 32]  # A tenant's own setting wins.


def test_the_config_changes_only_what_changed_in_it_and_takes_its_own_models_away():
    records = registry_of(with_a({})).records
    first = records["models.a"]
    records["models.a"] = first.but(fields=first.fields | {"replicas": 3})
    records["models.added"] = first.but(declared=None)
    changed = registry_of(with_a({}, revision="v2"), records)
    assert (changed.models["a"].replicas, changed.models["a"].source.revision) == (3, "v2")
    dropped = registry_of({}, changed.records)
    assert list(dropped.models) == ["", "added"]
    assert registry_of(with_a({}), dropped.records).models["a"].replicas == 1
    records["models.a"] = first.but(fields={}, deleted=True)
    assert "a" not in registry_of(with_a({}), records).models
    assert "a" in registry_of(with_a({}, replicas=2), records).models


def test_a_stored_model_that_a_new_config_contradicts_is_set_aside():
    record = registry_of(with_a({})).records["models.a"].but(declared=None)
    registry = registry_of({"served_model_name": "a"}, {"models.a": record})
    assert (list(registry.models), registry.unusable) == (
        [""],
        {"a": "name: 'a' names the default model"},
    )


async def test_each_model_has_its_own_tokenizer_template_and_replicas(both, model, small):
    http = (await both()).http
    for name, answers, replica in (None, "m", "replica"), ("tiny", "tiny", "s"):
        response = await complete(http, name)
        assert (response.json()["model"], response.headers["x-replica"]) == (answers, replica)
    assert [len(each.requests[0].prompt) for each in (model, small)] == [2, 11]
    chat = {"model": "small", "messages": CHAT}
    tokens = (await http.post("/tokenize", json=chat)).json()["tokens"]
    text = await http.post("/detokenize", json={"model": "small", "tokens": tokens})
    assert text.json() == {"prompt": "<Hi>"}
    assert (await http.post("/v1/messages/count_tokens", json=chat)).json() == {"input_tokens": 4}
    assert error_of(await complete(http, "small", prompt=[256])) == (400, "prompt")
    cards = await listed(http)
    assert {n: c["max_model_len"] for n, c in cards.items()} == {
        "m": 8192,
        "small": 300,
        "tiny": 300,
    }


async def test_the_cache_api_asks_only_the_named_models_replicas(both, small):
    http, answers = (await both()).http, {"locate": [[0]], "entries": []}
    small.rpc = lambda method, *args: asyncio.sleep(0, answers.get(method))
    asked = {"model": "small", "prompt": "x" * 20}
    found = await http.post("/v1/cache/query", json={"model": "small", "prompts": ["x" * 20]})
    assert [(r["replica"], r["cached_tokens"]) for r in found.json()["results"][0]["replicas"]] == [
        ("s", 16)
    ]
    told = (await http.post("/v1/cache/explain", json=asked)).json()
    assert (told["model"], told["pool"], told["prompt_tokens"]) == ("small", "small/shared", 20)
    assert (await http.post("/v1/cache/prewarm", json=asked)).json()["replica"] == "s"
    assert (await http.get("/v1/cache/tree?model=tiny")).json() == {"nodes": []}
    assert error_of(await http.get("/v1/cache/tree?model=no")) == (404, "model_not_found")


async def test_jobs_and_workflows_reach_the_model_that_they_name(both, model, small, until):
    steps = {"one": {"prompt": "A", "config": "c"}, "two": {"prompt": "$one", "config": "d"}}
    configs = {"c": {"model": "small", "max_tokens": 2}, "d": {"max_tokens": 2}}
    http = (await both(workflows={"w": {"configs": configs, "steps": steps}})).http
    assert (await http.post("/v1/workflows/w", json={})).status_code == 200
    assert (len(small.requests), len(model.requests)) == (1, 1)
    job = await http.post(
        "/v1/completions", json=ASK | {"model": "tiny"}, headers={"x-synchronous": "false"}
    )

    async def result():
        polled = await http.post("/v1/completions", headers={"x-starting-token": job.json()["id"]})
        return polled.status_code == 200 and polled.json()

    assert (await until(result))["usage"]["prompt_tokens"] == 11


async def test_models_with_the_same_weights_share_no_results(both, model, small):
    http = (await both(tenants={"default": {"result_cache": True}})).http
    for name in "m", "small", "tiny":
        await complete(http, name, prompt=[1, 2, 3], temperature=0)
    assert (len(model.requests), len(small.requests)) == (1, 1)


async def test_a_model_that_is_not_allowed_is_as_if_it_were_not_there(both):
    adapters = {"adapters": {"hidden": "./x"}, "models": {"small": {"adapters": {"own": "./y"}}}}
    gateway = await both(tenants={"t": {"allowed_models": "tiny"} | adapters})
    cards = await listed(http := gateway.client("t"))
    assert (list(cards), cards["own"]["parent"]) == (["small", "tiny", "own"], "small")
    for name in None, "m", "hidden", "unknown":
        assert error_of(refused := await complete(http, name)) == (404, "model_not_found")
        assert refused.json()["error"]["message"].endswith("there is small, tiny, own")
    assert (await http.get("/v1/models/m")).status_code == 404
    assert (await complete(http, "small")).status_code == 200
    assert "adapter 'own' can't be used" in (await complete(http, "own")).text
    await gateway.http.patch("/admin/tenants/t", json={"allowed_models": None})
    assert (await complete(http)).status_code == 200


async def test_a_tenants_own_pool_is_for_one_model_and_an_isolated_one_has_no_other(
    both, files, until
):
    own = {"models": {"small": {"replicas": 1}}}
    gateway = await both(tenants={"t": own, "alone": own | {"isolated": True}})
    for name in "t", "alone":
        gateway.fleet.launch(f"small/{name}", INFO, files, {name: Formula(first_id=32)})
    await until(lambda: gateway.fleet.members("small/t") and gateway.fleet.members("small/alone"))
    asked = [("t", "small"), ("t", "m"), ("alone", "small"), ("default", "small")]
    went = [(await complete(gateway.client(t), m)).headers["x-replica"] for t, m in asked]
    assert went == ["t", "replica", "alone", "s"]
    assert list(gateway.registry.shares("small/shared")) == ["default", "t"]
    assert list(await listed(alone := gateway.client("alone"))) == ["small", "tiny"]
    assert "is isolated, and has no pool of 'm'" in (await complete(alone)).text


async def test_a_model_is_added_changed_and_removed_on_every_gateway(start, files, small, until):
    one, other = await start().join(), await start().join()
    added = await one.http.post("/admin/models", json=SMALL | {"name": "org/small"})
    assert (added.json()["replicas"], added.json()["task"]) == (1, None)
    await until(lambda: "org/small" in other.registry.models)
    other.fleet.launch("org/small/shared", INFO, files, {"s": small})

    async def count():
        chat = {"model": "tiny", "messages": CHAT}
        return (await other.http.post("/tokenize", json=chat)).json()["count"]

    assert await count() == 4
    tracker, path = other.fleet.members("org/small/shared")["s"].inflight, "/admin/models/org/small"
    await other.http.patch(path, json={"engine": {"max_running": 2, "threads": 1}})
    changes = {"chat_template": TEMPLATE + "go", "engine": {"threads": None, "block_size": 4}}
    shown = (await other.http.patch(path, json=changes)).json()
    assert (shown["engine"], await count()) == ({"max_running": 2, "block_size": 4}, 6)
    assert other.fleet.members("org/small/shared")["s"].inflight is tracker
    assert (await other.http.patch(path, json=shown)).status_code == 200
    await other.http.patch(path, json={"model": "org/other"})
    assert not other.fleet.serving("default", "org/small")  # Its replica has the old weights.
    assert (await one.http.delete("/admin/models/tiny")).json() == {
        "name": "org/small",
        "deleted": True,
    }
    await until(lambda: "org/small" not in other.registry.models)
    assert error_of(await complete(other.http, "tiny")) == (404, "model_not_found")
    assert list((await other.http.get("/admin/models")).json()["models"]) == ["m"]
    assert (await complete(other.http)).status_code == 200


async def test_a_bad_change_is_refused_and_changes_nothing(both, tmp_path):
    gateway = await both(tenants={"t": {"adapters": {"lora": "./x"}}})
    before, new = gateway.registry.records, {"name": "new", "model": "x/y"}
    (file := tmp_path / "template").write_text(TEMPLATE)
    for method, path, body, expected in [
        ("POST", "models", new | {"name": "small"}, (409, "model_exists")),
        *(
            ("POST", "models", new | {"name": n}, (400, "name"))
            for n in ("m", "tiny", "lora", "a+", 1)
        ),
        ("POST", "models", {"name": "new"}, (400, "model")),
        ("POST", "models", new | {"model": "./a\0b"}, (400, "model")),
        ("POST", "models", new | {"chat_template": str(file)}, (400, "chat_template")),
        ("PATCH", "models/small", {"engine": {"block_size": 0}}, (400, "engine.block_size")),
        ("PATCH", "models/small", {"served_model_name": "m"}, (400, "served_model_name")),
        ("PATCH", "models/small", {"name": "other"}, (400, "name")),
        ("PATCH", "models/no", {}, (404, "model_not_found")),
        ("DELETE", "models/m", None, (400, "model")),
        ("PATCH", "tenants/t", {"allowed_models": ["no"]}, (400, "allowed_models")),
        ("PATCH", "tenants/t", {"models": {"m": {"replicas": 1}}}, (400, "models.m")),
        ("PUT", "tenants/t/adapters/tiny", {"source": "./x"}, (400, "adapters.tiny")),
        ("PATCH", "tenants/t", {"budget_per_month": 1}, (400, "budget_per_month")),
    ]:
        response = await gateway.http.request(method, f"/admin/{path}", json=body)
        assert error_of(response) == expected, (path, body)
    await gateway.registry.refresh()
    assert gateway.registry.records == before


async def test_scaling_and_adapters_change_one_models_fields(both):
    gateway = await both()
    scale, http, registry = gateway.catalog.scale, gateway.http, gateway.registry
    assert await scale("shared", {"replicas": 3, "model": "tiny"}) == "small/shared"
    assert await scale("shared", {"replicas": 4, "model": "m"}) == "shared"
    assert [spec.replicas for spec in registry.models.values()] == [4, 3]
    await http.put("/admin/tenants/other/adapters/x", json={"source": "./x", "model": "tiny"})
    assert await scale("small/other", {"replicas": 2}) == "small/other"
    shown = (await http.get("/admin/tenants/other")).json()
    own = {"replicas": 2, "prefill_replicas": 0, "adapters": {"x": "./x"}}
    assert (shown["replicas"], shown["adapters"], shown["models"]) == (0, {}, {"small": own})
    assert not (await http.delete("/admin/tenants/other/adapters/x")).json()["models"]["small"][
        "adapters"
    ]
    await http.delete("/admin/models/small")
    assert (await http.put("/admin/tenants/other", json=shown)).status_code == 200


async def test_the_catalog_is_kept_apart_from_the_tenants_and_is_written_back(both, redis_server):
    gateway = await both(tenants={"t": {"allowed_models": "small"}})
    await gateway.die()
    stored = await gateway.redis.hgetall(":tenants")
    assert set(stored) == {b"@revision", b"default", b"shared", b"t"}
    assert json.loads(stored[b"t"])["fields"] == {}
    await gateway.redis.flushall()
    assert not await gateway.registry.refresh()
    await gateway.registry.change(lambda stored: stored or gateway.registry.records)
    async with RedisAddress(redis_server.url, "").connect() as redis:
        await (fresh := Registry(redis, "", {}, {})).refresh()
    assert fresh.models["small"] == gateway.registry.models["small"]


@pytest.mark.parametrize("fate", ["removed", "no longer use", "failed to load"])
async def test_a_request_that_waits_for_a_model_hears_why_it_never_comes(start, until, fate):
    gateway = await start(models={"small": SMALL | {"replicas": {"max": 1}}}).join()
    waiting = asyncio.create_task(complete(gateway.http, "tiny"))
    assert await until(gateway.fleet.take_waiting) == {"small/shared"}
    if fate == "removed":
        await gateway.http.delete("/admin/models/small")
    elif fate == "no longer use":
        await gateway.http.patch("/admin/tenants/default", json={"allowed_models": "m"})
    else:
        gateway.fleet.failures = {"small/shared"}
    response = await waiting
    assert (response.status_code, fate in response.text) == (503 if "load" in fate else 404, True)
    assert (await complete(gateway.http)).status_code == 200


async def test_an_embedder_refuses_to_generate_without_being_woken(start, files):
    embedder = ServedModel(replace(INFO, pooling=Pooling("embed", 4, False)), Tokenizer(files))
    gateway = start(models={"small": SMALL}, pools={"small/shared": (embedder, {})})
    refused = await complete(gateway.http, "small")
    assert (error_of(refused), "/v1/embeddings" in refused.text) == ((400, "model"), True)
    assert not gateway.fleet.take_waiting()
    assert [card["task"] for card in (await listed(gateway.http)).values()] == [
        "generate",
        "embed",
        "embed",
    ]


async def test_a_model_at_zero_is_woken_for_the_task_that_it_was_just_given(start, files, until):
    pools = {"small/shared": (ServedModel(INFO, Tokenizer(files)), {})}
    gateway = await start(models={"small": SMALL | {"replicas": {"max": 1}}}, pools=pools).join()
    http, body = gateway.http, {"model": "small", "query": "a", "documents": ["b"]}
    await http.patch("/admin/models/small", json={"prices": {"input": 1}})
    assert error_of(await http.post("/v1/rerank", json=body)) == (400, "model")
    changed = await http.patch("/admin/models/small", json={"engine": {"task": "rerank"}})
    assert changed.json()["task"] is None
    waiting = asyncio.create_task(http.post("/v1/rerank", json=body))
    assert await until(gateway.fleet.take_waiting) == {"small/shared"}
    waiting.cancel()
    await asyncio.wait([waiting])


async def test_a_model_keeps_its_task_while_its_replicas_outlast_a_change_of_engine(both):
    changed = await (await both()).http.patch(
        "/admin/models/small", json={"engine": {"threads": 1}}
    )
    assert changed.json()["task"] == "generate"
