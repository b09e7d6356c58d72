import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.text.formats import FORMATS, HERMES
from cluster.text.formats.calls import CallParser
from cluster.text.reasoning import Reasoning, Stage

LLAMA = FORMATS["llama"]
seeded = settings(derandomize=True, deadline=None, max_examples=150)
ADD = '{"name": "add", "arguments": {"a": 1}}'
LLAMA_ADD = '{"name": "add", "parameters": {"a": 1}}'
ONE = [("add", '{"a": 1}')]
TRICKY = '{"a": "} </tool_call> \\" {", "b": {"c": [{}]}}'


def tagged(call):
    return f"<tool_call>\n{call}\n</tool_call>"


def parse(format, text, size, after_text=True):
    parser, said, calls = CallParser(format, {"add": {}}, after_text=after_text), "", []
    for start in range(0, len(text), size):
        more, deltas = parser.push(text[start : start + size], last=start + size >= len(text))
        said += more
        for number, name, arguments, _ in deltas:
            calls += [(name, "")] if name is not None else []
            calls[number] = calls[number][0], calls[number][1] + arguments
    return said, calls


@pytest.mark.parametrize("size", [1, 3, 1000])
@pytest.mark.parametrize(
    ("format", "text", "said", "calls"),
    [
        (HERMES, tagged(ADD), "", ONE),
        (HERMES, f"Let me see.\n\n{tagged(ADD)}\n{tagged(ADD)}\n", "Let me see.", ONE * 2),
        (HERMES, f"<tool_call>{ADD}</tool_call> Done.", " Done.", ONE),
        (HERMES, f"<<tool_call>{ADD}", "<", ONE),
        (HERMES, tagged('{"arguments": {"a": 1}, "name": "add"}'), "", ONE),
        (HERMES, tagged('{"name": "add", "arguments": "{\\"a\\": 1}"}'), "", ONE),
        (HERMES, tagged('{"name": "now"}'), "", [("now", "{}")]),
        (HERMES, tagged(f'{{"name": "add", "arguments": {TRICKY}}}'), "", [("add", TRICKY)]),
        (HERMES, tagged(ADD[:-1]) + tagged(ADD), "", ONE * 2),
        (HERMES, f"<tool_call>\n{ADD[:-4]}", "", [("add", '{"a":')]),
        (HERMES, '<tool_call>\n{"name": "ad', None, []),
        (HERMES, tagged("nonsense"), None, []),
        (HERMES, tagged("{nonsense}"), None, []),
        (HERMES, f"a < b, and {ADD} \n", None, []),
        (HERMES, "  ", None, []),
        (LLAMA, LLAMA_ADD, "", ONE),
        (LLAMA, f"<|python_tag|>{LLAMA_ADD}; {LLAMA_ADD}\n{LLAMA_ADD}", "", ONE * 3),
        (LLAMA, '{"type": "function", ' + LLAMA_ADD[1:], "", ONE),
        (LLAMA, '{"name": "Ada", "parameters": {}}', None, []),
        (LLAMA, '{"name": "add", "age": 3}', None, []),
        (LLAMA, f"Write {LLAMA_ADD}", None, []),
    ],
)
def test_calls_are_found_and_all_else_stays_text(format, text, said, calls, size):
    assert parse(format, text, size) == (text if said is None else said, calls)


def test_a_json_answer_may_quote_a_call():
    text = json.dumps({"quoted": "<tool_call>{}"})
    assert parse(HERMES, text, 2, after_text=False) == (text, [])


PARTS = [
    "<tool_call>",
    "</tool_call>",
    "<",
    "{",
    "}",
    '"',
    "\\",
    " ",
    "\n",
    "x",
    ";",
    ADD,
    "<think>",
]
texts = st.lists(st.sampled_from([*PARTS, "</think>", "</thi"]), min_size=1).map("".join)


@seeded
@given(texts, st.sampled_from([HERMES, LLAMA]), st.integers(1, 9))
def test_splitting_changes_nothing_and_text_without_a_call_is_kept(text, format, size):
    said, calls = parse(format, text, size)
    assert (said, calls) == parse(format, text, len(text))
    assert calls or said == text


def split(stage, text, size):
    reasoning, starts = Reasoning(stage), range(0, len(text), size)
    parts = [reasoning.push(text[at : at + size], last=at == starts[-1]) for at in starts]
    return tuple(map("".join, zip(*parts, strict=True)))


@pytest.mark.parametrize("size", [1, 4, 100])
@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        ("assistant\n", "\n<think>a < b</think>\n\nYes", ("a < b", "Yes")),
        ("assistant\n", "<think>cut </thi", ("cut </thi", "")),
        ("assistant\n", "<thin", ("", "<thin")),
        ("assistant\n", " No <think>x</think>", ("", " No <think>x</think>")),
        ("assistant\n<think>\n", "hm</think>Yes</think>", ("hm", "Yes</think>")),
        ("<think>\n\n</think>\n\n", "<think>", ("", "<think>")),
    ],
)
def test_thinking_is_split_from_the_answer(prompt, text, expected, size):
    assert split(Stage.after(prompt), text, size) == expected
