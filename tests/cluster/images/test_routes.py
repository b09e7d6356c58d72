"""Images through each door, and those that are refused."""

import asyncio
import json
from dataclasses import replace

import pytest

from actors.replica.recent import RecentPrompts
from cluster.cache_api.explain import Explainer
from cluster.cache_api.prefixes import CacheApi
from cluster.errors import RequestError
from cluster.images.limits import ImageLimits
from cluster.protocol.options import Queries
from tests.cluster.images.chats import CHAT, asked, b64, image, request_of, url, user
from tests.multimodal import picture

pytestmark = pytest.mark.anyio
CAT, DOG = picture(seed=1), picture(seed=2)
LIMITS = {"max_count": 3, "max_bytes": 5000, "max_total_bytes": 7000, "max_pixels": 2000}


def block(data):
    return {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": b64(data)},
    }


def item(data):
    return {"type": "input_image", "image_url": url(data), "detail": "auto"}


def limit(gateway, **limits):
    for member in gateway.fleet.everyone():
        member.model = replace(member.model, image_limits=ImageLimits(**limits))
    return gateway.http


async def test_every_api_makes_the_same_request_of_a_chat_with_a_tools_image(start, model):
    http, function = start().http, {"name": "shoot", "arguments": "{}"}
    chat = [
        user("See", CAT),
        {"role": "assistant", "tool_calls": [{"id": "c", "function": function}]},
        user("Shot", DOG, role="tool") | {"tool_call_id": "c"},
    ]
    items = [
        user({"type": "input_text", "text": "See"}, item(CAT)),
        {"type": "function_call", "call_id": "c", **function},
        {
            "type": "function_call_output",
            "call_id": "c",
            "output": user("Shot", item(DOG))["content"],
        },
    ]
    result = {"tool_use_id": "c", "content": user("Shot", block(DOG))["content"]}
    blocks = [
        user("See", block(CAT)),
        user({"type": "tool_use", "id": "c", "name": "shoot", "input": {}}, role="assistant"),
        user({"type": "tool_result", **result}),
    ]
    for route, body in {
        CHAT: {"messages": chat, "max_tokens": 1},
        "/v1/responses": {"input": items, "max_output_tokens": 1},
        "/v1/messages": {"messages": blocks, "max_tokens": 1},
    }.items():
        answer = await http.post(route, json=body)
        assert (answer.status_code, answer.headers.get("x-ignored-fields")) == (200, None)
    first, *others = model.requests
    assert [each.data for each in first.images] == [CAT, DOG]
    assert [(each.prompt, each.images) for each in others] == [(first.prompt, first.images)] * 2
    assert (await http.post("/tokenize", json={"messages": chat})).json()["tokens"] == first.prompt
    counted = await http.post("/v1/messages/count_tokens", json={"messages": blocks})
    assert counted.json() == {"input_tokens": len(first.prompt)}


async def test_a_stored_response_and_a_batch_keep_their_images(start, model, until):
    client, large = start().openai(), picture(300, 200)  # which is parsed in another process
    first = await client.responses.create(model="m", input=[user(item(large))], max_output_tokens=1)
    await client.responses.create(
        model="m", input="And?", previous_response_id=first.id, max_output_tokens=1
    )
    body = {"messages": [user(large)], "max_tokens": 1}
    line = json.dumps({"custom_id": "a", "method": "POST", "url": CHAT, "body": body})
    file = await client.files.create(file=("in.jsonl", line.encode()), purpose="batch")
    await client.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h")
    await until(lambda: len(model.requests) == 3)
    assert [[each.data for each in r.images] for r in model.requests] == [[large]] * 3


async def test_the_cache_api_has_a_requests_keys_and_portable_ones_of_its_image(start, model):
    gateway = start()
    await gateway.http.post(CHAT, json={"messages": [user(CAT)], "max_tokens": 1})
    queries = Queries.parse({"prompts": [[user(CAT)], [user(DOG)]]})
    tenant, api = gateway.registry.active("default"), CacheApi(gateway.fleet)
    cat, dog = await api._hash(
        await api._scope(tenant, None), queries.parsed(), queries, moves=True
    )
    assert cat.keys == model.requests[0].keys
    assert not {*cat.keys, *cat.portable} & {*dog.keys, *dog.portable}


async def test_explain_says_when_it_is_the_image_that_differs(start, model, served):
    gateway, recent = start(), RecentPrompts()
    explainer = Explainer(gateway.generator)
    model.rpc = lambda method, *args: asyncio.sleep(0, recent.fork(*args))

    async def divergence(*parts):
        request = replace(request_of(user(*parts)), tenant=gateway.registry.active("default"))
        return (await explainer.explain(request, reveal=True))["divergence"]

    await gateway.http.post(CHAT, json={"messages": [user(CAT, "this")], "max_tokens": 1})
    recent.add(first := model.requests[0], [])
    found = await divergence(DOG, "this")
    assert (found["cause"], found["token"]) == ("image", first.images[0].start)
    assert found["after"].startswith("<image_soft_token>")
    assert (await divergence(CAT, "that"))["cause"] == "differs"


async def test_a_bad_image_is_refused_by_its_place_and_its_cause(start, model):
    http, small = limit(start(), **LIMITS), picture(2, 2)
    for parts, place, cause in [
        ([small] * 4, 3, "images.max_count"),
        (["a", picture(44, 44)], 1, "images.max_bytes"),
        ([picture(40, 30)] * 2, 1, "images.max_total_bytes"),
        ([picture(50, 41, format="JPEG")], 0, "50 x 41: over 2,000 pixels"),
        ([b"GIF89a\xff\xff\xff\xff\0\0\0,\0\0\0\0\xff\xff\xff\xff\0\2"], 0, "images.max_pixels"),
        ([picture(format="BMP")], 0, "not a PNG, JPEG, WebP or GIF"),
        ([CAT[:20]], 0, "header is damaged"),
        ([b""], 0, "not a PNG"),
        ([image("data:image/png;base64,a*bé")], 0, "not valid base64"),
        ([image("data:image/svg+xml,<svg/>")], 0, "data:image/png;base64"),
        ([image("cat.png")], 0, "images.allowed_hosts"),
    ]:
        answer = await http.post(CHAT, json={"messages": [user("Hi"), user(*parts)]})
        error = answer.json()["error"]
        assert (answer.status_code, error["param"]) == (400, f"messages.1.content.{place}")
        assert cause in error["message"]
    result = {"type": "tool_result", "tool_use_id": "c", "content": [block(b"?")]}
    for route, body, words in [
        (
            "/v1/responses",
            {"input": [user("a", item(b"?"))], "instructions": "-"},
            "input.0.content.1",
        ),
        ("/v1/responses", {"input": [user({"type": "input_image", "file_id": "f"})]}, "file_id"),
        (
            "/v1/messages/count_tokens",
            {"messages": [user(result)]},
            "messages.0.content.0.content.0",
        ),
        (CHAT, {"messages": [user(CAT, role="system")]}, "only a user's message"),
    ]:
        answer = await http.post(route, json=body)
        assert answer.status_code == 400
        assert words in answer.json()["error"]["message"]
    assert not model.requests


def test_a_model_refuses_what_it_cannot_take(served, pair):
    with pytest.raises(RequestError, match=r"messages\.0\.content\.1: .* this model takes none"):
        asked(replace(served, info=replace(served.info, vision="")), user("a", CAT))
    with pytest.raises(RequestError, match=r"messages\.0\.content\.0: .* 200 times"):
        asked(pair("qwen3_vl").model, user(picture(201, 1)))


async def test_image_tokens_in_a_raw_prompt_are_only_tokens(start, model, served):
    prompt = [served.layout.token] * 20
    await start().http.post("/v1/completions", json={"prompt": prompt, "max_tokens": 1})
    assert [(each.prompt, each.images, each.unsplit) for each in model.requests] == [
        (prompt, (), ())
    ]


@pytest.fixture
async def host():
    """Starts servers on the loopback. Each gives its address, and the requests that it got."""
    servers = []

    async def start_one():
        async def serve(reader, writer):
            heard.append(head := (await reader.readuntil(b"\r\n\r\n")).decode())
            path, _, target = head.split()[1].partition("?")
            status, body = {
                "/cat": ("200 OK", CAT),
                "/large": ("200 OK", bytes(6000)),
                "/slow": ("200 OK", CAT[:9]),
                "/to": (f"302 Found\r\nlocation: {target}\r\nset-cookie: a=b", b""),
                "/loop": ("302 Found\r\nlocation: /loop", b""),
            }.get(path, ("404 Not Found", b""))
            writer.write(f"HTTP/1.1 {status}\r\nconnection: close\r\n\r\n".encode() + body)
            if path == "/slow":
                await reader.read()
            writer.close()

        heard = []
        servers.append(await asyncio.start_server(serve, "127.0.0.1", 0))
        return f"127.0.0.1:{servers[-1].sockets[0].getsockname()[1]}", heard

    yield start_one
    for server in servers:
        server.close()


async def test_only_the_named_hosts_are_fetched_from(start, model, host, monkeypatch, caplog):
    (named, heard), (other, unheard), gateway = await host(), await host(), start()
    for name in "http_proxy", "all_proxy":
        monkeypatch.setenv(name, f"http://{other}")
    monkeypatch.setenv("no_proxy", "")

    async def refusal(address):
        answer = await gateway.http.post(CHAT, json={"messages": [user(image(address))]})
        assert answer.json()["error"]["param"] == "messages.0.content.0"
        return answer.json()["error"]["message"]

    assert "names no host" in await refusal(f"http://{named}/cat")
    assert not heard
    http = limit(gateway, allowed_hosts=[named], **LIMITS)
    source = {"type": "url", "url": f"http://{named}/to?/cat?signed"}
    body = {"messages": [user({"type": "image", "source": source})], "max_tokens": 1}
    with caplog.at_level("INFO"):
        await http.post("/v1/messages", json=body)
    assert [each.data for each in model.requests[0].images] == [CAT]
    assert "signed" not in caplog.text
    assert "cookie" not in heard[1].lower()
    assert (await http.post("/v1/messages/count_tokens", json=body)).status_code == 200
    for address, cause in {
        f"http://{other}/cat": "not in images.allowed_hosts",
        f"http://{named}/to?http://{other}/cat": "leads to one that is on",
        f"http://me:secret@{named}/cat": "password",
        f"ftp://{named}/cat": "is not data:, http: or https:",
        f"http://{named}x/cat": "malformed",
        f"https://{named}/\0": "malformed",
        f"http://{named}/loop": "redirects over 3 times",
        f"http://{named}/gone": "answered 404",
        f"http://{named}/large": "images.max_bytes",
    }.items():
        assert cause in await refusal(address)
    limit(gateway, allowed_hosts=[named], fetch_timeout=0.05)
    assert "images.fetch_timeout" in await refusal(f"http://{named}/slow")
    assert not unheard
