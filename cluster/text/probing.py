"""Learns what a chat template needs and how its model calls tools, by trying small chats on it."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from cluster.text import history
from cluster.text.formats import FORMATS, HERMES
from cluster.text.formats.calls import CallParser
from cluster.text.formats.spelling import CallFormat
from cluster.text.history import THOUGHT, Messages, Rewrite
from cluster.validation import Json

Render = Callable[[Messages], str]  # gives nothing if the template raises

_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "-"}}}
FUNCTION = {"name": "probed_tool", "description": "-", "parameters": _PARAMETERS}
# A chat renders well if the prompt has each of its words that begin with "probed_".
USER = {"role": "user", "content": "probed_user"}
_AGAIN = {"role": "user", "content": "probed_again"}
_SYSTEM = {"role": "system", "content": "probed_system"}
_NOTE = {"role": "system", "content": "probed_note"}
_ANSWER = {"role": "assistant", "content": "probed_answer"}
_ARGUMENTS = {"probed_key": "probed_value"}


def _exchange(*ids: str | None, arguments: Any = _ARGUMENTS, **fields: str) -> Messages:
    """A question, a turn with a call for each id, and their results."""
    calls, results = [], []
    for number, id in enumerate(ids or ["123456789"]):
        function = {"name": f"probed_call{number}", "arguments": arguments}
        calls.append({"type": "function", "function": function} | ({"id": id} if id else {}))
        results.append({"role": "tool", "content": "?"} | ({"tool_call_id": id} if id else {}))
    return [USER, {"role": "assistant", "content": "", "tool_calls": calls} | fields, *results]


def _forms(chat: Messages) -> list[Messages]:
    """A chat that ends with a call's result, and without it: either may be what is refused."""
    return [chat, chat[:-1]]


_NATIVE_CALLS: list[list[Rewrite]] = [
    [history.arguments_as_text],
    [history.null_content],
    [history.arguments_as_text, history.null_content],
]


def _trials(format: CallFormat) -> Iterable[tuple[list[Messages], list[list[Rewrite]]]]:
    """Chats, and the remedies to try in turn if none of them renders well."""
    h, thought = history, {THOUGHT: "probed_thought", "reasoning": "probed_thought"}
    *call, result = _exchange()
    result = result | {"content": "probed_result"}
    keys = [[h.thought_as(key)] for key in ("thinking", "tool_plan", "thought")]
    yield [_exchange(**thought)], [*keys, [h.thought_as_part]]
    yield [_exchange(content="?", **thought)], [[h.text_as_thought]]
    yield _forms(_exchange()), [*_NATIVE_CALLS, [h.calls_in_content(format)]]
    yield _forms(_exchange(content="?")), [[h.calls_in_content(format, only_after_text=True)]]
    yield _forms(_exchange(arguments="probed_cut")), [[h.arguments_as_objects]]
    yield [[USER, _AGAIN]], [[h.merged_turns]]
    yield [[_ANSWER, USER]], [[h.user_first]]
    yield [[USER, _ANSWER | {"content": ""}, _AGAIN]], [[h.no_empty_turns]]
    yield [[*call, result]], [[h.named_results], [h.results_as_user]]
    yield [[*call, result, _AGAIN]], [[h.answered_results]]
    yield [[USER, result]], [[h.stray_results_as_user]]
    yield [[_SYSTEM, USER]], [[h.system_as_user]]
    yield [[_SYSTEM]], [[h.some_user]]
    yield [[_SYSTEM, USER, _ANSWER, _NOTE, _AGAIN]], [[h.late_system_as_user]]
    yield [[_SYSTEM, USER, _NOTE, _AGAIN]], [[h.late_system_as_user]]
    yield [[_SYSTEM, _NOTE, USER]], [[h.one_system]]
    yield [_exchange("call_of_another_server")], [[h.short_ids]]
    yield [_exchange(None)], [[h.with_ids]]
    yield [_exchange("123456789", "987654321")], [[h.one_call_a_turn]]


def rewrites_for(render: Render, format: CallFormat) -> list[Rewrite]:
    """Only those that the template needs. Each comes before those that its result may need."""
    needed: list[Rewrite] = []
    for chats, remedies in _trials(format):
        for remedy in [], *remedies:
            if any(_renders_well(render, chat, remedy + needed) for chat in chats):
                needed = remedy + needed
                break
    return needed


def rewritten(messages: Messages, rewrites: Sequence[Rewrite]) -> Messages:
    for rewrite in rewrites:
        messages = rewrite(messages)
    return messages


def _renders_well(render: Render, chat: Messages, rewrites: Sequence[Rewrite]) -> bool:
    text = render(rewritten(chat, rewrites))
    dumped = re.search(r"'(probed_key|thinking)': '", text)  # as Python prints a dictionary
    return not dumped and all(word in text for word in re.findall(r"probed_\w+", json.dumps(chat)))


def call_format_of(render: Render, source: str) -> CallFormat | None:
    """None if the template writes calls in a way that we can't parse, or gives no sign."""
    chats = _forms(_exchange())
    texts = [render(rewritten(chat, each)) for each in ([], *_NATIVE_CALLS) for chat in chats]
    if written := [text for text in texts if "probed_call" in text]:
        calls = chats[0][1]["tool_calls"]
        exact = (f for f in FORMATS.values() if any(f.write(calls) in text for text in written))
        similar = (f for f in FORMATS.values() if any(_parses(f, text) for text in written))
        return next(exact, None) or next(similar, None)
    prompt = render([USER])  # It drops calls, but may tell the model how to write them.
    if "<|tool_call|>" in prompt:
        is_3_1 = "<|start_of_role|>tools" in prompt and "thinking" not in source
        return FORMATS["granite-3.1" if is_3_1 else "granite-3"]
    return HERMES if "<tool_call>" in prompt else None


def _parses(format: CallFormat, prompt: str) -> bool:
    turn = prompt.rpartition(USER["content"])[2]
    if not format.triggers:
        return format.is_object and bool(re.search(r'"probed_call0",\s*"parameters"', turn))
    _, calls = CallParser(format, {}, after_text=True).push(turn, last=True)
    found = [(call.name, "".join(call.arguments.split())) for call in calls]
    return format.triggers[0] in turn and ("probed_call0", '{"probed_key":"probed_value"}') in found


def completions_for(render: Callable[[Json], str]) -> list[Callable[[Json], Json]]:
    """What must be filled in for the template to take a function. `render` is given one."""
    bare = {"type": "object", "properties": {"x": {"type": "string"}}}
    trials: dict[Callable[[Json], Json], Json] = {
        history.with_description: {"name": "-", "parameters": _PARAMETERS},
        history.with_parameters: {"name": "-", "description": "-"},
        history.with_described_parameters: FUNCTION | {"parameters": bare},
    }
    return [complete for complete, function in trials.items() if not render(function)]
