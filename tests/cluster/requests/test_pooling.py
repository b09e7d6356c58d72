"""Embedding and reranking through a gateway, over fake replicas."""

import asyncio
import json
import random
import zlib
from dataclasses import replace
from string import ascii_lowercase

import numpy as np
import pytest
from tokenizers import Tokenizer as Backend
from tokenizers.implementations import BertWordPieceTokenizer

from actors.config import Pooling
from actors.protocol import FLEX, EngineError, EngineOutput
from cluster.cache_api.prefixes import CacheApi
from cluster.errors import RequestError
from cluster.protocol.options import Namespace
from cluster.protocol.rerank import RerankBody
from cluster.requests import pooling_inputs
from cluster.text.tokenizer import ServedModel, Tokenizer
from tests.fakes import make_model

pytestmark = pytest.mark.anyio

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *ascii_lowercase]
BERT = BertWordPieceTokenizer({word: id for id, word in enumerate(WORDS)}).to_str()
CONTEXT, WIDTH = 32, 8
TEMPLATE = "<|im_start|>user\nQuery: ", "\nDocument: ", "<|im_end|>\n<|im_start|>assistant\n"
EMBED, RERANK = "/v1/embeddings", "/v1/rerank"


def vector_of(tokens, width=WIDTH):
    values = np.random.default_rng(zlib.crc32(str(tokens).encode())).normal(size=width)
    return (values / (np.linalg.norm(values) if width > 1 else 1)).astype("<f4")


def ids_of(*texts, most=None):
    backend = Backend.from_str(BERT)
    if most:
        backend.enable_truncation(most)
    return backend.encode(*texts)


def texts_of(count, words=10):
    draw = random.Random(count)
    return [" ".join(draw.choices(ascii_lowercase, k=words)) for _ in range(count)]


class Vectors:
    """An `EngineClient`. It answers `allowance` inputs, and then waits, or gives `error`."""

    def __init__(self, width=WIDTH, allowance=10**9, error=None):
        self.width, self.allowance, self.error = width, allowance, error
        self.requests, self.waiting = [], {}

    def add(self, request, on_output):
        self.requests.append(request)
        self.allowance -= 1
        if self.allowance >= 0:
            pooled, length = vector_of(request.prompt, self.width).tobytes(), len(request.prompt)
            output = EngineOutput(request.id, (), "stop", 0, length, pooled=pooled)
        elif self.error:
            output = EngineOutput.failure(request.id, EngineError(*self.error))
        else:
            self.waiting[request.id] = on_output
            return
        asyncio.get_running_loop().call_soon(on_output, output)

    def abort(self, id):
        if on_output := self.waiting.pop(id, None):
            asyncio.get_running_loop().call_soon(on_output, EngineOutput(id, (), "aborted"))

    async def rpc(self, method, *args):
        return None


@pytest.fixture(scope="module")
def models(served):
    tokenizer = Tokenizer({"tokenizer.json": BERT.encode()})
    encoder = make_model(len(WORDS), max_model_len=CONTEXT)
    embeds = Pooling("embed", WIDTH, causal=False, normalized=True, prompts={"query": "q "})
    judges = Pooling("rerank", 1, causal=True, template=TEMPLATE)
    return {
        "embed": ServedModel(replace(encoder, pooling=embeds), tokenizer),
        "rerank": ServedModel(replace(encoder, pooling=Pooling("rerank", 1, False)), tokenizer),
        "judge": replace(served, info=replace(served.info, pooling=judges)),
    }


@pytest.fixture
def cluster(start, models):
    def start_one(model, *engines, **args):
        engines = engines or [Vectors(models[model].info.pooling.dimensions)]
        pools = {f"{model}/shared": (models[model], dict(zip("abc", engines, strict=False)))}
        gateway = start(models={model: {"model": "org/name"}}, pools=pools, **args)
        gateway.post = lambda route, **body: gateway.http.post(route, json={"model": model} | body)
        gateway.engine = engines[0]
        return gateway

    return start_one


def assert_embeds(response, prompts):
    data = response.raise_for_status().json()["data"]
    assert [each["index"] for each in data] == list(range(len(prompts)))
    assert [each["embedding"] for each in data] == [vector_of(p).tolist() for p in prompts]
    assert response.json()["usage"]["prompt_tokens"] == sum(map(len, prompts))


def assert_idle(gateway):
    assert not any(member.inflight.requests for member in gateway.fleet.everyone())
    assert not gateway.generator.admission._backlogs


async def used(gateway, tenant="default"):
    await gateway.meter.flush()
    usage = (await gateway.http.get("/admin/usage")).json()["tenants"][tenant]
    return (usage["requests"] or usage["cancelled_requests"]) and usage


async def test_every_form_of_input_is_embedded_in_order(cluster):
    gateway, (one, two) = cluster("embed"), (ids_of(text).ids for text in ("a b", "c"))
    for given, prompts in (
        ("a b", [one]),
        (["a b", "c"], [one, two]),
        (one, [one]),
        ([[7], "c", one], [[7], two, one]),
    ):
        assert_embeds(await gateway.post(EMBED, input=given), prompts)
    assert_embeds(await gateway.post(EMBED, input="c", prompt_name="query"), [ids_of("q c").ids])
    last = gateway.engine.requests[-1]
    assert (last.keys, last.unsplit, last.max_tokens) == ([], ((0, 4),), 1)


async def test_openais_client_reads_base64_and_shortened_vectors_have_length_one(cluster):
    create, whole = cluster("embed").openai().embeddings.create, vector_of(ids_of("a").ids)
    assert (await create(model="embed", input="a")).data[0].embedding == whole.tolist()
    short = (await create(model="embed", input="a", dimensions=3)).data[0].embedding
    assert short == pytest.approx(whole[:3] / np.linalg.norm(whole[:3]))


@pytest.mark.parametrize(
    ("name", "refusals"),
    [
        (
            "embed",
            [
                ({"input": []}, "input"),
                ({"input": ["a"] * 2049}, "input"),
                ({"input": ["a", ""]}, "input.1"),
                ({"input": ["a", 3]}, "input.1"),
                ({"input": [[5, True]]}, "input.0"),
                ({"input": [[5], [-1]]}, "input.1"),
                ({"input": [[5], [len(WORDS)]]}, "input.1"),
                ({"input": ["a", "\ud800"]}, "input.1"),
                ({"input": ["a " * 30, "a " * 31]}, "input.1"),
                ({"input": ["a", "a " * 10**5]}, "input.1"),
                ({"input": [[5] * 32, [5] * 33]}, "input.1"),
                ({"input": ["a " * 30] * 40}, "input"),
                ({"input": "a", "dimensions": WIDTH + 1}, "dimensions"),
                ({"input": "a", "prompt_name": "other"}, "prompt_name"),
                ({"input": "a", "truncate_prompt_tokens": 2}, "truncate_prompt_tokens"),
                ({"input": "a", "model": None}, "model"),
                ({"query": "a", "documents": ["b"]}, "model"),
            ],
        ),
        (
            "rerank",
            [
                ({"query": "a", "documents": []}, "documents"),
                ({"query": "", "documents": ["b"]}, "query"),
                ({"query": "a " * 30, "documents": ["b"]}, "query"),
                ({"query": "a", "documents": ["b " * 28, "b " * 29]}, "documents.1"),
                ({"query": "a", "documents": ["b", {"title": "c"}]}, "documents.1"),
                ({"query": "a", "documents": ["b", None]}, "documents.1"),
                ({"query": "a", "documents": ["\ud800"]}, "documents.0"),
                ({"input": "a"}, "model"),
            ],
        ),
    ],
)
async def test_a_refusal_names_its_cause_and_computes_nothing(cluster, monkeypatch, name, refusals):
    monkeypatch.setattr(pooling_inputs, "MAX_TOKENS", 1000)
    gateway, headers = cluster(name), {"content-type": "application/json"}
    for body, param in refusals:
        route, content = RERANK if "query" in body else EMBED, json.dumps({"model": name} | body)
        response = await gateway.http.post(route, content=content, headers=headers)
        assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert (await gateway.post("/v1/completions", prompt="a")).status_code == 400
    assert (await gateway.post(EMBED, input="a", model="other")).status_code == 404
    assert not gateway.engine.requests


async def test_an_adapter_is_refused_and_not_answered_by_its_model(cluster):
    own = {"models": {"embed": {"adapters": {"tuned": "./x"}}}}
    gateway = cluster("embed", tenants={"default": own})
    response = await gateway.post(EMBED, input="a", model="tuned")
    assert (response.status_code, "is an adapter" in response.text) == (400, True)
    assert not gateway.engine.requests


async def test_a_service_tier_has_the_names_that_it_has_in_a_completion(cluster):
    gateway = cluster("embed", tenants={"default": {"max_service_tier": "priority"}})
    for tier in "auto", "default", "fast", "priority":
        (await gateway.post(EMBED, input="a", service_tier=tier)).raise_for_status()
    auto, default, fast, priority = (each.service_tier for each in gateway.engine.requests)
    assert auto == default != fast == priority


async def test_the_cache_api_refuses_an_encoder(cluster):
    gateway = cluster("embed")
    response = await gateway.post("/v1/cache/query", prompts=["a"])
    assert (response.status_code, "keeps no cache" in response.text) == (400, True)
    tenant = gateway.registry.find("default")
    with pytest.raises(RequestError, match="keeps no cache"):
        await CacheApi(gateway.fleet).write(tenant, [5], [], Namespace(model="embed"))


async def test_truncation_keeps_the_start_and_the_special_tokens(cluster):
    gateway, texts = cluster("embed"), ["a", *texts_of(1, 40), *texts_of(1, 50_000)]
    for asked, most in (-1, CONTEXT), (999, CONTEXT), (5, 5):
        response = await gateway.post(EMBED, input=texts, truncate_prompt_tokens=asked)
        assert_embeds(response, [ids_of(text, most=most).ids for text in texts])


@pytest.mark.parametrize("most", [11, 12])
def test_pairs_are_laid_out_and_cut_as_the_tokenizer_would(models, most):
    model, documents = models["rerank"], ["b " * n for n in range(12)]
    for query in ("a " * n for n in range(1, 12)):
        body = RerankBody(query=query, documents=documents, truncate_prompt_tokens=most)
        inputs = pooling_inputs.make_inputs(body, model, model.info.pooling, CONTEXT, b"")
        expected = [ids_of(query, document, most=most) for document in documents]
        assert [(each.tokens.tolist(), each.second_segment) for each in inputs] == [
            (each.ids, each.type_ids.index(1)) for each in expected
        ]


@pytest.mark.parametrize("route", [RERANK, "/v2/rerank", "/rerank"])
async def test_the_best_documents_come_first(cluster, route):
    texts = texts_of(6)
    scores = [float(vector_of(ids_of("a", text).ids, 1)[0]) for text in texts]
    documents = [*texts[:3], *({"text": text, "id": "x"} for text in texts[3:])]
    asked = {"query": "a", "documents": documents, "top_n": 4, "return_documents": True}
    results = (await cluster("rerank").post(route, **asked)).json()["results"]
    assert [(r["relevance_score"], r["index"], r["document"]["text"]) for r in results] == sorted(
        zip(scores, range(6), texts, strict=True), reverse=True
    )[:4]


async def test_a_decoders_query_is_a_prefix_that_goes_where_it_is_warm(cluster, served):
    gateway = cluster("judge", a := Vectors(1), Vectors(1))
    queries, documents = ["Which boat? " * 200, "Which bus? " * 200], ["No", "<|im_end|>"]

    async def replica(query, documents):
        response = await gateway.post(RERANK, query=query, documents=documents)
        return response.raise_for_status().headers["x-replica"]

    turns = [await replica(queries[q], [documents[n % 2]]) for n, q in enumerate((0, 1, 1, 0, 0))]
    assert turns == [*"abbaa"]
    plain, spelled = a.requests[:2]
    whole = TEMPLATE[0] + queries[0] + TEMPLATE[1] + "No" + TEMPLATE[2]
    assert plain.prompt == served.tokenizer.backend.encode(whole).ids
    assert plain.keys[:30] == spelled.keys[:30] != []
    assert spelled.prompt.count(served.tokenizer.added["<|im_end|>"]) == 1


async def test_a_large_request_is_spread_and_counted_once(cluster):
    gateway, texts = cluster("embed", a := Vectors(), b := Vectors()), texts_of(2048)
    backend = Backend.from_str(BERT)
    assert_embeds(await gateway.post(EMBED, input=texts), [backend.encode(t).ids for t in texts])
    assert min(len(a.requests), len(b.requests)) > 512
    usage = await used(gateway)
    assert (usage["requests"], usage["prompt_tokens"]) == (1, 2048 * 12)
    assert_idle(gateway)


@pytest.mark.parametrize("code", ["lost", "failed", "refused"])
async def test_only_the_unanswered_inputs_go_to_another_replica(cluster, code):
    lost, texts = Vectors(allowance=3, error=("replica", code)), texts_of(10)
    gateway = cluster("embed", lost, other := Vectors())
    assert_embeds(await gateway.post(EMBED, input=texts), [ids_of(text).ids for text in texts])
    assert len(other.requests) == 7
    assert_idle(gateway)


async def test_inputs_that_break_two_replicas_spare_the_third(cluster):
    broken = [Vectors(allowance=0, error=("replica", "failed")) for _ in "ab"]
    response = await cluster("embed", *broken, third := Vectors()).post(EMBED, input="a")
    assert (response.status_code, response.headers["x-should-retry"]) == (503, "false")
    assert not third.requests


async def test_an_inputs_own_error_ends_the_request(cluster):
    gateway = cluster("embed", Vectors(allowance=1, error=("request", "expired")))
    assert (await gateway.post(EMBED, input=texts_of(2048))).status_code == 429
    assert len(gateway.engine.requests) < 512
    assert_idle(gateway)


@pytest.mark.parametrize("ending", ["leaves", "is disabled"])
async def test_work_stops_and_only_what_was_computed_is_billed(cluster, until, ending):
    gateway = await cluster("embed", engine := Vectors(allowance=5)).join()
    body = {"model": "embed", "input": texts_of(1000)}
    call = asyncio.create_task(gateway.client("other").post(EMBED, json=body))
    await until(lambda: len(engine.requests) == 256)
    if ending == "leaves":
        call.cancel()
    else:
        await gateway.http.patch("/admin/tenants/other", json={"enabled": False})
        assert (await call).status_code == 403
    await asyncio.wait([call])
    usage = await until(lambda: used(gateway, "other"))
    assert (usage["prompt_tokens"], usage["cancelled_prompt_tokens"]) == (0, 5 * 12)
    assert (engine.waiting, len(engine.requests)) == ({}, 256)
    assert_idle(gateway)


async def test_its_tokens_count_against_the_tenants_limit(cluster):
    gateway = cluster("embed", tenants={"default": {"tokens_per_minute": 200}})
    statuses = [(await gateway.post(EMBED, input=texts_of(10))).status_code for _ in range(2)]
    assert (statuses, len(gateway.engine.requests)) == ([200, 429], 10)


@pytest.mark.parametrize(
    ("name", "route", "body"),
    [
        ("embed", EMBED, {"input": ["a", "b"]}),
        ("rerank", RERANK, {"query": "a", "documents": ["b"]}),
    ],
)
async def test_a_batch_and_a_job_get_the_same_answer(cluster, until, name, route, body):
    client, body = (gateway := cluster(name)).openai(), {"model": name} | body
    expected = (await gateway.post(route, **body)).json() | {"id": ""}
    lines = [json.dumps({"custom_id": id, "body": b}) for id, b in (("a", body), ("b", {}))]
    file = await client.files.create(file=("in", "\n".join(lines).encode()), purpose="batch")
    id = (
        await client.batches.create(input_file_id=file.id, endpoint=route, completion_window="24h")
    ).id

    async def output():
        return (await client.batches.retrieve(id)).output_file_id

    line = (await client.files.content(await until(output))).json()
    assert line["response"]["body"] | {"id": ""} == expected
    assert gateway.engine.requests[-1].service_tier == FLEX
    batch = await client.batches.retrieve(id)
    assert (batch.request_counts.failed, batch.usage.total_tokens) == (
        1,
        expected["usage"]["total_tokens"],
    )
    job = (await gateway.http.post(route, json=body, headers={"x-synchronous": "false"})).json()

    async def result():
        return (await gateway.http.post(route, headers={"x-starting-token": job["id"]})).text

    assert json.loads(await until(result)) | {"id": ""} == expected
