import copy

import pytest
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from cluster.config import Settings
from cluster.errors import RequestError
from cluster.text.formats import FORMATS
from cluster.text.template import ChatTemplate
from tests.cluster.text.families import FAMILIES

TOOLS = [{"type": "function", "function": {"name": "f"}}]
CALLS = (
    "{% for c in m.tool_calls %}({{ c.function.name }}{{ c.function.arguments | tojson }})"
    "{% endfor %}"
)


def template(source, tool_format="auto"):
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()))
    tokenizer.chat_template = source
    return ChatTemplate(tokenizer, tool_format)


def picky(refuses="false", more=""):
    return template(
        "{% for m in messages %}{% set before = loop.previtem.role if not loop.first else '' %}"
        f"{{{{ raise_exception('no') if {refuses} }}}}"
        f"{{{{ m.role[0] | upper }}}}:{{{{ m.content }}}}{CALLS}{more}|{{% endfor %}}"
    )


def said(role, content="", **fields):
    return {"role": role, "content": content} | fields


def called(*names, content="", arguments=None, **fields):
    calls = [
        {"id": f"call_{n}", "function": {"name": n, "arguments": arguments or {}}} for n in names
    ]
    return said("assistant", content, tool_calls=calls, **fields)


def result(name):
    return said("tool", f"{name}!", tool_call_id=f"call_{name}")


S, U, A = said("system", "s"), said("user", "u"), said("assistant", "a")
CASES = [
    ("m.role == 'system'", [S, U, A, S, U], "U:s\n\nu|A:a|U:s\n\nu|"),
    ("m.role == 'system' and before", [S, S, U, A, S, U], "S:s\n\ns|U:u|A:a|U:s|U:u|"),
    ("m.role == before", [U, U, A, called("f")], "U:u\n\nu|A:a(f{})|"),
    ("m.role == 'assistant' and not before", [A, U], "U:...|A:a|U:u|"),
    ("loop.last and m.role == 'system'", [S], "S:s|U:...|"),
    ("not m.content and not m.tool_calls", [U, said("assistant"), U], "U:u|A:...|U:u|"),
    (
        "m.role == 'user' and before == 'tool'",
        [U, called("f"), result("f"), U],
        "U:u|A:(f{})|T:f!|A:...|U:u|",
    ),
    (
        "m.role == 'tool'",
        [U, called("f"), result("f")],
        "U:u|A:(f{})|U:<tool_response>\nf!\n</tool_response>|",
    ),
    (
        "m.role == 'tool' and before == 'user'",
        [U, result("f")],
        "U:u|U:<tool_response>\nf!\n</tool_response>|",
    ),
    (
        "m.tool_calls and m.tool_calls[1:]",
        [U, called("f", "g"), result("g"), result("f")],
        "U:u|A:(f{})|T:f!|A:(g{})|T:g!|",
    ),
    (
        "m.tool_calls and m.tool_calls[0].function.arguments is string",
        [U, called("f", arguments="[")],
        'U:u|A:(f{"arguments": "["})|',
    ),
]


@pytest.mark.parametrize(("refuses", "messages", "expected"), CASES)
def test_a_history_is_rewritten_for_a_template_that_needs_it(refuses, messages, expected):
    before = copy.deepcopy(messages)
    assert (picky(refuses).render(messages), messages) == (expected, before)


def test_a_template_that_takes_everything_gets_each_history_as_it_is():
    easy = picky()
    for _, messages, _ in CASES:
        assert easy.render(messages) == easy._apply(messages, ())


def test_a_result_gets_the_name_of_its_call():
    needy = picky("m.role == 'tool' and not m.name", "{{ m.name }}")
    assert needy.render([U, called("f", "g"), result("g"), result("f")]).endswith("g!g|T:f!f|")


def test_foreign_and_missing_ids_become_nine_characters_that_still_match():
    ids = "{% for id in (m.tool_calls or []) | map(attribute='id') %}#{{ id }}{% endfor %}"
    wrong = "m.role == 'tool' and m.tool_call_id | length != 9"
    mistral = picky(wrong, ids + "{{ '#' + m.tool_call_id if m.role == 'tool' }}")
    bare = said("assistant", tool_calls=[{"function": {"name": "g", "arguments": {}}}])
    messages = [U, called("f"), result("f"), bare, said("tool")]
    found = [part.partition("|")[0] for part in mistral.render(messages).split("#")[1:]]
    assert found[0] == found[1] != found[2] == found[3]
    assert all(len(id) == 9 and id.isalnum() for id in found)
    assert mistral.render(messages).startswith(mistral.render(messages[:3]))


def test_thinking_goes_where_the_template_reads_it():
    parts = template(
        "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for p in m.content %}[{{ p.thinking or p.text }}]{% endfor %}{% endif %}"
        f"{CALLS}{{% endfor %}}"
    )
    chat = [U, called("f", content="a", reasoning_content="t")]
    assert parts.render(chat) == "u[t][a](f{})"
    assert picky("m.thought and m.content", "{{ m.thought }}").render(chat) == "U:u|A:(f{})t\n\na|"


def test_a_tool_gets_what_the_template_cannot_do_without():
    needy = template(
        "{% for t in tools %}{% set f = t.function %}{{ f.name + f.description }}"
        "{% for k, p in f.parameters.properties.items() %} {{ k + p.description }}{% endfor %}"
        "{% endfor %}"
    )
    other = {"function": {"name": "g", "parameters": {"properties": {"a": {}}}}}
    assert needy.render([U], [*TOOLS, other]) == "fg a"


@pytest.mark.parametrize(
    ("known", "asked", "given"),
    [(["low", "high"], "low", "low"), (["low", "high"], "medium", "high"), ([], "high", "")],
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(known, asked, given):
    check = f"raise_exception('no') if reasoning_effort and reasoning_effort not in {known}"
    fussy = template(f"{{{{ {check} }}}}={{{{ reasoning_effort }}}}")
    assert fussy.render([U], values={"reasoning_effort": asked}) == f"={given}"


@pytest.mark.parametrize("name", FORMATS)
def test_the_format_is_found_from_the_template(name):
    assert template(FAMILIES[name].template).call_format is FORMATS[name]


def test_the_config_can_name_the_format_and_the_tools_are_then_described():
    plain = "{% for m in messages %}{{ m.role }}:{{ m.content }}|{% endfor %}"
    with pytest.raises(RequestError, match="tool_format"):
        template(plain).render([U], TOOLS)
    prompt = template(plain, "mistral-v13").render([S, U, called("f")], TOOLS)
    assert prompt.startswith("system:s\n\n## Tools")
    assert prompt.endswith("|user:u|assistant:[TOOL_CALLS]f[ARGS]{}|")
    with pytest.raises(RequestError, match=r"tool_format: .*one of hermes"):
        Settings.parse({"tool_format": "hermez"})
