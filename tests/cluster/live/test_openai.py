import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from transformers import AutoTokenizer

from tests.servers import eventually

CHAT = [{"role": "user", "content": "Name a bird."}]
ENDLESS = {"max_tokens": 6000, "ignore_eos": True}


def test_responses_fit_the_clients_types(server):
    client = server.openai()
    assert [model.id for model in client.models.list()] == ["tiny", "org/alias"]
    assert client.models.retrieve("org/alias").id == "org/alias"
    raw = client.completions.with_raw_response.create(model="org/alias", prompt="Once", seed=1)
    completion = Completion.model_validate_json(raw.text)
    assert (completion.model, completion.usage.completion_tokens) == ("org/alias", 16)
    assert raw.headers["x-replica"] in {replica["id"] for replica in server.replicas()}
    raw = client.chat.completions.with_raw_response.create(
        model="tiny", messages=CHAT, max_completion_tokens=3
    )
    assert ChatCompletion.model_validate_json(raw.text).choices[0].finish_reason == "length"


def test_a_stream_joins_to_the_unstreamed_text_for_every_choice(server):
    client = server.openai()
    asked = {"model": "tiny", "messages": CHAT, "max_tokens": 40, "seed": 5, "n": 3}
    whole = client.chat.completions.create(**asked)
    with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
        for event in stream:
            if event.type == "chunk":
                ChatCompletionChunk.model_validate(event.chunk.to_dict())
        streamed = stream.current_completion_snapshot
    texts = [choice.message.content for choice in whole.choices]
    assert [choice.message.content for choice in streamed.choices] == texts
    assert len(set(texts)) == 3
    assert (
        streamed.usage.total_tokens == whole.usage.total_tokens == whole.usage.prompt_tokens + 120
    )


def test_a_chat_is_the_templates_tokens(server, tiny_model):
    ids = AutoTokenizer.from_pretrained(tiny_model).apply_chat_template(
        CHAT, add_generation_prompt=True, return_dict=False
    )
    chat = server.openai().chat.completions.create(
        model="tiny", messages=CHAT, max_tokens=4, temperature=0
    )
    assert chat.usage.prompt_tokens == len(ids)
    assert chat.choices[0].message.content == server.complete(ids)["text"]


def test_text_gets_autotokenizers_ids(server, tiny_model):
    ids = AutoTokenizer.from_pretrained(tiny_model).encode("x   1")
    assert server.complete("x   1")["text"] == server.complete(ids)["text"]


def test_a_batch_of_prompts_gives_their_choices_in_order(server):
    batch = server.complete([[5, 6, 7], [5, 8]], n=2)
    alone = [server.complete(prompt)["text"] for prompt in ([5, 6, 7], [5, 8])]
    assert [choice["text"] for choice in batch["choices"]] == [alone[0]] * 2 + [alone[1]] * 2
    assert batch["usage"]["prompt_tokens"] == 5


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_ends_the_text_and_the_work(server, stream):
    text = server.complete("Go", max_tokens=20)["text"]
    stop = text[30:36]
    response = server.openai().completions.create(
        model="tiny", prompt="Go", max_tokens=6000, temperature=0, stop=stop, stream=stream
    )
    choices = [chunk.choices[0] for chunk in response] if stream else response.choices
    assert "".join(choice.text for choice in choices) == text[: text.index(stop)]
    assert choices[-1].finish_reason == "stop"


def test_the_end_of_sequence_token_stops_unless_ignored(server):
    forced = {"logit_bias": {"2": 100}}
    stopped = server.complete("Go", **forced)
    assert (stopped["text"], stopped["choices"][0]["finish_reason"]) == ("", "stop")
    assert server.complete("Go", ignore_eos=True, **forced)["usage"]["completion_tokens"] == 4


def test_a_vanishing_temperature_or_one_candidate_is_greedy(server):
    greedy = server.complete("Go")["text"]
    assert server.complete("Go", temperature=1e-40)["text"] == greedy
    for narrow in {"top_k": 1}, {"top_p": 0}, {"min_p": 1}:
        assert server.complete("Go", temperature=2, **narrow)["text"] == greedy


def test_a_seeded_request_draws_the_same_alone_and_among_unseeded_ones(server, tokens):
    prompts = [tokens(50) for _ in range(12)]

    def sample(prompt, seed):
        return server.complete(prompt, max_tokens=80, temperature=1, seed=seed)["text"]

    with ThreadPoolExecutor(12) as threads:
        together = list(threads.map(sample, prompts, [None, 7] * 6))
    assert together[1::2] == [sample(prompt, 7) for prompt in prompts[1::2]]


def test_output_that_outgrows_the_pool_ends_with_length(server, tokens):
    result = server.complete(tokens(6390), max_tokens=500, ignore_eos=True)
    assert (result["choices"][0]["finish_reason"], result["usage"]["total_tokens"]) == (
        "length",
        6401,
    )


BAD_COMPLETIONS = [
    ({"prompt": [5, -1]}, "prompt"),
    ({"prompt": [49152]}, "prompt"),
    ({"prompt": [2**70]}, "prompt"),
    ({"prompt": [5] * 9000}, "prompt"),
    ({"prompt": [5] * 7000}, "prompt"),  # fits the model, but not the pool
    ({"prompt": "x" * 10**6}, "prompt"),
    ({"prompt": ""}, "prompt"),
    ({"prompt": []}, "prompt"),
    ({"prompt": None}, "prompt"),
    ({"prompt": [1.5]}, "prompt"),
    ({"prompt": "\ud800"}, "prompt"),
    ({"logit_bias": {"49152": 1}}, "logit_bias"),
    ({"logit_bias": {"a": 1}}, "logit_bias"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"prompt": [5, 6], "max_tokens": 8191}, "max_tokens"),
    ({"max_tokens": True}, "max_tokens"),
    ({"temperature": float("nan")}, "temperature"),
    ({"top_p": 2}, "top_p"),
    ({"n": 10**6}, "n"),
    ({"stop": [""]}, "stop"),
    ({"stop": ["a"] * 33}, "stop"),
    ({"stop": "a" * 257}, "stop"),
    ({"cache_salt": "\ud800"}, "cache_salt"),
    ({"best_of": 3}, "best_of"),
    ({"suffix": "end"}, "suffix"),
    ({"temprature": 1}, "temprature"),
]
BAD_CHATS = [
    ({"messages": 7}, "messages"),
    ({"messages": []}, "messages"),
    ({"messages": CHAT * 10_001}, "messages"),
    ({"messages": [{"role": "wizard", "content": "hi"}]}, "messages"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages"),
    ({"messages": [{"role": "user", "contnet": "hi"}]}, "messages"),
    ({"messages": [{"role": "user", "content": None}]}, "messages"),
    ({"messages": [{"role": "user", "content": "x " * 7000}]}, "messages"),
    ({"audio": {"voice": "alloy"}}, "audio"),
]


def test_bad_input_is_a_400_that_names_the_field_and_disturbs_no_stream(server):
    client = server.openai()
    asked = {"model": "tiny", "prompt": "Go", "max_tokens": 600, "temperature": 0}
    stream = client.completions.create(**asked, stream=True)
    for route, base, cases in [
        ("/v1/completions", {"prompt": "Go"}, BAD_COMPLETIONS),
        ("/v1/chat/completions", {"messages": CHAT}, BAD_CHATS),
    ]:
        for fields, name in cases:
            body, headers = json.dumps(base | fields), {"content-type": "application/json"}
            response = server.http.post(route, content=body, headers=headers)
            assert response.status_code == 400, name
            error = response.json()["error"]
            assert error["param"].split(".")[0] == name
            assert error["message"].startswith(name)
    text = "".join(chunk.choices[0].text for chunk in stream)
    assert text == client.completions.create(**asked).choices[0].text


def test_fields_that_change_nothing_are_accepted(server):
    harmless = {"user": "u", "best_of": 1, "echo": False, "logprobs": None, "stop": None}
    assert server.complete("Go", **harmless)["text"] == server.complete("Go")["text"]


@pytest.mark.parametrize(
    ("body", "status"),
    [(b"{", 400), (b"[]", 400), (b"", 400), (b"\xff{", 400), (b"[" * 10**5, 400)],
    ids=["cut", "list", "empty", "bytes", "nested"],
)
def test_a_body_that_is_not_a_json_object_gets_the_envelope(server, body, status):
    headers = {"content-type": "application/json"}
    response = server.http.post("/v1/completions", content=body, headers=headers)
    assert (response.status_code, "body" in response.json()["error"]["message"]) == (status, True)


@pytest.mark.parametrize("chunked", [False, True])
def test_an_oversized_body_is_refused(server, chunked):
    parts = [b" " * 2**20] * 17
    response = server.http.post(
        "/v1/completions", content=iter(parts) if chunked else b"".join(parts)
    )
    assert (response.status_code, response.json()["error"]["param"]) == (413, "body")


def test_an_unknown_model_or_route_is_a_404_in_the_envelope(server):
    with pytest.raises(openai.NotFoundError) as caught:
        server.openai().completions.create(model="gpt-9", prompt="Go", stream=True)
    assert caught.value.code == "model_not_found"
    assert "/v1/nothing" in server.http.get("/v1/nothing").json()["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_stops_the_work_at_any_stage(server, tenant, tokens, stream):
    """Only one of these fits a replica at a time: some decode, some prefill, the rest queue."""
    body = {"max_tokens": 2000, "ignore_eos": True, "stream": stream}
    sockets = [server.send(body | {"prompt": tokens(4000)}, tenant) for _ in range(6)]
    eventually(lambda: server.work()["waiting"] >= 2)
    for connection in sockets:
        connection.close()
    eventually(lambda: not any(server.work().values()))
    assert server.cached_blocks(tenant) <= 2 * 300, "none of them ran to its end, at 375 blocks"


def test_concurrent_requests_share_a_batch(server):
    sockets = [server.send({"prompt": f"Question {n}", **ENDLESS}) for n in range(32)]
    eventually(lambda: server.work()["running"] == 32)
    for connection in sockets:
        connection.close()


def test_cancelled_requests_leave_no_recorded_load(server):
    body = {"prompt": "Go", "stream": True, **ENDLESS}
    staying = [server.send(body) for _ in range(3)]
    leaving = [server.send(body) for _ in range(100)]
    eventually(lambda: server.work()["running"] + server.work()["waiting"] == 103)
    for connection in leaving:
        connection.close()
    eventually(lambda: server.recorded_load() == server.work()["running"] == 3)
    for connection in staying:
        connection.close()
