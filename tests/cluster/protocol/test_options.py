"""Fields as clients and vLLM's users write them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cluster.errors import RequestError
from cluster.protocol import ChatBody, CompletionBody
from cluster.protocol.lenient import HEADER, _is_slip
from cluster.protocol.options import Queries
from cluster.requests.sharing import shared_key
from tests.cluster.protocol.conftest import EOS

USER = {"role": "user", "content": "Hi"}
MARKS = pytest.mark.parametrize("marks", ["text", "added", "special"])


def chat(**fields):
    return ChatBody.read({"messages": [USER]} | fields)


def said(model, text, reason="stop", **fields):
    choice = model.answer(chat(**fields), text, reason)["choices"][0]
    return choice["message"]["content"], choice["finish_reason"]


def tool(schema, **more):
    return {"type": "function", "function": {"name": "f", "parameters": schema} | more}


def test_unknown_fields_are_ignored_at_any_depth_and_named():
    part = {"type": "text", "text": "Hi", "weight": 1}
    body = chat(
        messages=[{"role": "user", "content": [part], "mood": "calm"}] * 2,
        tools=[tool({}, examples=[1]) | {"owner": "me"}],
        stream_options={"chunk": 1},
        response_format={"type": "text", "shape": 1},
        **{"client_metadata": {"a": 1}, "unset": None, "é\r\n,x": 1},
    )
    assert set(body.ignored_header[HEADER].split(", ")) == {
        *("client_metadata", "%C3%A9%0D%0A%2Cx", "messages.mood", "messages.content.weight"),
        *(
            "tools.owner",
            "tools.function.examples",
            "stream_options.chunk",
            "response_format.shape",
        ),
    }
    assert chat().ignored_header == {}
    assert len(chat(**{f"{n:0200}": 1 for n in range(999)}).ignored_header[HEADER]) < 4000


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"max_token": 1}, "did you mean 'max_tokens'"),
        ({"maxTokens": 1}, "did you mean 'max_tokens'"),
        ({"temprature": 1}, "did you mean 'temperature'"),
        ({"max_new_tokens": 1}, "did you mean 'max_tokens'"),
        ({"messages": [USER | {"tool_call": [1]}]}, "messages.0.tool_call: .*'tool_calls'"),
        ({"use_beam_search": True}, "use_beam_search: is not supported"),
        ({"response_format": {"type": "json_object", "schema": {"a": 1}}}, "json_schema"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "takes one of"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "can't go with"),
        ({"min_tokens": 9, "max_tokens": 8}, "min_tokens"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
    ],
)
def test_a_slip_or_a_feature_that_we_lack_is_refused(fields, cause):
    with pytest.raises(RequestError, match=cause):
        chat(**fields)


def test_the_handle_and_a_strict_gateway_refuse_any_unknown_field():
    for read in ChatBody.parse, lambda data: ChatBody.read(data, strict=True):
        with pytest.raises(RequestError, match="mood: unknown key"):
            read({"messages": [USER], "mood": 1})


@given(st.text("abc", min_size=4, max_size=6), st.text("abc", max_size=7))
def test_a_slip_is_one_edit(meant, typed):
    cuts = [(meant[:at], meant[at:]) for at in range(len(meant) + 1)]
    edits = {a + c + b[skip:] for a, b in cuts for c in ("", *"abc") for skip in (0, 1)}
    edits |= {a + b[:2][::-1] + b[2:] for a, b in cuts}
    assert _is_slip(typed, meant) == (typed in edits)


CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
CALLED = {"role": "assistant", "content": "", "tool_calls": [CALL], "reasoning": "Hm"}
RESULT = {"role": "tool", "tool_call_id": "c", "content": '{"a": 1}'}


@pytest.mark.parametrize(
    "assistant",
    [
        {"content": None, "refusal": None, "function_call": None, "audio": None, "annotations": []},
        {"content": [], "provider_specific_fields": {"refusal": None}},
        {"reasoning": None, "reasoning_content": "Hm"},
        {"reasoning": None, "thinking_blocks": [{"type": "thinking", "thinking": "Hm"}]},
        {"reasoning": None, "content": [{"type": "reasoning", "text": "Hm"}]},
        {"content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]},
        {"tool_calls": [CALL | {"index": 0, "type": None}]},
        *(
            {"tool_calls": [CALL | {"function": {"name": "f", "arguments": arguments}}]}
            for arguments in ("", " ", "null", None, {})
        ),
    ],
)
@pytest.mark.parametrize(
    "result",
    [
        {"content": {"a": 1}},
        {"content": [{"type": "input_text", "text": '{"a": 1}'}]},
        {"role": "function"},
    ],
)
def test_a_history_reaches_the_template_alike_however_a_client_sends_it(assistant, result):
    def shown(*messages):
        return [message.for_template() for message in chat(messages=list(messages)).messages]

    assert shown(CALLED | assistant, RESULT | result) == shown(CALLED, RESULT)


def test_a_tools_own_json_is_not_taken_for_a_content_part():
    (message,) = chat(messages=[RESULT | {"content": {"type": "file", "size": 1}}]).messages
    assert message.content == '{"type": "file", "size": 1}'


def test_seed_minus_one_is_no_seed(scripted):
    seeds = {scripted().choice(chat(seed=-1)).engine_request.sampling.seed for _ in range(4)}
    assert len(seeds) == 4


@MARKS
def test_a_stop_string_leaves_the_thinking_alone_unless_it_names_its_mark(scripted, marks):
    model, text = scripted("thinking", marks), "<think>A lemon?</think>A lime, a lemon."
    assert said(model, text, stop=["lemon"]) == ("A lime, a ", "stop")
    assert (
        said(model, text, stop=["lemon"], include_stop_str_in_output=True)[0] == "A lime, a lemon"
    )
    message = model.answer(chat(stop="</think>"), text)["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("A lemon?", None)


def test_a_special_token_can_be_a_stop_string_or_be_shown(scripted):
    model, text = scripted(), "One<|im_start|>two<|im_start|>user"
    assert said(model, text, "length", stop="<|im_start|>") == ("One", "stop")
    assert said(model, text, "length", stop="<|im_start|>user") == ("Onetwo", "stop")
    assert said(model, text, skip_special_tokens=False) == (text, "stop")


def test_min_tokens_puts_off_every_kind_of_stop(scripted):
    model = scripted()
    assert said(model, "a, b, c, d", stop=",", min_tokens=3) == ("a, b", "stop")
    asked = model.choice(chat(min_tokens=3, stop_token_ids=[7], priority=-2)).engine_request
    assert (set(asked.sampling.early_bans), asked.stop_ids) == ({EOS, 7},) * 2
    assert (asked.sampling.min_tokens, asked.priority) == (3, -2)
    assert model.choice(chat(stop_token_ids=[7], ignore_eos=True)).engine_request.stop_ids == {7}
    with pytest.raises(RequestError, match="stop_token_ids"):
        model.choice(chat(stop_token_ids=[10**6]))


def test_requests_that_differ_in_these_fields_share_no_result(scripted):
    def key(**fields):
        choice = scripted().choice(chat(temperature=0, **fields), result_cache=True)
        return shared_key(choice.request, [choice.engine_request])

    others = [{"min_tokens": 1}, {"skip_special_tokens": False}, {"stop_token_ids": [7]}]
    others += [{"include_stop_str_in_output": True}, {"guided_regex": "a"}, {"priority": 1}, {}]
    assert len({key(**fields) for fields in others}) == len(others)


def test_a_prompt_can_be_cut_to_its_last_tokens(scripted):
    def prompt(**fields):
        body = CompletionBody.read({"prompt": list(range(9000))} | fields)
        return scripted().choice(body).engine_request.prompt

    assert prompt(truncate_prompt_tokens=3) == [8997, 8998, 8999]
    assert len(prompt(truncate_prompt_tokens=-1, max_tokens=92)) == 8100


def test_a_refusal_for_length_has_the_words_that_clients_match_on(scripted):
    def refusal(words, **fields):
        with pytest.raises(RequestError) as caught:
            scripted().choice(chat(messages=[USER | {"content": "a " * words}], **fields))
        assert caught.value.code == "context_length_exceeded"
        assert "This model's maximum context length is 8192 tokens" in str(caught.value)
        return str(caught.value)

    assert "prompt is too long: 9031 tokens > 8192 maximum" in refusal(9000)
    assert "prompt is too long" in refusal(900_000)
    assert "exceed context limit: 5031 + 4000 > 8192" in refusal(5000, max_tokens=4000)
    asked = scripted().choice(chat(max_tokens=32_000)).engine_request
    assert len(asked.prompt) + asked.max_tokens == 8192


@pytest.mark.parametrize(
    ("fields", "allowed", "barred"),
    [
        ({"guided_choice": ['"Oslo"', "Zürich 🦩"]}, "Zürich 🦩", "Oslo"),
        ({"structured_outputs": {"regex": r"^\d{2}/[a-z]+$"}}, "12/ab", "1/ab"),
        ({"guided_grammar": 'root ::= "x" n+\nn ::= [0-9]'}, "x12", "x"),
        ({"structured_outputs": {"grammar": 'start: "x" N\nN: /[0-9]+/'}}, "x12", "x"),
        ({"guided_json": '{"type": "integer"}'}, "12", "x"),
        ({"structured_outputs": {"json_object": True}}, "{}", "12"),
    ],
)
def test_vllms_structured_outputs_are_enforced_after_the_thinking(
    scripted, fields, allowed, barred
):
    for model, before in (scripted(), ""), (scripted("thinking", "added"), "<think>Hm</think>"):
        assert model.allows(chat(**fields), before + allowed)
        assert not model.allows(chat(**fields), before + barred)


@pytest.mark.parametrize(
    "asked", [{"regex": "(a"}, {"grammar": "root ::= x"}, {"json": {"type": 1}}]
)
def test_a_bad_structured_output_is_refused_by_name(scripted, asked):
    with pytest.raises(RequestError, match=r"^structured_outputs: "):
        scripted().choice(chat(structured_outputs=asked))


def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(scripted):
    def allows(property, value, **more):
        schema = {"type": "object", "properties": {"a": property}, "required": ["a"]}
        body = chat(tools=[tool(schema, **more)], tool_choice="required")
        call = f'<tool_call>\n{{"name": "f", "arguments": {{"a": {value}}}}}\n</tool_call>'
        return scripted().allows(body, call)

    lookahead = {"type": "string", "pattern": "^(?!tmp)[a-z]{1,8}$"}
    assert allows(lookahead, '"tmp"')
    assert not allows(lookahead, "1")
    assert allows({"$ref": "#/$defs/absent"}, "1")
    assert allows({"type": "object", "required": None, "description": None}, "{}", strict=True)
    assert not allows({"const": None}, "1")
    with pytest.raises(RequestError, match=r"tools.0.function.parameters"):
        allows(lookahead, '"a"', strict=True)


def test_the_template_gets_the_effort():
    assert chat(reasoning_effort="medium").template_values["reasoning_effort"] == "medium"
    assert chat(reasoning_effort="none").template_values["enable_thinking"] is False


def test_a_cache_querys_chats_may_have_unknown_fields_as_any_chat_may():
    fields = {"prompts": ["Hi", [{"role": "user", "content": "Hi", "mood": "calm"}]]}
    body = Queries.read(fields)
    assert (len([*body.parsed()]), [*body.ignored_header.values()]) == (2, ["messages.mood"])
    with pytest.raises(RequestError, match="mood: unknown key"):
        Queries.parse(fields)
