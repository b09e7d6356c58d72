"""Requests and answers that are too large for the event loop give what small ones give."""

import pytest

from cluster import offload
from cluster.protocol import schemas

pytestmark = pytest.mark.anyio
CHAT = {"messages": [{"role": "user", "content": "Go"}], "max_tokens": 3, "temperature": 0}
JOB = {"x-synchronous": "false"}


def schema(body):
    return CHAT | {"response_format": {"type": "json_schema", "json_schema": {"schema": body}}}


async def test_every_route_answers_alike_when_all_is_taken_for_large(start, until, monkeypatch):
    step = {"prompt": "$text", "config": "c"}
    flow = {"inputs": "text", "configs": {"c": {"max_tokens": 2, "temperature": 0}}}
    http = start(workflows={"w": flow | {"steps": {"a": step}}}).http

    async def ask(route, body, key, headers=None):
        response = await http.post(route, json=body, headers=headers)
        if headers:
            token = {"x-starting-token": response.json()["id"]}

            async def ended():
                polled = await http.post(route, headers=token)
                return polled.status_code != 202 and polled

            response = await until(ended)
        return response.status_code, response.json()[key]

    async def answers():
        return [
            await ask("/v1/chat/completions", CHAT, "choices"),
            await ask("/v1/chat/completions", CHAT, "choices", JOB),
            await ask("/v1/chat/completions", CHAT | {"top_p": 7}, "error"),
            await ask("/v1/responses", {"input": "Go", "max_output_tokens": 3}, "usage"),
            await ask("/v1/workflows/w", {"inputs": {"text": {"a": 1}}}, "outputs"),
            await ask("/v1/workflows/w", {"inputs": {"text": "Go"}}, "outputs", JOB),
        ]

    small = await answers()
    monkeypatch.setattr(offload, "LARGE", 0)
    assert await answers() == small
    assert [status for status, _ in small] == [200, 200, 400, 200, 200, 200]


async def test_a_long_text_is_tokenized_and_restored_a_slice_at_a_time(start, served):
    http, backend = start().http, served.tokenizer.backend
    text = "".join(f'Shelf {n} holds "\N{FLAMINGO}".\n' for n in range(6000))
    counted = await http.post("/tokenize", json={"prompt": text, "return_token_strs": True})
    whole, answer = backend.encode(text), counted.json()
    assert (answer["tokens"], answer["token_strs"]) == (whole.ids, whole.tokens)
    assert (await http.post("/detokenize", json={"tokens": whole.ids})).json() == {"prompt": text}


async def test_a_schema_that_overflows_its_compilers_stack_never_reaches_a_replica(start, model):
    chain = {f"{n:x}": {"$ref": f"#/$defs/{n + 1:x}"} for n in range(4400)} | {f"{4400:x}": {}}
    asked = schema({"$defs": chain, "$ref": "#/$defs/0"})
    refused = await start().http.post("/v1/chat/completions", json=asked)
    assert "too much time, memory or stack" in refused.json()["error"]["message"]
    assert (refused.status_code, model.requests) == (400, [])


def hang(*_):
    schemas.TRIAL_SECONDS, schemas._compile = 1, lambda *_: schemas.signal.pause()
    schemas._trial({}, {}, "")


async def test_a_schema_that_hangs_its_compiler_is_refused(start, model, monkeypatch):
    monkeypatch.setattr(schemas, "_trial", hang)
    refused = await start().http.post("/v1/chat/completions", json=schema({"const": "hangs"}))
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "response_format")
    assert not model.requests
