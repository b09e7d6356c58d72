"""A real model with experts, which also calls tools. `make test-tools` downloads it."""

import json

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from actors.config import ModelSource
from tests.servers import Server
from tests.tools.test_clients import pytestmark  # noqa: F401

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {
    "name": "get_weather",
    "description": "The current weather in a city",
    "parameters": CITY,
}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    config = {"model": MODEL, "shared": {"replicas": 1}, "engine": {"kv_blocks": 256}}
    with Server.configured(tmp_path_factory.mktemp("granite"), **config) as server:
        yield server.openai()


@pytest.mark.parametrize("stream", [False, True])
def test_it_calls_a_tool_under_auto_and_the_next_turn_finds_the_call_cached(client, stream):
    def ask(messages):
        fields = {"model": MODEL, "messages": messages, "temperature": 0, "max_tokens": 64}
        fields["tools"] = [{"type": "function", "function": WEATHER}]
        if not stream:
            return client.chat.completions.create(**fields)
        with client.chat.completions.stream(**fields, stream_options={"include_usage": True}) as s:
            return s.get_final_completion()

    city = "Lima" if stream else "Oslo"
    messages = [{"role": "user", "content": f"What is the weather in {city} right now?"}]
    first = ask(messages)
    (call,) = (said := first.choices[0].message).tool_calls
    assert (call.function.name, first.choices[0].finish_reason) == ("get_weather", "tool_calls")
    assert (json.loads(call.function.arguments), said.content or "") == ({"city": city}, "")
    second = ask(
        [*messages, said, {"role": "tool", "tool_call_id": call.id, "content": "17 C, fog"}]
    )
    assert "17" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.total_tokens - 17


def test_it_answers_as_transformers_does(client):
    messages = [{"role": "user", "content": "Explain in two sentences why the sky is blue."}]
    reply = client.chat.completions.create(
        model=MODEL, messages=messages, temperature=0, max_tokens=48
    )
    tokenizer = AutoTokenizer.from_pretrained(folder := ModelSource(MODEL).fetch())
    asked = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    output = oracle.generate(**asked, max_new_tokens=48, do_sample=False)[
        0, reply.usage.prompt_tokens :
    ]
    assert reply.choices[0].message.content == tokenizer.decode(output, skip_special_tokens=True)
    assert reply.usage.completion_tokens > 20
