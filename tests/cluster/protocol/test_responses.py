import pytest
from openai import omit
from openai.lib.streaming.responses import ResponseStreamState
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from cluster.errors import RequestError
from cluster.protocol import ChatBody, ResponsesBody
from cluster.protocol.responses.output import Items

TOOL = {"type": "function", "name": "add", "parameters": {"type": "object"}, "strict": False}
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
TEXT = f"<think>Hm.</think>Wait.\n{CALL}\n{CALL}"


def body(**fields):
    return ResponsesBody.parse({"input": "Hi", "tools": [TOOL]} | fields)


def test_a_stream_is_valid_and_adds_up_to_the_whole_response(scripted):
    model, adapter = scripted("thinking"), TypeAdapter(ResponseStreamEvent)
    whole = Response.model_validate(model.answer(body(), TEXT))
    events = [adapter.validate_python(event) for event in model.answer(body(stream=True), TEXT)]
    state = ResponseStreamState(input_tools=omit, text_format=omit)
    snapshots = [
        getattr(e, "snapshot", None) for event in events for e in state.handle_event(event)
    ]
    assert {"Wait.", '{"a": 1}'} <= set(snapshots)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    for response in whole, events[-1].response:
        thought, message, *calls = response.output
        assert (thought.content[0].text, response.output_text) == ("Hm.", "Wait.")
        assert [(call.name, call.arguments) for call in calls] == [("add", '{"a": 1}')] * 2
        assert len({item.id for item in response.output}) == 4
        assert message.status == response.status == "completed"
        assert 0 < response.usage.output_tokens_details.reasoning_tokens < 10


def test_a_response_cut_by_the_limit_is_incomplete(scripted):
    response = Response.model_validate(scripted().answer(body(), "Once", "length"))
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )


def test_output_sent_back_as_input_is_the_same_prompt_as_in_a_chat(scripted):
    model = scripted("thinking")
    output = Response.model_validate(model.answer(body(), TEXT)).model_dump()["output"]
    results = [{"type": "function_call_output", "call_id": n, "output": "2"} for n in "ab"]
    question = {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}
    asked = body(input=[question, *output, *results], instructions="Be brief.")
    calls = [{"function": {"name": "add", "arguments": '{"a": 1}'}}] * 2
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Wait.", "reasoning": "Hm.", "tool_calls": calls},
        *[{"role": "tool", "content": "2"}] * 2,
    ]
    function = {"name": "add", "parameters": {"type": "object"}}
    chat = ChatBody.parse({"messages": messages, "tools": [{"function": function}]})
    assert model.choice(asked).engine_request.prompt == model.choice(chat).engine_request.prompt


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input.0.*input_image",
        ),
        ({"input": [{"type": "function_call"}]}, "input.0.name: is required"),
        ({"input": [{"type": "computer_call"}]}, "computer_call"),
        ({"input": [{"role": "user", "content": [7]}]}, "input.0: is malformed"),
        ({"input": 7}, "input"),
        ({"tools": [{"type": "custom"}]}, "only functions"),
        ({"max_tokens": 5}, "use max_output_tokens"),
        ({"n": 2}, "n: is not a field"),
        ({"truncation": "auto"}, "truncation"),
        ({"conversation": "c"}, "conversation: is not supported"),
        ({"reasoning": {"effort": "heroic"}}, "reasoning.effort"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(fields, cause):
    with pytest.raises(RequestError, match=cause):
        body(**fields)


def test_a_namespaces_functions_can_be_called_and_a_hosted_tool_is_left_out(scripted):
    def function(name):
        return {"type": "function", "name": name, "parameters": {"type": "object"}}

    space = {"type": "namespace", "name": "files", "tools": [function("read"), function("find")]}
    fields = {"tools": [space, function("find"), {"type": "web_search"}], "client_metadata": {}}
    fields |= {"input": "Go", "reasoning": {"effort": "medium", "summary": "auto"}}
    model, body = scripted(), ResponsesBody.read(fields)
    assert body.ignored_header == {"x-ignored-fields": "tools.web_search, client_metadata"}
    output = "\n".join(
        f'<tool_call>\n{{"name": "{name}", "arguments": {{}}}}\n</tool_call>'
        for name in ("read", "files.find", "find")
    )
    calls = model.answer(body, output)["output"]
    named = [(call.get("namespace"), call["name"]) for call in calls]
    assert named == [("files", "read"), ("files", "find"), (None, "find")]
    prompt = model.choice(ResponsesBody.read(fields | {"input": calls})).engine_request.prompt
    assert output in model.model.tokenizer.decode(prompt)


def test_a_delta_may_end_a_call_and_go_on_to_think():
    items, delta = Items("id", {}), {"text": "", "finish_reason": None}
    begun = {"id": "1", "function": {"name": "f", "arguments": "{"}}
    list(items.add(delta | {"tool_calls": [begun]}))
    list(items.add(delta | {"tool_calls": [{"function": {"arguments": "}"}}], "reasoning": "Hm"}))
    assert (items.output[0]["arguments"], items.output[1]["type"]) == ("{}", "reasoning")
