"""Each format through the whole text path, with its marks as special tokens and as plain text."""

import json
from functools import cache

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from actors.protocol import EngineOutput
from cluster.errors import RequestError
from cluster.protocol import ChatBody
from cluster.protocol.results import join
from cluster.text.formats import FORMATS
from cluster.text.formats.spelling import MARK
from tests.cluster.protocol.conftest import EOS, Scripted
from tests.cluster.text.families import FAMILIES, PARAMETERS, calls_of

QUESTION = {"role": "user", "content": "Hi"}
MORE_MARKS = "<|constrain|> <|START_RESPONSE|> <|END_RESPONSE|> <|python_tag|>"
each_format = pytest.mark.parametrize("name", FORMATS)


@cache
def model_of(name, special=True):
    """It has a token for each byte."""
    words = ["<a>", "<b>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({word: id for id, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    template, calls, thought = FAMILIES[name]
    marks = MARK.findall(" ".join([calls, thought, *FORMATS[name].ends, MORE_MARKS]))
    tokenizer.add_special_tokens(["</s>", *(m for m in marks if special and "=" not in m)])
    return Scripted({"tokenizer.json": tokenizer.to_str().encode()}, template, 320)


def chat(parameters=PARAMETERS, strict=False, **fields):
    plan = {"name": "plan", "parameters": parameters, "strict": strict}
    tools = [{"function": plan}, {"function": {"name": "now"}}]
    return ChatBody.parse({"messages": [QUESTION], "tools": tools} | fields)


def functions(message):
    found = (call["function"] for call in message.get("tool_calls") or ())
    return [(function["name"], json.loads(function["arguments"])) for function in found]


def answered(name, text):
    return {"harmony": "<|channel|>final<|message|>"}.get(name, "") + text


@each_format
def test_a_reply_sent_back_is_the_tokens_that_were_generated(name):
    model, (_, calls, thought) = model_of(name), FAMILIES[name]
    fields = {"stop": ["Hm"], "skip_special_tokens": len(name) % 2 == 0}
    (choice,) = model.answer(chat(**fields), thought + calls)["choices"]
    reply = choice["message"]
    assert (functions(reply), choice["finish_reason"]) == (calls_of(name), "tool_calls")
    assert (reply.get("reasoning") or "", reply["content"] or "") == ("Hm." * bool(thought), "")
    ids = [call["id"] for call in reply["tool_calls"]]
    assert all(len(id) == 9 for id in ids) == name.startswith("mistral")
    results = [{"role": "tool", "tool_call_id": id, "content": "2"} for id in ids]
    first, second = (
        model.choice(chat(messages=messages)).engine_request.prompt
        for messages in ([QUESTION], [QUESTION, reply, *results])
    )
    cached = [*first, *model.tokens(thought + calls), EOS]
    assert second[: len(cached)] == cached


@each_format
def test_a_choice_resumes_anywhere(name):
    model, body = model_of(name), chat()
    tokens = [*model.tokens(FAMILIES[name].thought + FAMILIES[name].calls), EOS]
    for cut in range(1, len(tokens), 23):
        earlier = model.choice(body).write(EngineOutput("id", tokens[:cut], None), "r")
        choice = model.choice(body)
        assert choice.resume([earlier])
        (whole,) = join([earlier, choice.write(EngineOutput("id", tokens[cut:], "stop"), "r")])
        assert functions(whole) == calls_of(name)
        assert whole.get("reasoning", "") == "Hm." * bool(FAMILIES[name].thought)


@each_format
@pytest.mark.parametrize("special", [True, False])
def test_calls_are_enforced_in_the_formats_own_syntax(name, special):
    model, (_, calls, thought) = model_of(name, special), FAMILIES[name]
    wrong = [calls.replace("plan", "plot"), calls.replace("3", "x"), calls.replace("city", "town")]
    text, json_text = answered(name, "Hello"), answered(name, "{}")
    led = [f"Wait. {calls}"] if name not in ("harmony", "llama", "pythonic") else []
    named = {"type": "function", "function": {"name": "now"}}
    for body, allowed, barred in [
        (chat(tool_choice="required"), [calls, thought + calls], [text, *wrong]),
        (chat(strict=True), [calls, thought + calls, text, thought + text, *led], wrong),
        (chat(tool_choice=named), [], [calls]),
        (chat(response_format={"type": "json_object"}), [calls, thought + json_text], [text]),
    ]:
        assert [each for each in allowed + barred if model.allows(body, each)] == allowed


TREE = {
    "properties": {
        "kind": {"enum": ["a", "b"]},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "parts": {"type": "array", "items": {"$ref": "#/$defs/part"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["note"],
    "$defs": {
        "part": {
            "type": "object",
            "properties": {"n": {"type": "integer", "maximum": 5}, "sub": {"$ref": "#/$defs/part"}},
            "additionalProperties": False,
        }
    },
}


@pytest.mark.parametrize("name", ["qwen3-coder", "glm-4.5", "gemma-4", "pythonic"])
def test_a_strict_schema_holds_in_syntaxes_other_than_json(name):
    def allows(arguments, schema=TREE, **fields):
        text = FORMATS[name].write([{"function": {"name": "plan", "arguments": arguments}}])
        return model_of(name).allows(chat(schema, tool_choice="required", **fields), text)

    good = [{"note": None}, {"kind": "a", "note": "x", "parts": [{"n": 1, "sub": {}}, {}]}]
    bad = [{}, {"kind": "c", "note": "x"}]
    bad += [{"note": "x", "parts": parts} for parts in ([], [{}] * 3, [{"sub": {"n": 6}}])]
    assert [each for each in good + bad if allows(each, strict=True)] == good
    assert allows({"any": [1, {"k": "v"}], "other": "x"}, {"type": "object"})
    patterned = {"properties": {"a": {"type": "string", "pattern": "^x$"}}}
    assert allows({"a": "x"}, patterned)
    if name != "pythonic":
        with pytest.raises(RequestError, match=r"tools\.0\.function\.parameters: pattern"):
            allows({}, patterned, strict=True)
    for invalid in {"properties": 3}, {"required": 3}, {"properties": {"a": {"anyOf": 3}}}:
        with pytest.raises(RequestError, match="not a valid"):
            allows({}, invalid)


def test_an_id_that_the_model_repeats_is_replaced():
    model, calls = model_of("mistral-v11"), FAMILIES["mistral-v11"].calls
    reply = model.answer(chat(), calls)["choices"][0]["message"]
    again = model.answer(chat(messages=[QUESTION, reply, QUESTION]), calls)["choices"][0]["message"]
    ids = [call["id"] for message in (reply, again) for call in message["tool_calls"]]
    assert (ids[:2], len(set(ids))) == (["abcdefgh1", "abcdefgh2"], 4)


@pytest.mark.parametrize(
    ("name", "end"), [("harmony", "<|call|>"), ("gemma-4", "<|tool_response>")]
)
def test_the_token_that_waits_for_results_ends_the_output(name, end):
    model = model_of(name)
    assert {*model.tokens(end)} < model.choice(chat()).engine_request.stop_ids


def test_the_tokens_around_commands_answer_are_allowed_and_hidden():
    model, text = model_of("command-a"), "<|START_RESPONSE|>Hello<|END_RESPONSE|>"
    assert model.allows(chat(strict=True), text)
    reply = model.answer(chat(skip_special_tokens=False), text)
    assert reply["choices"][0]["message"]["content"] == "Hello"


def test_a_newline_may_come_before_the_thinking():
    _, calls, thought = FAMILIES["glm-4.5"]
    assert model_of("glm-4.5").allows(chat(strict=True), f"\n{thought}\n{calls}")


def test_among_many_tools_the_name_must_come_first():
    tools = [{"function": {"name": f"f{number}"}} for number in range(9)]
    body, model = chat(tools=tools, tool_choice="required"), model_of("granite-3.1")
    assert model.allows(body, '<tool_call>[{"name": "f7", "arguments": {}}]')
    assert not model.allows(body, '<tool_call>[{"arguments": {}, "name": "f7"}]')


def test_a_harmony_call_may_name_its_channel_first():
    text = "<|channel|>commentary to=functions.now <|constrain|>json<|message|>{}"
    assert model_of("harmony").allows(chat(tool_choice="required"), text)
    assert functions(model_of("harmony").answer(chat(), text)["choices"][0]["message"])
