"""The grammar of a request's output, in llguidance's Lark: thinking, then JSON or tool calls."""

import json
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from cluster.errors import RequestError
from cluster.protocol.formats import without
from cluster.protocol.options import Options
from cluster.protocol.schemas import check_grammar
from cluster.protocol.tools import Function
from cluster.text.reasoning import THINK, THINK_END, Stage
from cluster.text.tool_calls import PYTHON_TAG, CallFormat

# With free whitespace, a model can go on writing it for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_ANY = "/(?s:.*)/"
# What llguidance can't pass over by itself is dropped: first patterns, then all but the type.
_LOOSER: list[Callable[[Any], Any]] = [
    lambda schema: without(schema, "pattern", "patternProperties"),
    lambda schema: {"type": schema.get("type", "object")},
]
_quoted = partial(json.dumps, ensure_ascii=False)


def _is_enforced(options: Options) -> bool:
    """Whether calls need a grammar, rather than just being parsed."""
    choice, tools = options.tool_choice, options.offered_tools
    strict = any(tool.function.strict for tool in tools) or not options.parallel_tool_calls
    formatted = options.is_structured
    return bool(tools) and (choice.mode == "required" or bool(choice.names) or strict or formatted)


def build_grammar(
    tenant: str, options: Options, format: CallFormat, stage: Stage, added: Mapping[str, int]
) -> str:
    """Empty if the output is free. `added` are the tokenizer's added tokens. It may block."""
    given = {
        f"tools.{index}.function.parameters": json.dumps(tool.function.parameters)
        for index, tool in enumerate(options.tools)
        if tool.function.parameters
    }
    if schema := options.schema_of_answer:
        param = "structured_outputs" if options.structured_outputs.given else "response_format"
        given |= {param: json.dumps(schema)} if schema != {"type": "object"} else {}
    loosened = Counter[str]()
    while True:
        grammar = _grammar(lark := _Lark(added, loosened), options, format, stage)
        if not (given or options.structured_outputs.given):
            return grammar
        if not (faults := check_grammar(tenant, given, lark.parts, grammar)):
            return grammar
        for param, problem in faults.items():
            if param not in lark.loosenable:
                raise RequestError(problem, param=param)
        loosened.update(faults.keys())


def _answer(lark: "_Lark", options: Options) -> str:
    asked, param = options.structured_outputs, "structured_outputs"
    if (schema := options.schema_of_answer) is not None:
        return lark.json(schema, param if asked.given else "response_format", lenient=False)
    try:
        if asked.grammar:
            own = any_to_lark(asked.grammar)
        elif asked.regex:
            own = f"start: /{regex_to_lark(asked.regex, '')}/"
        else:
            own = "start: " + " | ".join(map(_quoted, asked.choice or ()))
    except Exception as error:  # The converter raises plain exceptions.
        raise RequestError(f"should be GBNF or Lark: {error!s:.200}", param=param) from None
    lark.parts[param] = own
    return f"%lark {{\n{own}\n}}"


def _grammar(lark: "_Lark", options: Options, format: CallFormat, stage: Stage) -> str:
    answers = []
    if options.is_structured:
        answer = _answer(lark, options)
        answers += [] if options.tool_choice.mode == "required" else [lark.rule(answer)]
    if _is_enforced(options):
        answers += _calls(lark, options, format, free=not options.is_structured)
    if not answers:
        return ""
    for param in "ignore_eos", "min_tokens":
        if getattr(options, param):
            raise RequestError("can't go with a structured output or enforced tools", param=param)
    thinking = ""
    if stage in (Stage.UNDECIDED, Stage.THINKING):
        thinking = f"{lark.through(THINK_END)} /[ \\n]{{1,2}}/?"
    if stage is Stage.UNDECIDED:
        thinking = f"({lark.marker(THINK)} {thinking})?"
    return "\n".join([f"start: {thinking} ({' | '.join(answers)})", *lark.rules])


class _Lark:
    def __init__(self, added: Mapping[str, int], loosened: Counter[str]) -> None:
        """`loosened` counts how often each field's schema has failed to compile."""
        self.rules: list[str] = []
        self.parts: dict[str, str] = {}  # the caller's own grammars, by the field that gave each
        self.loosenable: set[str] = set()
        self._added, self._loosened = added, loosened

    def rule(self, body: str, attributes: str = "") -> str:
        self.rules.append(f"{(name := f'r{len(self.rules)}')}{attributes}: {body}")
        return name

    def json(self, schema: Mapping[str, Any], param: str, *, lenient: bool) -> str:
        """With `lenient`, keywords that can't be enforced are passed over, rather than refused."""
        settings = {**_LAYOUT, "lenient": lenient, "coerce_one_of": lenient}
        if lenient and (failures := self._loosened[param]) < len(_LOOSER):
            self.loosenable.add(param)
        for loosen in _LOOSER[: failures if lenient else 0]:
            schema = loosen(schema)
        rule = f"%json {json.dumps({**schema, 'x-guidance': settings})}"
        self.parts[param] = f"start: {rule}"
        return rule

    def marker(self, text: str) -> str:
        """Its own token, if it has one: llguidance doesn't match those as text."""
        return f"<[{self._added[text]}]>" if text in self._added else json.dumps(text)

    def through(self, marker: str) -> str:
        """Any text, up to and including the first `marker`."""
        spelled = self.rule(f"{_ANY} {json.dumps(marker)}", "[lazy]")
        return f"({spelled} | {_ANY} {self.marker(marker)})" if marker in self._added else spelled

    def optional(self, token: str) -> str:
        return f"{self.marker(token)}?" if token in self._added else ""


def _calls(lark: _Lark, options: Options, format: CallFormat, *, free: bool) -> list[str]:
    choice, forms = options.tool_choice, []
    for index, tool in enumerate(options.tools):
        if not choice.names or tool.function.name in choice.names:
            head = f'{{"name": "{tool.function.name}", "{format.arguments}": '
            arguments = _arguments(lark, tool.function, f"tools.{index}.function.parameters")
            forms.append(f"{json.dumps(head)} {lark.rule(arguments)}")
    call = lark.rule(f'({" | ".join(forms)}) "}}"')
    many = options.parallel_tool_calls and not choice.once
    free = free and choice.mode == "auto"
    if not format.opening:
        more = f"({json.dumps(format.between)} {call})*" if many else ""
        calls = f"{lark.optional(PYTHON_TAG)} {call} {more}"
        return [calls, r"/\s*[^{\s](?s:.*)/"] if free else [calls]
    rest = lark.rule(f'"\\n" {call} "\\n" {lark.marker(format.closing)}')
    if free:
        called = f"{lark.through(format.opening)} {rest}"
        return [f"({called})* {_ANY}"] if many else [called, _ANY]
    call = f"{lark.marker(format.opening)} {rest}"
    return [f"{call} ({json.dumps(format.between)} {call})*" if many else call]


def _arguments(lark: _Lark, function: Function, param: str) -> str:
    schema = {"type": "object", **(function.parameters or _NO_PARAMETERS)}
    if schema["type"] != "object":
        raise RequestError("should be a schema of the type object", param=param)
    return lark.json(schema, param, lenient=not function.strict)
