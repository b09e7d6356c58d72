"""Finds tool calls in a model's answer, as the text comes. What is no call stays text."""

import contextlib
import json
import re
from collections.abc import Collection
from typing import NamedTuple

from cluster.text.reasoning import started


class CallFormat(NamedTuple):
    """Each call is a JSON object with a name and arguments."""

    opening: str  # without one, calls can only begin the answer
    closing: str
    arguments: str  # their key
    between: str


HERMES = CallFormat("<tool_call>", "</tool_call>", "arguments", "\n")
LLAMA = CallFormat("", "", "parameters", "; ")
PYTHON_TAG = "<|python_tag|>"  # may come before Llama's calls

_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)')


class CallDelta(NamedTuple):
    number: int
    name: str | None  # in a call's first delta
    arguments: str


class _Nesting:
    """Follows JSON far enough to tell where an object ends."""

    def __init__(self) -> None:
        self.depth = 0
        self._quoted = self._escaped = False

    def push(self, character: str) -> None:
        if self._escaped:
            self._escaped = False
        elif self._quoted:
            self._quoted, self._escaped = character != '"', character == "\\"
        else:
            self._quoted = character == '"'
            self.depth += (character == "{") - (character == "}")


class CallParser:
    """Reads a character at a time, so the result doesn't depend on how the text was split."""

    def __init__(self, format: CallFormat, names: Collection[str], *, after_text: bool) -> None:
        """Without `after_text`, an answer that begins with anything else has no calls."""
        self.count, self.unfinished = 0, False
        self._format, self._names = format, names
        self._after_text = after_text and bool(format.opening)
        self._read = self._outside
        self._held = ""  # text, unless it turns out to belong to a call
        self._object, self._nesting = "", _Nesting()
        self._text, self._deltas = list[str](), list[CallDelta]()

    def push(self, text: str, *, last: bool = False) -> tuple[str, list[CallDelta]]:
        for character in text:
            self._read(character)
        if last:
            unsaid = self._held + self._object
            after_call = self.count and self._is_leftover(unsaid)
            self._text.append("" if after_call else unsaid)
        result = "".join(self._text), self._deltas
        self._text, self._deltas = [], []
        return result

    def _is_leftover(self, text: str) -> bool:
        return self._format.closing.startswith(text.strip().strip(";"))

    def _outside(self, character: str) -> None:
        opening, closing, _, between = self._format
        leads = [opening] if opening else ["", PYTHON_TAG, *[between.strip()] * bool(self.count)]
        ends = [closing] if closing and self.count else []
        if character == "{" and self._held.strip() in leads:
            self._read = self._heading
            self._heading(character)
            return
        self._held += character
        text = self._held.lstrip()
        if text in ends:
            self._held = ""
        elif text.rstrip() not in leads and not any(m.startswith(text) for m in leads + ends):
            self._release()

    def _release(self) -> None:
        """What is held is text, but for an end that could lead to a call."""
        safe = len(self._held)
        if self._after_text:
            safe = len(self._held[: started(self._held, self._format.opening)].rstrip())
        else:
            self._read = self._plain
        self._text.append(self._held[:safe])
        self._held = self._held[safe:]

    def _heading(self, character: str) -> None:
        self._object += character
        self._nesting.push(character)
        head = character == "{" and self._nesting.depth == 2 and _HEAD.match(self._object)
        if head and self._is_call(head[1]):
            self._begin(head[1], "{")
            self._read, self.unfinished = self._arguments, True
        elif not self._nesting.depth:
            self._whole_object()

    def _whole_object(self) -> None:
        """One whose keys come in another order, or that has no arguments, or that is no call."""
        self._read = self._outside
        with contextlib.suppress(ValueError, KeyError, RecursionError):
            call = json.loads(self._object)
            name, arguments = call.pop("name"), call.get("arguments", call.get("parameters", {}))
            known = call.keys() <= {"arguments", "parameters", "type"}
            known &= bool(self._format.opening or call.keys() - {"type"})
            if isinstance(name, str) and known and self._is_call(name):
                text = arguments if isinstance(arguments, str) else json.dumps(arguments)
                return self._begin(name, text)
        self._held, self._object = self._held + self._object, ""
        return self._release()

    def _arguments(self, character: str) -> None:
        self._nesting.push(character)
        earlier = self._deltas.pop() if self._deltas else CallDelta(self.count - 1, None, "")
        self._deltas.append(earlier._replace(arguments=earlier.arguments + character))
        if self._nesting.depth == 1:
            self._read, self.unfinished = self._ending, False

    def _ending(self, character: str) -> None:
        if character == "<" and self._format.closing:  # The model forgot the last brace.
            self._nesting, self._read = _Nesting(), self._outside
            self._outside(character)
        else:
            self._nesting.push(character)
            self._read = self._ending if self._nesting.depth else self._outside

    def _plain(self, character: str) -> None:
        self._text.append(character)

    def _is_call(self, name: str) -> bool:
        """Without an opening mark, only the name tells a call from an answer in JSON."""
        return bool(self._format.opening) or name in self._names

    def _begin(self, name: str, arguments: str) -> None:
        self._deltas.append(CallDelta(self.count, name, arguments))
        self._held, self._object, self.count = "", "", self.count + 1
