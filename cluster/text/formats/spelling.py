"""What describes a format. Its parser, its grammar and its writer all work from this."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cluster.validation import Json

SLOT = re.compile(r"(NAME|ARGS(?!\])|(?<!_)ID|NUMBER)")
MARK = re.compile(r"(<[^<>]+>|\[/?[A-Z_]+\])")  # what a tokenizer may have a token for
SHORT_ID = re.compile("[a-zA-Z0-9]{9}")


class Tags(NamedTuple):
    """Each argument is bare text between tags. Only the tool's schema tells its type."""

    before_key: str
    before_value: str
    after_value: str

    def write(self, arguments: Json) -> str:
        return "".join(
            f"{self.before_key}{key}{self.before_value}{as_text(value)}{self.after_value}"
            for key, value in arguments.items()
        )


class Keywords(NamedTuple):
    """Arguments are literals after bare keys, as in a programming language."""

    opening: str
    equals: str
    comma: str
    closing: str
    quote: str = ""  # a mark around strings, which then have no escapes; else values are JSON

    def write(self, arguments: Json) -> str:
        keys = sorted(arguments, key=str.lower) if self.quote else arguments
        pairs = (f"{key}{self.equals}{self.value(arguments[key])}" for key in keys)
        return self.opening + self.comma.join(pairs) + self.closing

    def value(self, value: Any) -> str:
        if not self.quote or not isinstance(value, str | list | dict):
            return as_json(value)
        if isinstance(value, list):
            return f"[{self.comma.join(map(self.value, value))}]"
        return self.write(value) if isinstance(value, dict) else self.quote + value + self.quote


@dataclass(frozen=True)
class CallFormat:
    """A turn's calls are `opening`, then each `call` with `between` them, then `closing`."""

    call: str  # with slots for its NAME and ARGS, and perhaps its ID or its NUMBER in the turn
    triggers: tuple[str, ...] = ()  # what begins calls; with none, they can only begin the answer
    opening: str = ""
    between: str | None = ""  # None if a turn has one call at most
    closing: str = ""
    arguments: Tags | Keywords | None = None  # None for JSON
    gap: str = ""  # what a template puts between text and calls
    optional: tuple[str, ...] = ()  # tokens that a model may put around its calls
    ends: tuple[str, ...] = ()  # tokens with which it waits for the results
    variant: str = ""  # another way to write `call`, which a grammar allows
    short_ids: bool = False  # nine letters and digits

    @property
    def is_object(self) -> bool:
        """Whether the name and the arguments are members of one JSON object."""
        return '"NAME"' in self.call

    @property
    def marks(self) -> list[str]:
        parts = self.opening, self.call, self.closing, *self.triggers, *self.optional
        return MARK.findall(" ".join([*parts, *(self.arguments or ())]))

    def write(self, calls: Sequence[Json]) -> str:
        """`calls` are as a message has them."""
        written = (self._write(number, call) for number, call in enumerate(calls))
        return self.opening + (self.between or "").join(written) + self.closing

    def _write(self, number: int, call: Json) -> str:
        name, given = call["function"]["name"], call["function"]["arguments"]
        own = self.arguments if isinstance(given, dict) else None
        arguments = own.write(given) if own else as_text(given)
        slots = {"NAME": name, "ARGS": arguments, "ID": call.get("id", ""), "NUMBER": number}
        return SLOT.sub(lambda slot: str(slots[slot[0]]), self.call)


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def as_text(value: object) -> str:
    return value if isinstance(value, str) else as_json(value)
