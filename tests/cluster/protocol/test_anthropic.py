import pytest
from anthropic.lib.streaming._messages import accumulate_event
from anthropic.types import Message

from cluster.errors import RequestError
from cluster.protocol import ChatBody, MessagesBody
from cluster.protocol.lenient import HEADER

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
ADD = {"name": "add", "description": "Adds", "input_schema": SCHEMA}
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
USER = {"role": "user", "content": "Hi"}


def asked(**fields):
    return MessagesBody.read({"messages": [USER], "max_tokens": 99} | fields)


def text(words, **more):
    return {"type": "text", "text": words} | more


def answer(model, output, reason="stop", **fields):
    """It is the same whole and as Anthropic's stream helper puts it together."""
    whole, streamed = Message.model_validate(model.answer(asked(**fields), output, reason)), None
    events, buffers = model.answer(asked(**fields, stream=True), output, reason), {}
    for event in events:
        streamed = accumulate_event(event=event, current_snapshot=streamed, json_bufs=buffers)
    assert [events[0]["type"], events[-1]["type"]] == ["message_start", "message_stop"]
    for field in "stop_reason", "stop_sequence", "usage":
        assert getattr(whole, field) == getattr(streamed, field)
    shown = [
        [b.model_dump(exclude={"id"}, exclude_none=True) for b in m.content]
        for m in (whole, streamed)
    ]
    assert shown[0] == shown[1]
    return whole


def test_thinking_text_and_calls_are_blocks_which_render_back_as_they_were_written(scripted):
    model, thinking = scripted("thinking", "added"), {"type": "enabled", "budget_tokens": 1024}
    output = f"<think>Hm.</think>I'll add.\n{CALL}\n{CALL}"
    message = answer(model, output, tools=[ADD], thinking=thinking)
    thought, words, first, second = message.content
    assert (thought.thinking, words.text, message.stop_reason) == ("Hm.", "I'll add.", "tool_use")
    assert (first.name, first.input, first.id != second.id) == ("add", {"a": 1}, True)

    results = [{"type": "tool_result", "tool_use_id": first.id, "content": [text("2")]}]
    history = [USER, {"role": "assistant", "content": message.model_dump()["content"]}]
    body = asked(messages=[*history, {"role": "user", "content": [*results, text("So?")]}])
    assert [each.role for each in body.messages] == ["user", "assistant", "tool", "user"]
    assert (body.messages[1].reasoning, body.ignored_header) == ("Hm.", {})
    prompt = model.model.tokenizer.decode(model.choice(body).engine_request.prompt)
    assert output.partition("</think>")[2] in prompt


@pytest.mark.parametrize(
    ("reason", "fields", "ending"),
    [
        ("stop", {}, ("One, two", "end_turn", None)),
        ("length", {}, ("One, two", "max_tokens", None)),
        ("stop", {"stop_sequences": ["x", ", t"]}, ("One", "stop_sequence", ", t")),
        ("stop", {"stop_sequences": ["One"]}, ("", "stop_sequence", "One")),
    ],
)
def test_it_says_why_it_ended(scripted, reason, fields, ending):
    message = answer(scripted(), "One, two", reason, **fields)
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ending


def test_a_call_that_the_limit_cut_has_what_is_whole_of_its_input(scripted):
    message = answer(scripted(), CALL.partition("1")[0], "length", tools=[ADD])
    assert (message.content[0].input, message.stop_reason) == ({}, "max_tokens")


def test_the_prompt_is_that_of_the_same_chat(scripted):
    function = {"name": "add", "description": "Adds", "parameters": SCHEMA}
    messages = [{"role": "system", "content": "Be\nbrief"}, USER | {"content": "Hi\nHi"}]
    chat = ChatBody.read({"messages": messages, "tools": [{"function": function}]})
    system = [text("x-anthropic-billing-header: cch=1f3a;"), text("Be"), text("brief")]
    body = asked(system=system, messages=[USER, USER], tools=[ADD])
    ours, theirs = (scripted().choice(each).engine_request.prompt for each in (body, chat))
    assert ours == theirs


def test_a_last_assistant_turn_is_continued(scripted):
    def prompt(content):
        body = asked(messages=[USER, {"role": "assistant", "content": content}])
        return scripted().model.tokenizer.decode(scripted().choice(body).engine_request.prompt)

    assert prompt("It is") == prompt("") + "It is"


def test_the_longest_cache_control_is_how_long_the_prompt_is_kept():
    brief, long = ({"cache_control": {"type": "ephemeral"} | ttl} for ttl in ({}, {"ttl": "1h"}))
    assert asked().keep_seconds == 0
    assert asked(**brief).keep_seconds == asked(tools=[ADD | brief]).keep_seconds == 300
    assert asked(system=[text("a", **long)], tools=[ADD | brief]).keep_seconds == 3600


def test_a_choice_of_tool_and_a_format_are_enforced(scripted):
    model, once = scripted(), {"type": "any", "disable_parallel_tool_use": True}
    assert model.allows(asked(tools=[ADD], tool_choice={"type": "any"}), f"{CALL}\n{CALL}")
    for choice in once, {"type": "tool", "name": "add"}:
        assert model.allows(asked(tools=[ADD], tool_choice=choice), CALL)
        assert not model.allows(asked(tools=[ADD], tool_choice=choice), f"{CALL}\n{CALL}")
    body = asked(output_config={"format": {"type": "json_schema", "schema": SCHEMA}})
    assert (model.allows(body, '{"a": 1}'), model.allows(body, "{}")) == (True, False)


def test_what_only_anthropic_can_do_is_left_out_and_named():
    search = {"type": "web_search_20250305", "name": "web_search"}
    body = asked(tools=[ADD, search], context_management={"edits": []}, metadata={"user_id": "a"})
    assert [tool.function.name for tool in body.tools] == ["add"]
    assert body.ignored_header[HEADER] == "tools.web_search, context_management"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user"}]}, "messages.0.content: is required"),
        ({"messages": [USER | {"content": [{"type": "audio"}]}]}, "messages.0: .*'audio'"),
        ({"messages": [USER | {"content": [7]}]}, "messages.0: is malformed"),
        ({"system": 7}, "system"),
        ({"tools": [{"name": "a"}]}, "tools.0.input_schema"),
        ({"tool_choice": {"type": "all"}}, "tool_choice.type"),
        ({"stop": ["a"]}, "use stop_sequences"),
        ({"mcp_servers": [{}]}, "mcp_servers: is not supported"),
    ],
)
def test_a_bad_request_is_refused_by_name(fields, cause):
    with pytest.raises(RequestError, match=cause):
        asked(**fields)


def test_a_history_may_have_documents_in_parts_and_any_hosted_tools_blocks():
    document = {"type": "document", "source": {"type": "content", "content": [text("a")] * 2}}
    kinds = "server_tool_use", "web_fetch_tool_result", "mcp_tool_use", "code_execution_tool_result"
    hosted = {"role": "assistant", "content": [*({"type": kind} for kind in kinds), text("b")]}
    body = asked(messages=[USER | {"content": [document]}, hosted, USER])
    assert [message.content for message in body.messages] == ["a\na", "b", "Hi"]
    assert body.ignored_header[HEADER].count("messages.content.") == 4
