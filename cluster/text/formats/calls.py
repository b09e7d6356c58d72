"""Finds tool calls in a model's answer, as the text comes. What is no call stays text."""

import json
import re
from collections.abc import Mapping
from itertools import groupby
from typing import Any, NamedTuple

from cluster.text.formats.arguments import read_json, read_keywords, read_tags
from cluster.text.formats.reader import Reader, Reading, parts_of
from cluster.text.formats.spelling import SLOT, CallFormat, Keywords, Tags, as_text

_NAME = r"[\w.:/-]"
_MEMBERS = {
    "name": "name",
    "tool_name": "name",
    "arguments": "arguments",
    "parameters": "arguments",
    "id": "id",
    "tool_call_id": "number",
    "type": "type",
}


class CallDelta(NamedTuple):
    number: int
    name: str | None  # in a call's first delta
    arguments: str
    id: str = ""  # there too, if the model wrote one


class CallParser:
    def __init__(self, format: CallFormat, tools: Mapping[str, Any], *, after_text: bool) -> None:
        """`tools` has each one's schema, by its name.

        Without `after_text`, an answer that begins with anything else has no calls.
        """
        self.count, self.unfinished = 0, False
        self._format, self._tools = format, tools
        self._after_text = after_text and bool(format.triggers)
        self._text, self._deltas = list[str](), list[CallDelta]()
        self._reader, self._space = Reader(), ""
        self._reading = self._answer()

    def push(self, text: str, *, last: bool = False) -> tuple[str, list[CallDelta]]:
        self._reader.feed(text, last)
        next(self._reading, None)
        calls = [list(group) for _, group in groupby(self._deltas, lambda delta: delta.number)]
        said, self._deltas = "".join(self._text), []
        self._text.clear()
        return said, [c[0]._replace(arguments="".join(d.arguments for d in c)) for c in calls]

    def _answer(self) -> Reading[None]:
        reader, format, say = self._reader, self._format, self._text.append
        starts = re.escape("".join(trigger[0] for trigger in format.triggers))
        said = called = False  # whether there has been text, and whether a call came last
        while True:
            space = yield from reader.spaces()
            if called and (yield from self._leftover()):
                continue
            if not (yield from reader.peek()):
                say("" if called else space)
                return
            read = reader.copy = []
            listed = called and bool(format.opening)
            if listed or not format.triggers or (yield from reader.sees(*format.triggers)):
                before, quiet = self.count, called or not said or format.gap
                yield from self._call("" if quiet else space)
                if called := self.count > before:
                    continue
            reader.copy, said, called = None, True, False
            say(space + ("".join(read) or (yield from reader.character())))
            if not self._after_text:
                yield from reader.stream(r"[\s\S]", say)
            yield from reader.stream(rf"[^\s{starts}]", say)

    def _leftover(self) -> Reading[bool]:
        """Reads a part of what follows a call, or as much of one as the output has room for."""
        reader, format = self._reader, self._format
        after = format.call.rpartition("}" if format.is_object else "ARGS")[2]
        parts = parts_of(" ".join([after, format.between or "", format.closing, *format.optional]))
        return bool((yield from reader.take(*parts))) or reader.take_cut(parts)

    def _call(self, space: str) -> Reading[None]:
        """Begins one, unless this turns out to be none. `space` is text if it does."""
        reader, format, self._space = self._reader, self._format, space
        before = format.call.partition("{" if format.is_object else "NAME")[0]
        while (yield from reader.take(*format.optional)):
            yield from reader.spaces()
        lead = format.opening + before
        if trigger := (yield from reader.take(*format.triggers)):
            lead = lead.split(trigger, 1)[-1]
        yield from reader.skip(lead)
        yield from reader.spaces()
        yield from self._object() if format.is_object else self._named()

    def _named(self) -> Reading[None]:
        reader, syntax = self._reader, self._format.arguments
        _, *slots = SLOT.split(self._format.call)  # each slot, and the text that follows it
        found = {}
        for slot, text in zip(slots[:-2:2], slots[1:-2:2], strict=True):
            found[slot] = yield from reader.span(_NAME)
            yield from reader.skip(text)
        yield from reader.spaces()
        starts = [syntax[0] if syntax else "{"]
        starts += parts_of(slots[-1]) if isinstance(syntax, Tags) else []
        if self._is_call(name := found["NAME"]) and (yield from reader.sees(*starts)):
            yield from self._streamed(name, found.get("ID", ""))

    def _object(self) -> Reading[None]:
        """Its arguments are streamed if all else that the caller needs comes before them."""
        reader, members = self._reader, dict[str, str]()
        begun, wants_id = False, "ID" in SLOT.findall(self._format.call)
        mark = yield from reader.take("{")
        while mark in ("{", ","):
            key = _MEMBERS.get(str(_parsed((yield from self._value()))))
            if not ((key or begun) and (yield from reader.take(":"))):
                return
            yield from reader.spaces()
            name = _parsed(members.get("name", ""))
            ready = key == "arguments" and not (begun or wants_id) and self._is_call(name)
            if ready and (yield from reader.sees("{")):
                begun = True
                yield from self._streamed(name, "")
                yield from reader.spaces()
            else:
                members[str(key)] = yield from self._value()
            mark = yield from reader.take(",", "}")
        if mark and not begun:
            self._whole(members)

    def _whole(self, members: dict[str, str]) -> None:
        name, written = _parsed(members.get("name", "")), members.get("arguments", "{}")
        arguments = _parsed(written)
        sure = self._format.triggers or "arguments" in members
        if sure and self._is_call(name) and (arguments is not None or written == "null"):
            id = as_text(_parsed(members.get("id", '""')))
            self._begin(name, id)
            self._add(written if isinstance(arguments, dict) else as_text(arguments or {}))

    def _value(self) -> Reading[str]:
        parts: list[str] = []
        yield from self._reader.spaces()
        yield from read_json(self._reader, parts.append)
        yield from self._reader.spaces()
        return "".join(parts)

    def _streamed(self, name: str, id: str) -> Reading[None]:
        reader, syntax = self._reader, self._format.arguments
        self._begin(name, id)
        self.unfinished = True
        if isinstance(syntax, Tags):
            ended = yield from read_tags(reader, syntax, self._tools.get(name), self._add)
        elif isinstance(syntax, Keywords):
            ended = yield from read_keywords(reader, syntax, self._add)
        else:
            ended = yield from read_json(reader, self._add)
        self.unfinished = not ended

    def _is_call(self, name: object) -> bool:
        """Without a trigger, only the name tells a call from an answer that looks like one."""
        if not isinstance(name, str):
            return False
        return bool(name) if self._format.triggers else name in self._tools

    def _begin(self, name: str, id: str) -> None:
        self._text.append(self._space)
        self._deltas.append(CallDelta(self.count, name, "", id))
        self._reader.copy, self.count = None, self.count + 1

    def _add(self, arguments: str) -> None:
        if arguments:
            self._deltas.append(CallDelta(self.count - 1, None, arguments))


def _parsed(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None
