"""What clients need of the routes themselves: headers, envelopes, references and keepalives."""

import asyncio
import json

import anthropic
import httpx2
import pytest

from cluster.config import Settings
from cluster.errors import RequestError

pytestmark = pytest.mark.anyio

ASK = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}
KEYS = {"admin_key": "admin", "tenants": {"other": {"api_keys": ["theirs"]}}}
ORIGIN = "https://chat.example"


def claude(gateway, key):
    client = anthropic.DefaultAsyncHttpxClient(transport=httpx2.ASGITransport(gateway.app))
    return anthropic.AsyncAnthropic(
        base_url="http://localhost", api_key=key, http_client=client, max_retries=0
    )


async def test_anthropics_sdk_generates_counts_and_gets_its_own_errors(start):
    gateway = start(**KEYS)
    messages = claude(gateway, "theirs").messages
    whole = await messages.create(model="m", extra_body={"temperature": 0}, **ASK)
    async with messages.stream(model="m", extra_body={"temperature": 0}, **ASK) as stream:
        streamed = await stream.get_final_message()
    counted = await messages.count_tokens(model="m", messages=ASK["messages"])
    assert (streamed.content[0].text, streamed.usage) == (whole.content[0].text, whole.usage)
    assert (whole.usage.input_tokens, whole.usage.output_tokens) == (counted.input_tokens, 3)
    await gateway.meter.flush()
    assert (await gateway.client("other", "theirs").get("/v1/usage")).json()["tenants"]["other"][
        "requests"
    ] == 2
    for key, model, kind in ("no", "m", "authentication_error"), ("theirs", "x", "not_found_error"):
        with pytest.raises(anthropic.APIStatusError) as caught:
            await claude(gateway, key).messages.create(model=model, stream=True, **ASK)
        assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", kind)


async def test_the_sdks_tool_runner_is_told_to_send_whole_histories(start, model):
    messages = claude(start(), "unused").beta.messages
    runner = messages.tool_runner(model="m", tools=[], **ASK)
    assert (await runner.until_done()).usage.output_tokens == 3
    with pytest.raises(anthropic.BadRequestError, match="thread_unsupported_request"):
        await messages.create(model="m", extra_body={"thread": {"type": "create"}}, **ASK)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_message_can_be_a_job(start, until, stream):
    http = start().http

    async def ended(**fields):
        body, later = ASK | {"stream": stream, "odd": 1} | fields, {"x-synchronous": "false"}
        token = (await http.post("/v1/messages", json=body, headers=later)).json()["id"]

        async def poll():
            polled = await http.post("/v1/messages", headers={"x-starting-token": token})
            return "x-next-token" not in polled.headers and polled

        return await until(poll)

    done, refused = await ended(), await ended(max_tokens=8190)
    assert done.text.endswith('"message_stop"}\n\n') if stream else done.json()["type"] == "message"
    assert (refused.status_code, refused.json()["type"]) == (400, "error")


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/chat/completions", ASK),
        ("/v1/chat/completions", ASK | {"stream": True}),
        ("/v1/messages", ASK),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 1}),
        ("/tokenize", {"prompt": "Hi " * 30_000}),
    ],
)
async def test_ignored_fields_are_named_in_a_header_unless_the_config_refuses_them(
    start, route, body
):
    response = await start().http.post(route, json=body | {"mood": 1})
    assert (response.status_code, response.headers["x-ignored-fields"]) == (200, "mood")
    strict = start(gateway={"unknown_fields": "refuse"})
    assert (await strict.http.post(route, json=body | {"mood": 1})).status_code == 400


async def test_a_stored_item_can_be_referred_to_by_its_tenant_alone(start, model):
    gateway, user = start(), {"role": "user", "content": "Hi"}

    def respond(*items, tenant="default"):
        body = {"input": [user, *items, user], "max_output_tokens": 4}
        return gateway.client(tenant).post("/v1/responses", json=body)

    (item,) = (await respond()).json()["output"]
    reference = {"type": "item_reference", "id": item["id"]}
    for given in item, reference, {"id": item["id"]}:
        assert (await respond(given)).status_code == 200
    assert len({tuple(each.prompt) for each in model.requests[1:]}) == 1
    assert (await respond(reference, tenant="other")).status_code == 404
    assert (await respond(reference | {"id": item["id"] + "7"})).status_code == 404


@pytest.mark.parametrize("keys", [{}, KEYS])
async def test_a_listed_origin_may_call_from_a_browser(start, keys):
    gateway = start(gateway={"cors_origins": [f"{ORIGIN.upper()}/"]}, **keys)
    asks = {"access-control-request-method": "POST", "access-control-request-headers": "x-api-key"}
    for origin, allowed in (ORIGIN, ORIGIN), ("https://other.example", None):
        before = await gateway.http.options("/v1/messages", headers=asks | {"origin": origin})
        headers = {"origin": origin, "x-api-key": "admin"}
        response = await gateway.http.post("/v1/messages", json=ASK, headers=headers)
        assert before.is_success == bool(allowed)
        assert response.is_success == bool(allowed or keys)
        assert response.headers.get("access-control-allow-origin") == allowed
    with pytest.raises(RequestError, match="needs admin_key"):
        Settings.parse({"gateway": {"cors_origins": "*"}})


@pytest.mark.parametrize(
    ("route", "body", "error_of"),
    [
        ("/v1/chat/completions", ASK, lambda event: event["error"]),
        ("/v1/messages", ASK, lambda event: event["error"]),
        ("/v1/responses", {"input": "Hi"}, lambda event: event["response"]["error"]),
    ],
)
async def test_a_stream_that_waits_sends_comments_and_then_its_refusal_as_an_event(
    start, model, until, route, body, error_of
):
    app, sent, model.allowance = start(gateway={"stream_keepalive": 0.01}).app, [], 0

    async def watched(scope, receive, send):
        await app(scope, receive, lambda message: (sent.append(message), send(message))[1])

    async with httpx2.AsyncClient(transport=httpx2.ASGITransport(watched)) as http:
        asking = http.post(f"http://localhost{route}", json=body | {"stream": True})
        waiting = asyncio.create_task(asking)
        await until(lambda: len(sent) > 3)
        model.error = "request", "expired"
        response = await waiting
    assert (response.status_code, response.text.startswith(": keepalive\n\n")) == (200, True)
    *_, last = (line for line in response.text.splitlines() if line.startswith("data: {"))
    assert error_of(json.loads(last.removeprefix("data: ")))["status"] == 429


async def test_anthropics_sdk_hears_of_a_stream_that_is_cut(start, monkeypatch):
    monkeypatch.setattr("cluster.api.streaming.MAX_STREAM_BYTES", 500)
    stream = await claude(start(), "unused").messages.create(model="m", stream=True, **ASK)
    with pytest.raises(anthropic.APIStatusError, match="lower n or logprobs"):
        [event async for event in stream]


async def test_a_refusal_before_the_first_comment_is_still_a_status(start, model):
    model.allowance, model.error = 0, ("request", "expired")
    http = start(gateway={"stream_keepalive": 60}).http
    assert (await http.post("/v1/messages", json=ASK | {"stream": True})).status_code == 429


async def test_a_model_has_its_tenants_context_once_there_is_a_replica(start):
    gateway = start(tenants={"other": {"max_context": 500}})

    async def context(tenant):
        return (await gateway.client(tenant).get("/v1/models")).json()["data"][0]["max_model_len"]

    assert (await context("default"), await context("other")) == (8192, 500)
    gateway.fleet.pools["shared"].distrust("replica")
    assert await context("default") == 8192  # which is remembered while there is none


async def test_a_response_echoes_its_effort_and_sealed_reasoning_makes_no_turn(start, model):
    user, responses = {"role": "user", "content": "Hi"}, start().openai().responses
    sealed = {"type": "reasoning", "summary": [], "encrypted_content": "x"}
    for items in [user, sealed, sealed, user], [user, user]:
        response = await responses.create(
            model="m", input=items, max_output_tokens=1, reasoning={"effort": "low"}
        )
        assert response.reasoning.effort == "low"
    assert model.requests[0].prompt == model.requests[1].prompt
