"""For each format: a small template that shows it, and what a model writes for `CALLS`."""

# ruff: noqa: RUF001 - DeepSeek's marks do have wide bars.

import re
from typing import NamedTuple

PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "array"}, "n": {"type": "integer"}},
    "required": ["city"],
    "additionalProperties": False,
}
SCHEMAS = {"plan": PARAMETERS, "now": None}
CALLS = [("plan", {"city": "42", "days": [1, "é"], "n": 3}), ("now", {})]
_JSON = '{"city": "42", "days": [1, "é"], "n": 3}'


class Family(NamedTuple):
    template: str
    calls: str
    thought: str = ""  # "Hm." as the model thinks it


def chat(turn, head="{{ tools | tojson }}", start="A:"):
    """`turn` writes the assistant's message `m`."""
    return (
        f"{head}{{% for m in messages %}}{{% if m.role == 'assistant' %}}{start}{turn}</s>"
        "{% else %}{{ m.role }}:{{ m.content }}</s>{% endif %}{% endfor %}"
        f"{{% if add_generation_prompt %}}{start}{{% endif %}}"
    )


def listing(call, between="", opening="", closing=""):
    """`call` writes the call `c` of the function `f`. Newlines after a block would be trimmed."""
    text = (
        f"{{{{ m.content or '' }}}}{{% if m.tool_calls %}}{opening}{{% for c in m.tool_calls %}}"
        f"{{% set f = c.function %}}{{% if not loop.first %}}{between}{{% endif %}}{call}"
        f"{{% endfor %}}{closing}{{% endif %}}"
    )
    text = text.replace("{\n", "{{ '{' }}\n")
    return text.replace("\n", "{{ '\\n' }}").replace("    ", "{{ '    ' }}")


def thinking(marked, key="reasoning_content"):
    written = marked.replace("\n", "{{ '\\n' }}").replace("Hm.", f"{{{{ m.{key} }}}}")
    return f"{{% if m.{key} %}}{written}{{% endif %}}"


def family(calls, turn, thought="", key="reasoning_content", **parts):
    return Family(chat(thinking(thought, key) + turn, **parts), calls, thought)


def pairs(pair):
    value = "{{ v if v is string else v | tojson }}"
    return f"{{% for k, v in f.arguments.items() %}}{pair.replace('VALUE', value)}{{% endfor %}}"


def gemma(opening, quote, closing, thought=""):
    head = (
        "{% macro show(v) %}{% if v is string %}Q{{ v }}Q{% elif v is mapping %}{{ '{' }}"
        "{% for k, x in v | dictsort %}{{ k }}:{{ show(x) }}{{ ',' * (not loop.last) }}"
        "{% endfor %}}"
        "{% elif v is sequence %}[{% for x in v %}{{ show(x) }}{{ ',' * (not loop.last) }}"
        "{% endfor %}]{% else %}{{ v }}{% endif %}{% endmacro %}{{ tools | tojson }}"
    )
    calls = (
        f"{opening}call:plan{{city:Q42Q,days:[1,QéQ],n:3}}{closing}{opening}call:now{{}}{closing}"
    )
    turn = listing(opening + "call:{{ f.name }}{{ show(f.arguments) }}" + closing)
    return family(calls.replace("Q", quote), turn, thought, head=head.replace("Q", quote))


def glm(line):
    def pair(key, value):
        return f"<arg_key>{key}</arg_key>{line}<arg_value>{value}</arg_value>{line}"

    arguments = pair("city", 42) + pair("days", '[1, "é"]') + pair("n", 3)
    return family(
        f"<tool_call>plan{line}{arguments}</tool_call>{line}<tool_call>now{line}</tool_call>",
        listing(
            f"<tool_call>{{{{ f.name }}}}{line}{pairs(pair('{{ k }}', 'VALUE'))}</tool_call>", line
        ),
        THINK,
    )


def with_json(call, between="", opening="", closing="", *, turn=None, text=False, **parts):
    """In `call`, $N is the name, $A the JSON, $I an id and $K the number."""

    def filled(**slots):
        return re.sub(r"\$(.)", lambda slot: slots[slot[1]], call)

    first, second = (
        filled(N="plan", A=_JSON, I="abcdefgh1", K="0"),
        filled(N="now", A="{}", I="abcdefgh2", K="1"),
    )
    arguments = "{{ '' + f.arguments }}" if text else "{{ f.arguments | tojson }}"
    checked = "{{ c.id if c.id | length == 9 else raise_exception('bad id') }}"
    written = filled(N="{{ f.name }}", A=arguments, I=checked, K="{{ loop.index0 }}")
    calls = opening + first + (between + second if between is not None else "") + closing
    turn = turn or listing(written, between or "", opening, closing)
    single = "{{ raise_exception('one call') if m.tool_calls and m.tool_calls[1:] }}"
    return family(calls, single * (between is None) + turn, **parts)


THINK = "<think>Hm.</think>"
_OBJECT = '{"name": "$N", "arguments": $A}'
_DEEPSEEK = {"opening": "<｜tool▁calls▁begin｜>", "closing": "<｜tool▁calls▁end｜>", "head": ""}
_GRANITE = "<|start_of_role|>{}Answer with <|tool_call|>.{{{{ tools | tojson }}}}"

FAMILIES = {
    "hermes": with_json(f"<tool_call>\n{_OBJECT}\n</tool_call>", "\n", thought=THINK),
    "qwen3-coder": family(
        "<tool_call>\n<function=plan>\n<parameter=city>\n42\n</parameter>\n<parameter=days>\n"
        '[1, "é"]\n</parameter>\n<parameter=n>\n3\n</parameter>\n</function>\n</tool_call>\n'
        "<tool_call>\n<function=now>\n</function>\n</tool_call>",
        listing(
            "<tool_call>\n<function={{ f.name }}>\n"
            + pairs("<parameter={{ k }}>\nVALUE\n</parameter>\n")
            + "</function>\n</tool_call>",
            "\n",
        ),
        THINK,
    ),
    "glm-4.5": glm("\n"),
    "glm-4.7": glm(""),
    "mistral-v3": with_json(_OBJECT[:-1] + ', "id": "$I"}', ", ", "[TOOL_CALLS][", "]"),
    "mistral-v11": with_json("[TOOL_CALLS]$N[CALL_ID]$I[ARGS]$A"),
    "mistral-v13": with_json("[TOOL_CALLS]$N[ARGS]$A", thought="[THINK]Hm.[/THINK]"),
    "granite-3": with_json(
        _OBJECT, ", ", "<|tool_call|>[", "]", turn="{{ m.content }}", head=_GRANITE.format("")
    ),
    "granite-3.1": with_json(
        '{"arguments": $A, "name": "$N"}',
        ", ",
        "<tool_call>[",
        "]",
        turn="{{ m.content }}",
        head=_GRANITE.format("tools"),
    ),
    "deepseek-v3": with_json(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>$N\n```json\n$A\n```<｜tool▁call▁end｜>",
        "\n",
        text=True,
        **_DEEPSEEK,
    ),
    "deepseek-v3.1": with_json(
        "<｜tool▁call▁begin｜>$N<｜tool▁sep｜>$A<｜tool▁call▁end｜>",
        text=True,
        thought=THINK,
        **_DEEPSEEK,
    ),
    "gemma-4": gemma("<|tool_call>", '<|"|>', "<tool_call|>", "<|channel>thought\nHm.\n<channel|>"),
    "functiongemma": gemma("<start_function_call>", "<escape>", "<end_function_call>"),
    "harmony": with_json(
        " to=functions.$N<|channel|>commentary json<|message|>$A",
        None,
        thought="<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        key="thinking",
        start="<|start|>assistant",
    ),
    "command-r": with_json(
        '{\n        "tool_name": "$N",\n        "parameters": $A\n    }',
        ",\n    ",
        "Action:\n```json\n[\n    ",
        "\n]```",
    ),
    "command-a": with_json(
        '{"tool_call_id": "$K", "tool_name": "$N", "parameters": $A}',
        ",\n    ",
        "<|START_ACTION|>[\n    ",
        "\n]<|END_ACTION|>",
        thought="<|START_THINKING|>Hm.<|END_THINKING|>",
        key="tool_plan",
    ),
    "llama": with_json('{"name": "$N", "parameters": $A}', None),
    "pythonic": family(
        '[plan(city="42", days=[1, "é"], n=3), now()]',
        listing(
            "{{ f.name }}({% for k, v in f.arguments.items() %}{{ k }}={{ v | tojson }}"
            "{{ ', ' * (not loop.last) }}{% endfor %})",
            ", ",
            "[",
            "]",
        ),
    ),
}


def calls_of(name):
    return CALLS[:1] if name in ("harmony", "llama") else CALLS
