"""The grammar of an answer that may be tool calls, or has to be."""

import re

from cluster.protocol.grammars.arguments import arguments_rule
from cluster.protocol.grammars.lark import ANY, Lark
from cluster.protocol.options import Options
from cluster.text.formats.spelling import SHORT_ID, SLOT, CallFormat

# Until a call has its name, every tool's schema is followed at once, and a mask's work is bounded.
_MOST_UNNAMED = 8
_SLOTS = {"ID": f"/{SHORT_ID.pattern}/", "NUMBER": "/[0-9]{1,4}/"}


def calls_rule(lark: Lark, options: Options, format: CallFormat, *, after_text: bool) -> str:
    """One call or more. With `after_text`, in a format that has triggers, text may come first."""
    choice, arguments = options.tool_choice, {}
    for index, tool in enumerate(options.tools):
        if not choice.names or tool.function.name in choice.names:
            param = f"tools.{index}.function.parameters"
            rule = arguments_rule(lark, tool.function, format.arguments, param)
            arguments[tool.function.name] = rule
    spellings = [each for each in (format.call, format.variant) if each]
    if len(arguments) > _MOST_UNNAMED:
        spellings = [each for each in spellings if each.index("NAME") < each.index("ARGS")]
    lead = _shared_start(spellings)  # A trigger may be a part of it.
    forms = (
        _spelled(lark, spelling.removeprefix(lead), name, rule)
        for spelling in spellings
        for name, rule in arguments.items()
    )
    call, start = lark.rule(" | ".join(forms)), format.opening + lead
    many = options.parallel_tool_calls and not choice.once and format.between is not None
    more = f"({lark.text(f'{format.between}{lead}')} {call})*" if many else ""
    rest = f"{call} {more} {lark.text(format.closing)} {lark.optional(*format.optional[-1:])}"
    if not (after_text and format.triggers and start.startswith(format.triggers[0])):
        return f"{lark.optional(*format.optional)} {lark.text(start)} {rest}"
    begun = " | ".join(
        f"{lark.through(trigger)} {lark.text(_after(trigger, start, format))}"
        for trigger in format.triggers
    )
    if many and not (format.opening or format.ends):  # Text may come between the calls, too.
        return f"(({begun}) {call})+ {ANY}"
    return f"({begun}) {rest}"


def text_rule(format: CallFormat) -> str:
    """An answer without calls. Beside the rule for calls, it ends at a trigger."""
    if format.triggers:
        return ANY
    return rf"/\s*[^{re.escape((format.opening + format.call)[0])}\s](?s:.*)/"


def _shared_start(spellings: list[str]) -> str:
    starts = {SLOT.split(spelling)[0] for spelling in spellings}
    return starts.pop() if len(starts) == 1 else ""


def _after(trigger: str, start: str, format: CallFormat) -> str:
    """A trigger is either a later part of the start, or stands in for the first trigger."""
    return start.partition(trigger if trigger in start else format.triggers[0])[2]


def _spelled(lark: Lark, spelling: str, name: str, arguments: str) -> str:
    slots, terms, text = _SLOTS | {"ARGS": arguments}, list[str](), ""
    for at, part in enumerate(SLOT.split(spelling)):
        if at % 2 and part != "NAME":
            terms, text = [*terms, lark.text(text), slots[part]], ""
        else:
            text += name if at % 2 else part
    return " ".join([*terms, lark.text(text)])
