import json
import re
import time
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.text.formats import FORMATS
from cluster.text.formats.calls import CallParser
from cluster.text.formats.harmony import CHANNELS, START, Channels
from cluster.text.reasoning import THINK, THINKING, Reasoning, Stage
from tests.cluster.text.families import FAMILIES, SCHEMAS, calls_of

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=40)
each_format = pytest.mark.parametrize("name", FORMATS)


def parse(name, text, cuts=(), schemas=SCHEMAS):
    """The thinking, the text, the calls, and whether the last is unfinished."""
    marks = next((m for m in THINKING if m.closing in FAMILIES[name].thought), THINK)
    reasoning = (
        Channels(Stage.UNDECIDED) if name == "harmony" else Reasoning(Stage.UNDECIDED, marks)
    )
    parser = CallParser(FORMATS[name], schemas, after_text=True)
    thought, said, calls = [], [], []
    for start, end in pairwise([0, *sorted(cuts), None]):
        thinking, answer = reasoning.push(text[start:end], last=end is None)
        answer, deltas = parser.push(answer, last=end is None)
        thought.append(thinking)
        said.append(answer)
        for delta in deltas:
            calls += [(delta.name, [])] if delta.name is not None else []
            calls[delta.number][1].append(delta.arguments)
    return "".join(thought), "".join(said), [(n, "".join(a)) for n, a in calls], parser.unfinished


def loaded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]


@each_format
def test_a_familys_output_comes_apart(name):
    _, calls, thought = FAMILIES[name]
    found = parse(name, thought + calls, range(len(thought + calls)))
    assert (*found[:2], loaded(found[2])) == ("Hm." * bool(thought), "", calls_of(name))


@each_format
@seeded
@given(st.data())
def test_any_split_of_any_output_parses_as_the_whole_does(name, data):
    good = FAMILIES[name].thought + FAMILIES[name].calls
    parts = [*re.findall(r"<[^<>]+>|\[[A-Z_/]+\]|\w+|\W", good), "\\", "'", "<", " ", good]
    noise = st.lists(st.sampled_from(parts), max_size=6).map("".join)
    start, end = sorted(data.draw(st.tuples(*[st.integers(0, len(good))] * 2)))
    text = good[:start] + data.draw(noise) + good[data.draw(st.sampled_from([start, end])) :]
    text = text[: data.draw(st.none() | st.integers(0, len(text)))]
    whole = parse(name, text)
    assert parse(name, text, data.draw(st.sets(st.integers(0, len(text))))) == whole
    assert parse(name, text, range(len(text))) == whole
    if not (whole[2] or FAMILIES[name].thought):
        assert whole[1] == text


texts = st.text("a \n\"'\\{}[],:=<é", max_size=8)
values = st.recursive(
    texts | st.integers() | st.booleans() | st.none() | st.floats(-9, 9),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("xy"), inner),
    max_leaves=5,
)


@each_format
@seeded
@given(texts, st.lists(values, max_size=3))
def test_what_is_written_is_read_back(name, city, days):
    function = {"name": "plan", "arguments": {"city": city, "days": days}}
    text = FORMATS[name].write([{"id": "abcdefghi", "function": function}])
    assert loaded(parse(name, text)[2]) == [("plan", function["arguments"])]


@each_format
def test_time_is_linear_and_arguments_stream(name):
    def seconds(count):
        long = FAMILIES[name].calls.replace("42", 'a< {\\"' * count)
        text, began = " " * count * 6 * (name != "harmony") + long, time.process_time()
        assert parse(name, text, range(0, len(text), 6))[2]
        return time.process_time() - began

    assert seconds(4000) < 30 * seconds(400) + 0.05
    cut = FAMILIES[name].calls.partition("42")[0] + "Par"
    if name not in ("mistral-v3", "granite-3.1"):  # whose id or name comes after the arguments
        assert parse(name, cut)[2:] == ([("plan", '{"city": "Par')], True)


@pytest.mark.parametrize(
    ("name", "text", "said", "calls"),
    [
        ("qwen3-coder", "Wait.\n\n<function=now>\n</function>\n</tool_call>", "Wait.", [{}]),
        ("qwen3-coder", "Write <tool_call> tags.", None, []),
        ("glm-4.7", "A <tool_call> is a tag.", None, []),
        ("mistral-v3", '[TOOL_CALLS] [{"name": "now", "arguments": {}}]', "", [{}]),
        ("mistral-v11", "Wait. [TOOL_CALLS]now[ARGS]{}", "Wait. ", [{}]),
        ("mistral-v13", "[TOOL_CALLS]now{}", "", [{}]),
        ("granite-3", '<tool_call>[{"name": "now"}]', "", [{}]),
        ("command-r", "Action: none, [1].", None, []),
        ("command-r", 'Action: ```json\n[{"tool_name": "now", "parameters": {}}]\n```', "", [{}]),
        ("deepseek-v3.1", FAMILIES["deepseek-v3.1"].calls + "Done.", "Done.", None),
        (
            "gemma-4",
            "<|tool_call>call:now{a:None,b:so on}<tool_call|>",
            "",
            [{"a": None, "b": "so on"}],
        ),
        ("llama", '<|python_start|>{"name": "now", "parameters": {}}<|python_end|>', "", [{}]),
        (
            "pythonic",
            r"[now(a='it\'s \d', b=(True,), c={'k': None})]",
            "",
            [{"a": r"it's \d", "b": [True], "c": {"k": None}}],
        ),
        ("pythonic", "[now] or [print(1)]", None, []),
        (
            "harmony",
            "<|channel|>final<|message|>to=functions.now{}<|return|>",
            "to=functions.now{}",
            [],
        ),
        (
            "harmony",
            f"<|channel|>commentary<|message|>Wait.<|end|>{START}<|channel|>commentary"
            " to=functions.now <|constrain|>json<|message|>{}<|call|>",
            "Wait.",
            [{}],
        ),
    ],
)
def test_what_models_write_besides(name, text, said, calls):
    _, found, called, _ = parse(name, text)
    assert found == (text if said is None else said)
    assert calls is None or [arguments for _, arguments in loaded(called)] == calls


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, " true\n", " true\n"),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
        ({"$ref": "#/$defs/code"}, "7", "7"),
        ({"$ref": "#/properties/a"}, "7", 7),
        ({}, '"quoted"', '"quoted"'),
    ],
)
def test_a_bare_argument_has_the_type_that_its_schema_gives(schema, text, value):
    schemas = {"f": {"properties": {"a": schema}, "$defs": {"code": {"enum": ["7"]}}}}
    call = f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>"
    assert loaded(parse("qwen3-coder", call, schemas=schemas)[2]) == [("f", {"a": value})]


def test_a_prompt_that_ends_inside_a_harmony_message_is_continued():
    stages = [Stage.after(START + end, CHANNELS) for end in ("", CHANNELS.opening, "<|message|>A")]
    assert stages == [Stage.UNDECIDED, Stage.THINKING, Stage.ANSWERING]
