"""Rewrites of a chat, each for templates that can't take something that clients send.

None changes the messages that it is given, and each keeps the start of a growing chat as it was.
"""

from collections.abc import Callable, Iterator
from hashlib import sha256
from itertools import count, groupby, pairwise, takewhile
from typing import Any

from cluster.text.formats.spelling import SHORT_ID, CallFormat, as_json, as_text
from cluster.validation import Json

Messages = list[Json]
Rewrite = Callable[[Messages], Messages]
THOUGHT = "reasoning_content"
_FILLER = "..."  # Some templates refuse an empty turn.


def thought_as(key: str) -> Rewrite:
    return lambda messages: [m | {key: m[THOUGHT]} if m.get(THOUGHT) else m for m in messages]


def thought_as_part(messages: Messages) -> Messages:
    def parts(message: Json) -> Json:
        text = [{"type": "text", "text": message["content"]}] if message["content"] else []
        return message | {"content": [{"type": "thinking", "thinking": message[THOUGHT]}, *text]}

    return [parts(m) if m.get(THOUGHT) and m["role"] == "assistant" else m for m in messages]


def text_as_thought(messages: Messages) -> Messages:
    """Of a turn that has thinking, text and calls."""
    return [
        m | {THOUGHT: _joined(m[THOUGHT], m["content"]), "content": ""}
        if m.get(THOUGHT) and m.get("tool_calls")
        else m
        for m in messages
    ]


def null_content(messages: Messages) -> Messages:
    return [m | {"content": m["content"] or None} if m.get("tool_calls") else m for m in messages]


def arguments_as_text(messages: Messages) -> Messages:
    return _with_arguments(messages, as_text)


def arguments_as_objects(messages: Messages) -> Messages:
    """Also those that were cut short, or were never an object."""
    return _with_arguments(messages, lambda a: a if isinstance(a, dict) else {"arguments": a})


def calls_in_content(format: CallFormat, *, only_after_text: bool = False) -> Rewrite:
    def written(message: Json) -> Json:
        text = message["content"]
        if not message.get("tool_calls") or (only_after_text and not text):
            return message
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        return rest | {
            "content": (text and text + format.gap) + format.write(message["tool_calls"])
        }

    return lambda messages: list(map(written, messages))


def one_call_a_turn(messages: Messages) -> Messages:
    """Each is followed by its own result."""
    answers = {id(call): at for at, call in _answered(messages)}
    moved, rewritten = set[int](), []
    for at, message in enumerate(messages):
        if len(calls := message.get("tool_calls", ())) < 2:
            rewritten += [] if at in moved else [message]
            continue
        for number, call in enumerate(calls):
            turn = {"role": "assistant", "content": ""} if number else message
            rewritten.append(turn | {"tool_calls": [call]})
            if (answer := answers.get(id(call))) is not None:
                moved.add(answer)
                rewritten.append(messages[answer])
    return rewritten


def named_results(messages: Messages) -> Messages:
    names = {at: {"name": call["function"]["name"]} for at, call in _answered(messages)}
    return [names.get(at, {}) | message for at, message in enumerate(messages)]


def results_as_user(messages: Messages) -> Messages:
    return [_told(m) if m["role"] == "tool" else m for m in messages]


def stray_results_as_user(messages: Messages) -> Messages:
    """Those whose calls a client has trimmed from the history."""
    answers = dict(_answered(messages))
    stray = {at for at, m in enumerate(messages) if m["role"] == "tool" and at not in answers}
    return [_told(m) if at in stray else m for at, m in enumerate(messages)]


def with_ids(messages: Messages) -> Messages:
    numbers = count()
    messages = _with_calls(messages, lambda call: {"id": f"call{next(numbers):05}"} | call)
    ids = {at: {"tool_call_id": call["id"]} for at, call in _answered(messages)}
    return [ids.get(at, {}) | message for at, message in enumerate(messages)]


def short_ids(messages: Messages) -> Messages:
    def shortened(holder: Json, key: str) -> Json:
        if key not in holder or SHORT_ID.fullmatch(holder[key]):
            return holder
        return holder | {key: sha256(holder[key].encode()).hexdigest()[:9]}

    calls = _with_calls(messages, lambda call: shortened(call, "id"))
    return [shortened(message, "tool_call_id") for message in calls]


def merged_turns(messages: Messages) -> Messages:
    """Neighbours of one role become one."""
    merged = []
    for role, group in groupby(messages, lambda message: message["role"]):
        run = list(group)
        if role not in ("user", "assistant") or len(run) == 1:
            merged += run
            continue
        turn = {key: value for message in run for key, value in message.items()}
        if calls := [call for message in run for call in message.get("tool_calls", ())]:
            turn["tool_calls"] = calls
        merged.append(turn | {"content": _joined(*(message["content"] for message in run))})
    return merged


def user_first(messages: Messages) -> Messages:
    start = _systems(messages)
    missing = [m["role"] for m in messages[start : start + 1]] == ["assistant"]
    return [*messages[:start], *[_turn("user")] * missing, *messages[start:]]


def some_user(messages: Messages) -> Messages:
    start, missing = _systems(messages), all(m["role"] != "user" for m in messages)
    return [*messages[:start], *[_turn("user")] * missing, *messages[start:]]


def no_empty_turns(messages: Messages) -> Messages:
    return [
        m | _turn("assistant")
        if m["role"] == "assistant" and not (m["content"] or m.get("tool_calls"))
        else m
        for m in messages
    ]


def answered_results(messages: Messages) -> Messages:
    """The assistant speaks between a result and the user."""
    rewritten = messages[:1]
    for earlier, message in pairwise(messages):
        abrupt = (earlier["role"], message["role"]) == ("tool", "user")
        rewritten += [_turn("assistant"), message] if abrupt else [message]
    return rewritten


def system_as_user(messages: Messages) -> Messages:
    return merged_turns([m | {"role": "user"} if m["role"] == "system" else m for m in messages])


def late_system_as_user(messages: Messages) -> Messages:
    """In its place: moving it to the start would lose all that is cached."""
    start = _systems(messages)
    late = (m | {"role": "user"} if m["role"] == "system" else m for m in messages[start:])
    return [*messages[:start], *late]


def one_system(messages: Messages) -> Messages:
    if (start := _systems(messages)) < 2:
        return messages
    return [_turn("system", _joined(*(m["content"] for m in messages[:start]))), *messages[start:]]


def with_tools(messages: Messages, tools: list[Json], format: CallFormat) -> Messages:
    """For a template that has no place for tools: they end the system message."""
    example = {"name": "tool_name", "arguments": {"parameter": "value"}}
    text = _joined(
        "## Tools\nYou have access to the following tools:",
        *(
            f"### {tool['name']}\nDescription: {tool.get('description', '')}\n\n"
            f"Parameters: {as_json(tool.get('parameters', {}))}"
            for tool in (each["function"] for each in tools)
        ),
        "To call a tool, use exactly this format:\n"
        + format.write([{"id": "a1b2c3d4e", "function": example}]),
    )
    start = _systems(messages)
    return one_system([*messages[:start], _turn("system", text), *messages[start:]])


def with_description(function: Json) -> Json:
    return function | {"description": function.get("description", "")}


def with_parameters(function: Json) -> Json:
    return function | {
        "parameters": function.get("parameters", {"type": "object", "properties": {}})
    }


def with_described_parameters(function: Json) -> Json:
    if not (given := function.get("parameters", {}).get("properties")):
        return function
    described = {name: with_description(schema) for name, schema in given.items()}
    return function | {"parameters": function["parameters"] | {"properties": described}}


def _answered(messages: Messages) -> Iterator[tuple[int, Json]]:
    """Each result's place, and its call: the one with its id, or else the first that is open."""
    waiting: dict[object, Json] = {}
    for at, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            waiting = {}
            for number, call in enumerate(calls):
                key = call.get("id", number)
                waiting[number if key in waiting else key] = call
        elif message["role"] == "tool" and waiting:
            given = message.get("tool_call_id")
            yield at, waiting.pop(given if given in waiting else next(iter(waiting)))


def _with_calls(messages: Messages, change: Callable[[Json], Json]) -> Messages:
    return [
        m | {"tool_calls": list(map(change, m["tool_calls"]))} if m.get("tool_calls") else m
        for m in messages
    ]


def _with_arguments(messages: Messages, change: Callable[[Any], Any]) -> Messages:
    def changed(call: Json) -> Json:
        function = call["function"]
        return call | {"function": function | {"arguments": change(function["arguments"])}}

    return _with_calls(messages, changed)


def _systems(messages: Messages) -> int:
    return len(list(takewhile(lambda message: message["role"] == "system", messages)))


def _told(result: Json) -> Json:
    return _turn("user", f"<tool_response>\n{result['content']}\n</tool_response>")


def _turn(role: str, content: str = _FILLER) -> Json:
    return {"role": role, "content": content}


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
