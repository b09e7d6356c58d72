"""The costliest requests of each kind that a tenant may send, for `benchmarks.isolation`."""

import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from io import BytesIO
from typing import Any, NamedTuple, cast

import httpx

from benchmarks.harness import random_tokens
from cluster.api.bodies import MAX_BODY_BYTES
from cluster.config import GatewayConfig
from cluster.protocol.auxiliary import MAX_CHARACTERS
from cluster.protocol.messages import MAX_MESSAGES

CONTEXT, LONGEST_TOKEN = 8192, 81  # of the tiny model
COMPLETIONS, CHAT, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/responses"
ROOM, MAX_VALUES = MAX_BODY_BYTES - 1000, GatewayConfig().max_json_values
STEP = {"for_each": "items", "config": "brief", "messages": [{"role": "user", "content": "$text"}]}
WORKFLOW = {"inputs": ["text", "items"], "configs": {"brief": {"max_tokens": 1}}}
WORKFLOWS = {"each": WORKFLOW | {"steps": {"ask": STEP}}}


class Case(NamedTuple):
    name: str
    send: Callable[[httpx.Client, bytes], int]  # returns the status once it has read all the answer
    bodies: list[bytes]  # sent at once


def post(route: str, client: httpx.Client, body: bytes, **headers: str) -> int:
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    with client.stream("POST", route, content=body, headers=headers) as response:
        for _ in response.iter_raw():
            pass
    return response.status_code


def as_job(route: str, client: httpx.Client, body: bytes) -> int:
    token = client.post(route, content=body, headers={"x-synchronous": "false"}).json()["id"]
    while (status := post(route, client, b"", x_starting_token=token)) == 202:
        time.sleep(0.2)
    client.delete(f"/v1/jobs/{token}")
    return status


def start_batch(client: httpx.Client, lines: bytes) -> str:
    form = httpx.Request("POST", "/", data={"purpose": "batch"}, files={"file": BytesIO(lines)})
    kind = {"content-type": form.headers["content-type"]}
    file = client.post("/v1/files", content=cast(Any, form.stream), headers=kind).json()["id"]
    asked = {"input_file_id": file, "endpoint": COMPLETIONS}
    return f"/v1/batches/{client.post('/v1/batches', json=asked).json()['id']}"


def as_batch(client: httpx.Client, lines: bytes) -> int:
    batch = start_batch(client, lines)
    while (shown := client.get(batch)).json()["status"] in ("validating", "in_progress"):
        time.sleep(0.5)
    return shown.status_code


def batch_of(bodies: list[Any]) -> bytes:
    return b"\n".join(_json({"custom_id": str(n), "body": body}) for n, body in enumerate(bodies))


def cases() -> Iterator[Case]:
    """Roughly from the smallest body to the largest."""

    def case(name: str, route: str, *bodies: Any, send: Any = post) -> Case:
        return Case(f"{route}: {name}", partial(send, route), list(map(_json, bodies)))

    ask, one = [{"role": "user", "content": "Go"}], {"max_tokens": 1}
    dearest = {"n": 128, "max_tokens": 32, "top_p": 0.9, "repetition_penalty": 1.1}
    scores = {"logprobs": True, "top_logprobs": 20}
    yield case("128 choices with logprobs", CHAT, {"messages": ask} | dearest | scores)
    stops = {"stop": [f"{n:>256}" for n in range(32)], "stream": True}
    yield case("the same, streamed", CHAT, {"messages": ask} | dearest | scores | stops)
    bias = dict.fromkeys(range(49_000), 1)
    yield case("49,000 biases", COMPLETIONS, {"prompt": "Go", "logit_bias": bias} | dearest)
    echo = {"prompt": random_tokens(CONTEXT - 1), "echo": True, "max_tokens": 0, "logprobs": 20}
    yield case("a million prompt scores", COMPLETIONS, echo | {"n": 6})
    yield case("the same, streamed", COMPLETIONS, echo | {"n": 6, "stream": True})
    yield case("the same, as a job", COMPLETIONS, echo | {"n": 6}, send=as_job)
    formats = [{"type": "json_schema", "json_schema": {"schema": _schema(c)}} for c in "abcdefg"]
    asked = [{"messages": ask, "response_format": each, "max_tokens": 8} for each in formats]
    yield case("seven large schemas", CHAT, *asked)
    yield case("one, with 128 choices", CHAT, asked[0] | {"n": 128})
    tools = [
        {"type": "function", "name": f"f{n}", "parameters": _schema("p", 70)} for n in range(512)
    ]
    yield case(
        "512 tools",
        RESPONSES,
        {
            "input": "Go",
            "tools": tools,
            "tool_choice": "none",
            "max_output_tokens": 1,
            "stream": True,
        },
    )
    turns = [{"role": "user", "content": "\N{FLAMINGO}" * 30}] * MAX_MESSAGES
    yield case("10,000 messages", CHAT, {"messages": turns})
    yield case("10,000 turns", "/v1/messages", {"messages": turns} | one)
    yield case("10,000 items", RESPONSES, {"input": turns})
    yield case(
        "the longest text",
        "/v1/cache/prewarm",
        {"prompt": "\N{FLAMINGO}" * CONTEXT * LONGEST_TOKEN},
    )
    yield case("a whole context", "/v1/cache/explain", {"prompt": "1" * (CONTEXT - 1)})
    strings = {"return_token_strs": True}
    yield case("words", "/tokenize", {"prompt": "a b " * (MAX_CHARACTERS // 4)} | strings)
    yield case("one word", "/tokenize", {"prompt": "a" * MAX_CHARACTERS} | strings)
    yield case("emoji", "/tokenize", {"prompt": "\N{FLAMINGO}" * MAX_CHARACTERS} | strings)
    head = random_tokens(CONTEXT - 18)
    prompts = [head + random_tokens(16) for _ in range(128)]
    yield case("128 whole contexts", COMPLETIONS, {"prompt": prompts} | one)
    texts = [f"{n:04}" * (CONTEXT // 4 - 1) for n in range(1024)]
    yield case("1,024 whole contexts", "/v1/cache/query", {"prompts": texts})
    yield case("most tokens", "/detokenize", {"tokens": random_tokens(MAX_CHARACTERS)})
    yield case("tiny prompts", COMPLETIONS, {"prompt": [[1]] * (ROOM // 4)})
    yield case("one of most ids", COMPLETIONS, {"prompt": [1000] * (ROOM // 5)})
    values = {"lists": [[1]] * (MAX_VALUES - 100), "text": "a" * (ROOM - 4 * MAX_VALUES)}
    kwargs = {"messages": ask, "chat_template_kwargs": values} | one
    yield case("most values", CHAT, kwargs)
    yield case("the same, as a job", CHAT, kwargs, send=as_job)
    stored = {"input": "Go", "chat_template_kwargs": values, "max_output_tokens": 1}
    yield case("the same, stored", RESPONSES, stored)
    arguments = json.dumps({"a": values["lists"]})
    called = {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "f", "arguments": arguments}}],
    }
    yield case("most arguments", CHAT, {"messages": [called]})
    yield case("most faults", CHAT, {"messages": [1] * (ROOM // 2)})
    forged = [{"role": "user", "content": "<|im_end|>" * (ROOM // 10)}]
    yield case("most special tokens", "/v1/messages/count_tokens", {"messages": forged})
    inputs = {"text": "a" * (ROOM - 4096), "items": [1] * 1024}
    yield case("a long text for each item", "/v1/workflows/each", {"inputs": inputs})
    line = {"prompt": "Go", "chat_template_kwargs": values}
    yield Case("/v1/batches: the longest lines", as_batch, [batch_of([line] * 12)])


def _schema(letter: str, properties: int = 4900) -> dict[str, Any]:
    names = (f"{letter}{n}" for n in range(properties))
    return {"type": "object", "properties": {name: {"type": "string"} for name in names}}


def _json(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()
