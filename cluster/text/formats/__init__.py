"""How each family of models writes its tool calls. A new format is an entry in `FORMATS`."""

# ruff: noqa: RUF001 - DeepSeek's marks do have wide bars.

from dataclasses import replace

from cluster.text.formats.harmony import HARMONY
from cluster.text.formats.spelling import CallFormat, Keywords, Tags

_OBJECT = '{"name": "NAME", "arguments": ARGS}'
_PYTHON_TAGS = "<|python_tag|>", "<|python_start|>", "<|python_end|>"
_LLAMA_ENDS = "<|eom_id|>", "<|eom|>"
_DEEPSEEK_CALLS, _DEEPSEEK_CALL = "<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>"

HERMES = CallFormat(
    '<tool_call>\n{"name": "NAME", "arguments": ARGS}\n</tool_call>',
    ("<tool_call>",),
    between="\n",
    gap="\n",
)
_GLM = CallFormat(
    "<tool_call>NAMEARGS</tool_call>",
    ("<tool_call>",),
    arguments=Tags("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
    ends=("<|observation|>",),
)
_MISTRAL = CallFormat("[TOOL_CALLS]NAME[ARGS]ARGS", ("[TOOL_CALLS]",), short_ids=True)
_GRANITE = CallFormat(_OBJECT, ("<|tool_call|>", "<tool_call>"), "<|tool_call|>[", ", ", "]")
_DEEPSEEK = CallFormat(
    f"{_DEEPSEEK_CALL}NAME<｜tool▁sep｜>ARGS<｜tool▁call▁end｜>",
    (_DEEPSEEK_CALLS, _DEEPSEEK_CALL),
    opening=_DEEPSEEK_CALLS,
    closing="<｜tool▁calls▁end｜>",
)

FORMATS = {
    "hermes": HERMES,
    "qwen3-coder": CallFormat(
        "<tool_call>\n<function=NAME>\nARGS</function>\n</tool_call>",
        ("<tool_call>", "<function="),  # After text, the model often leaves the first tag out.
        between="\n",
        arguments=Tags("<parameter=", ">\n", "\n</parameter>\n"),
        gap="\n\n",
    ),
    "glm-4.5": replace(
        _GLM,
        call="<tool_call>NAME\nARGS</tool_call>",
        between="\n",
        arguments=Tags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
        gap="\n",
    ),
    "glm-4.7": _GLM,
    "mistral-v3": replace(
        _MISTRAL,
        call='{"name": "NAME", "arguments": ARGS, "id": "ID"}',
        variant=_OBJECT,
        opening="[TOOL_CALLS][",
        between=", ",
        closing="]",
    ),
    "mistral-v11": replace(
        _MISTRAL, call="[TOOL_CALLS]NAME[CALL_ID]ID[ARGS]ARGS", variant=_MISTRAL.call
    ),
    "mistral-v13": _MISTRAL,
    "granite-3": _GRANITE,
    # Its template asks for the other spelling, but this is what the model writes.
    "granite-3.1": replace(
        _GRANITE,
        call='{"arguments": ARGS, "name": "NAME"}',
        variant=_OBJECT,
        triggers=_GRANITE.triggers[::-1],
        opening="<tool_call>[",
    ),
    "deepseek-v3": replace(
        _DEEPSEEK,
        call=f"{_DEEPSEEK_CALL}function<｜tool▁sep｜>NAME\n```json\nARGS\n```<｜tool▁call▁end｜>",
        between="\n",
    ),
    "deepseek-v3.1": _DEEPSEEK,
    "gemma-4": CallFormat(
        "<|tool_call>call:NAMEARGS<tool_call|>",
        ("<|tool_call>",),
        arguments=Keywords("{", ":", ",", "}", '<|"|>'),
        ends=("<|tool_response>",),
    ),
    "functiongemma": CallFormat(
        "<start_function_call>call:NAMEARGS<end_function_call>",
        ("<start_function_call>",),
        arguments=Keywords("{", ":", ",", "}", "<escape>"),
        ends=("<start_function_response>",),
    ),
    "harmony": HARMONY,
    "command-r": CallFormat(
        '{\n        "tool_name": "NAME",\n        "parameters": ARGS\n    }',
        ("Action:",),
        "Action:\n```json\n[\n    ",
        ",\n    ",
        "\n]```",
        gap="\n",
    ),
    "command-a": CallFormat(
        '{"tool_call_id": "NUMBER", "tool_name": "NAME", "parameters": ARGS}',
        ("<|START_ACTION|>",),
        "<|START_ACTION|>[\n    ",
        ",\n    ",
        "\n]<|END_ACTION|>",
    ),
    "llama": CallFormat(
        '{"name": "NAME", "parameters": ARGS}',
        between="; ",
        optional=_PYTHON_TAGS,
        ends=_LLAMA_ENDS,
    ),
    "pythonic": CallFormat(
        "NAMEARGS",
        opening="[",
        between=", ",
        closing="]",
        arguments=Keywords("(", "=", ", ", ")"),
        optional=_PYTHON_TAGS,
        ends=_LLAMA_ENDS,
    ),
}
