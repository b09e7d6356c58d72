"""Structured output, tools, logprobs, adapters and Responses, through unmodified clients."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import pytest
import torch
from pydantic import BaseModel
from transformers import AutoModelForCausalLM

from benchmarks.schemas import SCHEMAS
from tests.servers import eventually
from tests.tiny import save_tiny_adapter, save_tiny_model

CHAT = [{"role": "user", "content": "Hi"}]
ASKED = {"model": "tiny", "messages": CHAT, "max_tokens": 200}
NO_END = {2: -100}


class Weather(BaseModel):
    city: Literal["Oslo", "Lima"]
    metric: bool


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def test_200_samples_over_ten_schemas_validate_or_end_with_length(server):
    # Random weights would seldom close a string or a number by themselves.
    closers = server.http.post("/tokenize", json={"prompt": '"\n,\n}\n]\n",\n"}'}).json()["tokens"]
    asked = ASKED | {"n": 20, "max_tokens": 80, "seed": 1, "logit_bias": dict.fromkeys(closers, 7)}
    create, whole = server.openai().chat.completions.create, 0
    for schema in SCHEMAS:
        for choice in create(**asked, response_format=as_format(schema)).choices:
            if choice.finish_reason != "length":
                jsonschema.validate(json.loads(choice.message.content), schema)
                whole += 1
    print(f"{whole} of {20 * len(SCHEMAS)} were whole and valid")
    assert (len(SCHEMAS), whole > 150) == (10, True)


def test_a_constrained_request_changes_nothing_for_its_neighbours(server):
    def ask(constrained):
        more = {"response_format": {"type": "json_object"}} if constrained else {}
        return server.complete("Go", max_tokens=60, **more)["text"]

    with ThreadPoolExecutor(8) as pool:
        texts = list(pool.map(ask, [True, False] * 4))
    assert texts == [ask(True), ask(False)] * 4
    assert texts[0].startswith("{")


def test_parse_and_the_stream_helper_give_typed_objects(server):
    chats, tools = server.openai().chat.completions, [openai.pydantic_function_tool(Weather)]
    named = {"type": "function", "function": {"name": "Weather"}}
    assert chats.parse(**ASKED, response_format=Weather).choices[0].message.parsed.city
    with chats.stream(**ASKED, response_format=Weather) as stream:
        assert stream.get_final_completion().choices[0].message.parsed.city
    with chats.stream(**ASKED, tools=tools, tool_choice=named) as stream:
        choice = stream.get_final_completion().choices[0]
    (call,) = choice.message.tool_calls
    assert (type(call.function.parsed_arguments), choice.finish_reason) == (Weather, "tool_calls")
    history = [*CHAT, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "9"}]
    assert chats.create(**ASKED | {"messages": history, "max_tokens": 2}, tools=tools).choices


def test_parallel_calls_stream_with_their_own_ids_and_the_handle_gets_the_same(server):
    asked = {"tools": [openai.pydantic_function_tool(Weather)], "tool_choice": "required"}
    asked |= {"logit_bias": NO_END, "max_tokens": 90, "temperature": 0}
    chunks = list(server.openai().chat.completions.create(**ASKED | asked, stream=True))
    deltas = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    firsts = [delta for delta in deltas if delta.id]
    assert [delta.index for delta in firsts[:2]] == [0, 1]
    assert (firsts[0].id != firsts[1].id, chunks[-1].choices[0].finish_reason) == (True, "length")
    asked["tools"] = json.loads(json.dumps(asked["tools"]))
    calls = server.handle.generate.remote(CHAT, **asked).result()["tool_calls"]
    for index in 0, 1:
        streamed = "".join(delta.function.arguments for delta in deltas if delta.index == index)
        assert Weather.model_validate_json(streamed)
        assert calls[index]["function"] == {"name": "Weather", "arguments": streamed}


def test_responses_give_text_objects_and_calls_streamed_or_not(server):
    responses = server.openai().responses
    asked = {"model": "tiny", "input": "Hi", "instructions": "Be brief.", "temperature": 0}
    whole = responses.create(**asked, max_output_tokens=8, top_logprobs=1)
    with responses.stream(**asked, max_output_tokens=8) as stream:
        text = "".join(e.delta for e in stream if e.type == "response.output_text.delta")
    assert (text, whole.status, whole.usage.output_tokens) == (whole.output_text, "incomplete", 8)
    assert len(whole.output[0].content[0].logprobs) == 8
    with responses.stream(**asked, text_format=Weather) as stream:
        streamed = stream.get_final_response().output_parsed
    assert streamed == responses.parse(**asked, text_format=Weather).output_parsed is not None
    tools, named = [openai.pydantic_function_tool(Weather)], {"type": "function", "name": "Weather"}
    (call,) = responses.parse(**asked, tools=tools, tool_choice=named).output
    assert isinstance(call.parsed_arguments, Weather)
    with pytest.raises(openai.BadRequestError, match="max_output_tokens: "):
        responses.create(**asked, max_output_tokens=8191)


@pytest.mark.anyio
@pytest.mark.parametrize("door", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
async def test_the_agents_sdk_runs_a_tool_loop(server, door):
    import agents

    agents.set_tracing_disabled(True)
    asked_about = []

    @agents.function_tool
    def temperature(city: Literal["Oslo", "Lima"]) -> str:
        """Today's temperature."""
        asked_about.append(city)
        return "9 degrees"

    async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="acme-secret") as client:
        # Random weights need to be told to call, and then to answer rather than call for ever.
        bias = {"logit_bias": {107: 100}}  # {
        settings = agents.ModelSettings(tool_choice="temperature", extra_body=bias, max_tokens=200)
        model = getattr(agents, door)("tiny", client)
        agent = agents.Agent(
            "weather",
            tools=[temperature],
            model=model,
            model_settings=settings,
            output_type=Weather,
        )
        assert isinstance((await agents.Runner.run(agent, "Is it cold?")).final_output, Weather)
        streamed = agents.Runner.run_streamed(agent, "Is it cold?")
        events = [getattr(event, "name", None) async for event in streamed.stream_events()]
    assert ("tool_output" in events, len(asked_about)) == (True, 2)
    assert isinstance(streamed.final_output, Weather)


def test_echoed_logprobs_equal_transformers_cold_and_warm(server, tenant, tokens, tiny_model):
    create, prompts = server.openai(tenant).completions.create, [tokens(300), [5, 6, 7], [5, 8]]
    asked = {"model": "tiny", "echo": True, "logprobs": 1, "temperature": 0}
    cold, warm = (create(**asked, prompt=prompts, max_tokens=1).choices for _ in range(2))
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(tiny_model)(torch.tensor(prompts[:1])).logits
    rows = logits[0].log_softmax(1)
    expected = [*rows[range(299), prompts[0][1:]].tolist(), rows[-1].max().item()]
    for choices in cold, warm:
        scores = [choice.logprobs for choice in choices]
        assert [len(each.token_logprobs) for each in scores] == [301, 4, 3]
        assert {(each.token_logprobs[0], each.top_logprobs[0]) for each in scores} == {(None, None)}
        assert scores[0].token_logprobs[1:] == pytest.approx(expected, abs=1e-3)
        best = [max(top.values()) for top in scores[0].top_logprobs[1:]]
        assert best == pytest.approx(rows.amax(1).tolist(), abs=1e-3)
    only = create(**asked, prompt="A 鱻 swims", max_tokens=0)
    assert (only.choices[0].text, only.usage.completion_tokens) == ("A 鱻 swims", 0)
    scores = only.choices[0].logprobs
    assert "A 鱻 swims"[scores.text_offset[-1] :] == scores.tokens[-1]


def test_chat_logprobs_spell_the_content_streamed_or_not(server):
    asked = ASKED | {"max_tokens": 12, "logprobs": True, "top_logprobs": 3, "temperature": 1e-40}
    create = server.openai().chat.completions.create
    choice = create(**asked, extra_body={"top_k": 1}).choices[0]
    entries, chunks = choice.logprobs.content, create(**asked, stream=True)
    spelled = b"".join(bytes(entry.bytes) for entry in entries)
    assert spelled.decode(errors="replace") == choice.message.content
    assert all(len(e.top_logprobs) == 3 and e.top_logprobs[0].logprob == e.logprob for e in entries)
    parts = [chunk.choices[0].logprobs for chunk in chunks]
    assert [e.token for part in parts if part for e in part.content] == [e.token for e in entries]


def test_tokenize_counts_as_generating_does_and_detokenize_undoes_it(server):
    def post(route, **body):
        return server.http.post(route, json=body).json()

    found = post("/tokenize", prompt="Hello 鱻", return_token_strs=True)
    assert (found["token_strs"][0], found["max_model_len"]) == ("Hello", 8192)
    assert post("/detokenize", tokens=found["tokens"]) == {"prompt": "Hello 鱻"}
    usage = post("/v1/chat/completions", messages=CHAT, max_tokens=1)["usage"]
    assert post("/tokenize", messages=CHAT)["count"] == usage["prompt_tokens"]
    assert (
        post("/tokenize", messages=CHAT, add_generation_prompt=False)["count"]
        < usage["prompt_tokens"]
    )
    assert post("/detokenize", tokens=[-1])["error"]["param"] == "tokens"


def test_an_adapter_is_its_tenants_own_and_its_content_is_in_the_cache_key(
    server, new_tenant, tiny_model, tmp_path, tokens
):
    prompt = tokens(64)

    def expected(seed):
        model = save_tiny_adapter(tmp_path, tiny_model, seed)
        output = model.generate(torch.tensor([prompt]), max_new_tokens=4, do_sample=False)
        return output[0, 64:].tolist()

    def ask(**options):
        answer = server.handle.generate.remote(
            prompt, owner, max_tokens=4, temperature=0, **options
        )
        return answer.result()["token_ids"], answer.result()["cached_tokens"]

    first = expected(1)
    owner, other = new_tenant(adapters={"legal": str(tmp_path)}), new_tenant()
    assert ask()[0] != first
    assert [ask(model="legal"), ask(model="legal")] == [(first, 0), (first, 63)]
    second = expected(2)
    assert ask(model="legal") == (second, 0)
    assert server.handle.query.remote([prompt], owner, model="legal").result()[0]["cached_tokens"]
    listed = {name: [m.id for m in server.openai(name).models.list()] for name in (owner, other)}
    assert listed == {owner: ["tiny", "org/alias", "legal"], other: ["tiny", "org/alias"]}
    with pytest.raises(openai.NotFoundError):
        server.openai(other).completions.create(model="legal", prompt="Hi")
    route = f"/admin/tenants/{owner}/adapters"
    server.http.put(f"{route}/org/twin", json={"source": str(tmp_path)}).raise_for_status()
    assert server.http.delete(f"{route}/legal").json()["adapters"] == {"org/twin": str(tmp_path)}
    assert ask(model="org/twin") == (second, 63)
    expected(3)  # new to every gateway, so that none has yet to hear where it is
    used = server.complete_when_idle(tokens(20), owner, model="org/twin")["replica"]

    def holders():
        sent = {"json": {"model": "org/twin", "prompt": "Hi"}, "headers": {"x-tenant": owner}}
        told = (
            server.client(server.admin_key)
            .post("/v1/cache/explain", **sent)
            .raise_for_status()
            .json()
        )
        return [c["replica"] for c in told["candidates"] if not c["costs"]["cold_adapter"]]

    eventually(lambda: all(holders() == [used] for _ in range(12)))  # Each reaches one gateway.
    for _ in range(3):
        assert server.complete_when_idle(tokens(20), owner, model="org/twin")["replica"] == used
    assert next(r for r in server.replicas() if r["id"] == used)["adapters"]["loaded"]


def test_an_adapter_for_another_model_is_a_400_when_set_or_used(
    server, new_tenant, tiny_model, tmp_path
):
    save_tiny_adapter(tmp_path / "a", tiny_model)
    tenant = new_tenant(adapters={"a": str(tmp_path / "a")})
    save_tiny_adapter(tmp_path / "a", save_tiny_model(tmp_path / "wide", hidden_size=64))
    refusal = server.http.patch(
        f"/admin/tenants/{tenant}", json={"adapters": {"b": str(tmp_path / "a")}}
    )
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "adapters.b")
    with pytest.raises(openai.BadRequestError, match="for another model"):
        server.openai(tenant).completions.create(model="a", prompt="Hi")
