"""The grammar of a request's output, in llguidance's Lark: thinking, then JSON or tool calls."""

import json
from collections import Counter
from collections.abc import Mapping

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from cluster.errors import RequestError
from cluster.protocol.grammars.calls import calls_rule, text_rule
from cluster.protocol.grammars.lark import Lark
from cluster.protocol.options import Options
from cluster.protocol.schemas import check_grammar
from cluster.text.formats.spelling import CallFormat, as_json
from cluster.text.reasoning import THINK, Stage, Thinking


def _is_enforced(options: Options) -> bool:
    """Whether calls need a grammar, rather than just being parsed."""
    choice, tools = options.tool_choice, options.offered_tools
    strict = any(tool.function.strict for tool in tools) or not options.parallel_tool_calls
    formatted = options.is_structured
    return bool(tools) and (choice.mode == "required" or bool(choice.names) or strict or formatted)


def build_grammar(
    tenant: str,
    options: Options,
    format: CallFormat,
    stage: Stage,
    added: Mapping[str, int],
    marks: Thinking = THINK,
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
        grammar = _grammar(lark := Lark(added, loosened), options, format, marks, stage)
        if not (given or options.structured_outputs.given):
            return grammar
        if not (faults := check_grammar(tenant, given, lark.parts, grammar)):
            return grammar
        for param, problem in faults.items():
            if param not in lark.loosenable:
                raise RequestError(problem, param=param)
        loosened.update(faults.keys())


def _answer(lark: Lark, options: Options) -> str:
    asked, param = options.structured_outputs, "structured_outputs"
    if (schema := options.schema_of_answer) is not None:
        param = param if asked.given else "response_format"
        return lark.json(lark.checked(schema, param, lenient=False), lenient=False)
    try:
        if asked.grammar:
            own = any_to_lark(asked.grammar)
        elif asked.regex:
            own = f"start: /{regex_to_lark(asked.regex, '')}/"
        else:
            own = "start: " + " | ".join(map(as_json, asked.choice or ()))
    except Exception as error:  # The converter raises plain exceptions.
        raise RequestError(f"should be GBNF or Lark: {error!s:.200}", param=param) from None
    lark.parts[param] = own
    return lark.rule(f"%lark {{\n{own}\n}}")


def _grammar(
    lark: Lark, options: Options, format: CallFormat, marks: Thinking, stage: Stage
) -> str:
    answer, answers = _answer(lark, options) if options.is_structured else "", []
    if _is_enforced(options):
        free = not answer and options.tool_choice.mode == "auto"
        answers.append(calls_rule(lark, options, format, after_text=free))
        answer = text_rule(format) if free else answer
    if answer and options.tool_choice.mode != "required":
        header = "" if stage is Stage.ANSWERING else lark.text(marks.answer)
        before, after = (lark.optional(*(pair[at] for pair in marks.wrappers)) for at in (0, 1))
        answers.append(f"{header} {before} {answer} {after}")
    if not answers:
        return ""
    for param in "ignore_eos", "min_tokens":
        if getattr(options, param):
            raise RequestError("can't go with a structured output or enforced tools", param=param)
    thinking = ""
    if stage in (Stage.UNDECIDED, Stage.THINKING):
        between = lark.text(marks.restart) or r"/[ \n]{1,2}/?"
        thinking = f"{lark.through(marks.closing)} {between}"
    if stage is Stage.UNDECIDED:
        newline = "" if marks.restart else r'"\n"?'  # GLM-4.5 begins with one.
        thinking = f"({newline} {lark.text(marks.opening)} {thinking})?"
    return "\n".join([f"start: {thinking} ({' | '.join(answers)})", *lark.rules])
