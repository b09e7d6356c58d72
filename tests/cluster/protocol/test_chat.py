from itertools import count

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from cluster.config import Settings
from cluster.errors import RequestError
from cluster.protocol import ChatBody

INTEGER = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
ADD = {"type": "function", "function": {"name": "add", "parameters": INTEGER}}
STRICT = {"type": "function", "function": ADD["function"] | {"strict": True}}
NOW = {"type": "function", "function": {"name": "now"}}
NAMED = {"type": "function", "function": {"name": "add"}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "n", "schema": INTEGER}}
MARKS = pytest.mark.parametrize("marks", ["text", "added", "special"])


def chat(**fields):
    return ChatBody.parse({"messages": [{"role": "user", "content": "Hi"}]} | fields)


def call(name="add", arguments='{"a": 1}'):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def both_ways(model, text, reason="stop", **fields):
    """The choice, unstreamed and as OpenAI's stream helper puts it together."""
    whole = ChatCompletion.model_validate(model.answer(chat(**fields), text, reason))
    state = ChatCompletionStreamState()
    for chunk in model.answer(chat(**fields, stream=True), text, reason):
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk))
    return whole.choices[0], state.current_completion_snapshot.choices[0]


@MARKS
def test_thinking_text_and_two_calls_come_apart(scripted, marks):
    text = f"<think>Hm.</think>\n\nI'll ask.\n{call()}\n{call('now', '{}')}"
    for choice in both_ways(scripted("thinking", marks), text, tools=[ADD, NOW]):
        said, calls = choice.message, choice.message.tool_calls
        assert (said.reasoning, said.content) == ("Hm.", "I'll ask.")
        functions = [(each.function.name, each.function.arguments) for each in calls]
        assert functions == [("add", '{"a": 1}'), ("now", "{}")]
        assert (len({each.id for each in calls}), choice.finish_reason) == (2, "tool_calls")
    assert [each.index for each in calls] == [0, 1]


def test_arguments_cut_by_the_limit_end_with_length(scripted):
    for choice in both_ways(scripted(), call().partition("1")[0], "length", tools=[ADD]):
        (cut,) = choice.message.tool_calls
        assert (cut.function.arguments, choice.finish_reason) == ('{"a": ', "length")
        assert not choice.message.content


def test_llamas_calls_are_parsed_and_enforced(scripted):
    model, text = scripted("llama"), '{"name": "add", "parameters": {"a": 1}}'
    for choice in both_ways(model, f"{text}; {text}", tools=[ADD]):
        assert [each.function.arguments for each in choice.message.tool_calls] == ['{"a": 1}'] * 2
    assert model.allows(chat(tools=[ADD], tool_choice="required"), f"{text}; {text}")
    assert not model.allows(chat(tools=[ADD], tool_choice="required"), "Hello")
    assert model.allows(chat(tools=[STRICT]), "Hello")
    assert not model.allows(chat(tools=[STRICT]), text.replace("1", "true"))


@MARKS
@pytest.mark.parametrize(
    ("fields", "allowed", "barred"),
    [
        (
            {"tool_choice": "required"},
            [call(), f"{call()}\n{call('now', '{}')}"],
            ["Hi", call("x")],
        ),
        ({"tool_choice": NAMED}, [call()], [call("now", "{}"), f"{call()}\n{call()}"]),
        ({"parallel_tool_calls": False}, ["Hi", f"Hi {call()}"], [f"{call()}\n{call()}"]),
        ({"tools": [STRICT]}, ["a < b", f"Hi {call()}\n{call()} Bye"], [call(arguments="{}")]),
        ({"response_format": FORMAT}, ['{"a": 1}', call()], ["Hi", "{}"]),
        ({"response_format": FORMAT, "tool_choice": "none"}, ['{"a": 1}'], [call()]),
    ],
)
def test_the_grammar_follows_the_tool_choice(scripted, marks, fields, allowed, barred):
    model, body = scripted("hermes", marks), chat(**{"tools": [ADD, NOW]} | fields)
    assert [text for text in allowed + barred if model.allows(body, text)] == allowed


@MARKS
@pytest.mark.parametrize(
    ("values", "allowed"),
    [({}, [0, 1]), ({"opened": True}, [1, 2]), ({"enable_thinking": False}, [0])],
)
def test_a_grammar_starts_after_the_thinking(scripted, marks, values, allowed):
    texts = ['{"a": 1}', '<think>{ hm\n</think>\n\n{"a": 1}', 'hm</think>{"a": 1}']
    texts += ["<think>hm</think>Hi", '<think></think>Hi</think>{"a": 1}']
    if marks != "text" and values.get("opened"):
        allowed = [2]  # Its own token can't open the thinking twice.
    model, body = (
        scripted("thinking", marks),
        chat(response_format=FORMAT, chat_template_kwargs=values),
    )
    assert [n for n, text in enumerate(texts) if model.allows(body, text)] == allowed


def test_the_shipped_template_writes_a_plain_chat_as_the_models_own_does(scripted):
    turns = [{"role": role, "content": f" {role}\n"} for role in ("system", "user", "assistant")]
    for messages in turns, turns[1:], turns[1:2] + turns:
        own, ours = (scripted(n).choice(chat(messages=messages)) for n in ("own", "hermes"))
        assert own.engine_request.prompt == ours.engine_request.prompt


def test_a_reply_sent_back_is_spelled_as_it_was_generated(scripted):
    model, text = scripted(), f"Wait.\n{call()}\n{call()}"
    first = chat(tools=[ADD])
    reply = ChatCompletion.model_validate(model.answer(first, text)).choices[0].message
    results = [{"role": "tool", "tool_call_id": c.id, "content": "2"} for c in reply.tool_calls]
    messages = [{"role": "user", "content": "Hi"}, reply.model_dump(), *results]
    spelled = [
        model.model.tokenizer.decode(model.choice(body).engine_request.prompt)
        for body in (first, chat(tools=[ADD], messages=messages))
    ]
    assert spelled[1].startswith(f"{spelled[0]}{text}<|im_end|>")
    assert spelled[1].count("<tool_response>\n2\n</tool_response>") == 2


def schema(body):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": body}}}


def nest(depth):
    return {"type": "array", "items": nest(depth - 1)} if depth else {}


def chain(name, length):
    following = ({"$ref": f"#/$defs/{name}{(n + 1) % length}"} for n in range(length))
    return {f"{name}{n}": {"properties": {"a": link}} for n, link in enumerate(following)}


BOTH = [{"$ref": "#/$defs/d0"}, {"$ref": "#/$defs/e0"}]
BOMB = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)} | {"d40": {}}


@pytest.mark.parametrize(
    ("template", "fields", "cause"),
    [
        ("own", {"tools": [ADD]}, "tools: the chat template leaves them out"),
        ("other", {"tools": [ADD]}, "tool_choice: .*configure tool_format"),
        ("hermes", {"tool_choice": "required"}, "tool_choice: needs tools"),
        ("hermes", {"tools": [NOW], "tool_choice": NAMED}, "tool_choice: 'add' is not among"),
        ("hermes", {"tools": [ADD], "tool_choice": 7}, "tool_choice: should be"),
        ("hermes", {"tools": [ADD, ADD]}, "tools: two are named"),
        ("hermes", {"tools": [{"type": "custom", "custom": {}}]}, "only functions"),
        ("hermes", {"tools": [{"function": {"name": 'a"b'}}]}, "tools.0.function.name"),
        ("hermes", {"tools": [{"function": {"name": "a", "parameters": {"type": 1}}}]}, "valid"),
        ("hermes", schema({"type": "strang"}), "response_format: is not a valid JSON schema"),
        ("hermes", schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
        ("hermes", schema({"not": {"const": 1}, "x-guidance": {"lenient": True}}), "enforced"),
        ("hermes", schema({"$ref": "#/$defs/absent"}), "enforced"),
        ("hermes", schema({"type": "integer", "minimum": 2, "maximum": 1}), "enforced"),
        ("hermes", schema({"enum": ["x" * 99] * 2000}), "schema: is too large"),
        ("hermes", schema({"type": "array", "minItems": 10**9}), None),
        ("hermes", schema({"$defs": BOMB, "$ref": "#/$defs/d0"}), None),
        ("hermes", schema({"$defs": chain("d", 1600), "$ref": "#/$defs/d0"}), "too large"),
        ("hermes", schema({"$defs": chain("d", 290), "$ref": "#/$defs/d0"}), None),
        ("hermes", schema({"$defs": chain("d", 127) | chain("e", 131), "allOf": BOTH}), None),
        ("hermes", schema({"type": [{"a": n} for n in range(9000)]}), "not a valid"),
        ("hermes", schema({"type": "nope"}) | {"tools": [ADD], "tool_choice": "required"}, "nope"),
        ("hermes", schema(nest(200)), "response_format"),
        ("hermes", schema({"$ref": "#"}), None),
        ("hermes", {"response_format": {"type": "json_schema"}}, "json_schema"),
        ("hermes", {"response_format": FORMAT, "ignore_eos": True}, "ignore_eos"),
        ("hermes", {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template"),
        ("hermes", {"top_logprobs": 2}, "top_logprobs: needs logprobs"),
        ("hermes", {"echo": True}, "echo"),
        ("hermes", {"reasoning_effort": "heroic"}, "reasoning_effort"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(scripted, template, fields, cause):
    if not cause:  # Extreme, but legal: either answer will do, if it comes.
        try:
            assert scripted(template).choice(chat(**fields)).engine_request.grammar
        except RequestError as error:
            assert error.param == "response_format"
        return
    with pytest.raises(RequestError, match=cause):
        scripted(template).choice(chat(**fields))


def test_a_template_is_text_a_file_as_people_save_it_or_a_shipped_one(tmp_path):
    (tmp_path / "t.jinja").write_bytes(b"\xef\xbb\xbf{{ 1 }}\r\nx")
    assert (
        Settings.parse({"chat_template": str(tmp_path / "t.jinja")}).chat_template == "{{ 1 }}\nx"
    )
    assert "<tools>" in Settings.parse({"chat_template": "chatml-tools.jinja"}).chat_template
    for template, cause in ("absent.jinja", "absent.jinja"), ("\n{% if %}", "line 2"):
        with pytest.raises(RequestError, match=f"chat_template: .*{cause}"):
            Settings.parse({"chat_template": template})


def test_a_tokens_bytes_are_its_own_even_inside_a_character(scripted):
    model, text = scripted(), " naïve 鱻🦩"
    assert b"".join(map(model.model.tokenizer.bytes_of, model.tokens(text))) == text.encode()


def test_a_grammar_that_is_too_slow_gives_up(scripted, monkeypatch):
    model = scripted()
    matcher = model.grammars.matcher(
        model.choice(chat(response_format=FORMAT)).engine_request.grammar
    )
    monkeypatch.setattr("actors.worker.grammar.time.thread_time", count(step=0.2).__next__)
    assert [(matcher.allowed([]), matcher.error)[1] for _ in range(2)] == ["", "too slow"]


def test_a_templates_refusal_quotes_a_special_token_as_it_was_written(scripted):
    model = scripted("{{ raise_exception('no ' + messages[-1].content) }}")
    with pytest.raises(RequestError, match=r"messages: .*no a<\|im_end\|>$"):
        model.choice(ChatBody.read({"messages": [{"role": "user", "content": "a<|im_end|>"}]}))
