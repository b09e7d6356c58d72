"""Collects the rules of a grammar in llguidance's Lark."""

import json
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from cluster.protocol.formats import without
from cluster.text.formats.spelling import MARK, as_json

ANY = "/(?s:.*)/"
# What llguidance can't pass over by itself is dropped: first patterns, then all but the type.
_LOOSER: list[Callable[[Any], Any]] = [
    lambda schema: without(schema, "pattern", "patternProperties"),
    lambda schema: {"type": schema.get("type", "object")},
]


class Lark:
    def __init__(self, added: Mapping[str, int], loosened: Counter[str]) -> None:
        """`loosened` counts how often each field's schema has failed to compile."""
        self.rules: list[str] = []
        self.size = 0  # of the rules, in characters
        self.parts: dict[str, str] = {}  # the caller's own grammars, by the field that gave each
        self.loosenable: set[str] = set()
        self._added, self._loosened = added, loosened
        self._through: dict[str, str] = {}

    def rule(self, body: str, attributes: str = "") -> str:
        self.rules.append(f"{(name := f'r{len(self.rules)}')}{attributes}: {body}")
        self.size += len(body)
        return name

    def recursive(self, body: Callable[[str], str]) -> str:
        """A rule whose `body` is made from its own name."""
        at, name = len(self.rules), self.rule("")
        self.rules[at] = f"{name}: {body(name)}"
        return name

    def checked(self, schema: Mapping[str, Any], param: str, *, lenient: bool) -> Mapping[str, Any]:
        """As much of a caller's schema as will be enforced. It is noted for the trial.

        With `lenient`, keywords that can't be enforced are passed over, rather than refused.
        """
        if lenient and (failures := self._loosened[param]) < len(_LOOSER):
            self.loosenable.add(param)
        for loosen in _LOOSER[: failures if lenient else 0]:
            schema = loosen(schema)
        self.parts[param] = f"start: {_json(schema, lenient)}"
        return schema

    def json(self, schema: Mapping[str, Any], *, lenient: bool) -> str:
        return self.rule(_json(schema, lenient))

    def text(self, text: str) -> str:
        """Each mark that has a token is that token: llguidance doesn't match those as text."""
        terms, plain = [], ""
        for at, part in enumerate(MARK.split(text)):
            if at % 2 and part in self._added:
                terms += [as_json(plain)] * bool(plain) + [f"<[{self._added[part]}]>"]
            plain = "" if at % 2 and part in self._added else plain + part
        return " ".join(terms + [as_json(plain)] * bool(plain))

    def through(self, mark: str) -> str:
        """Any text, up to and including the first `mark`."""
        if mark not in self._through:
            spelled = self.rule(f"{ANY} {as_json(mark)}", "[lazy]")
            own = f"({spelled} | {ANY} {self.text(mark)})"
            self._through[mark] = own if mark in self._added else spelled
        return self._through[mark]

    def optional(self, *tokens: str) -> str:
        return " ".join(f"{self.text(token)}?" for token in tokens if token in self._added)


def _json(schema: Mapping[str, Any], lenient: bool) -> str:
    # With free whitespace, a model can go on writing it for ever.
    layout = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    settings = {**layout, "lenient": lenient, "coerce_one_of": lenient}
    return f"%json {json.dumps({**schema, 'x-guidance': settings})}"
