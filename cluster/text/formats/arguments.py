"""Reads a call's arguments in each syntax, and writes them as JSON while they come.

Each reader returns whether it saw their end.
"""

import contextlib
import json
import re
from typing import Any

from cluster.text.formats.reader import Reader, Reading, Sink, parts_of
from cluster.text.formats.spelling import Keywords, Tags, as_json

_WORDS = {"True": "true", "False": "false", "None": "null"}
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_TYPES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_MOST_BRANCHES = 64  # that are looked at to find an argument's types


def read_json(reader: Reader, sink: Sink) -> Reading[bool]:
    """One value, as it is written."""
    if (yield from reader.peek()) not in ('"', "{", "["):
        yield from reader.stream(r"[\w.+-]", sink)
        return True
    depth, quoted = 0, False
    while character := (yield from reader.character()):
        sink(character)
        if character == "\\":
            sink((yield from reader.character()))
        quoted ^= character == '"'
        depth += (character in "{[") - (character in "}]")
        if not (depth or quoted):
            return True
        yield from reader.stream(r'[^"\\]' if quoted else r'[^"{}\[\]]', sink)
    return False


def read_tags(reader: Reader, tags: Tags, schema: Any, sink: Sink) -> Reading[bool]:
    after_key, *before_value = parts_of(tags.before_value)
    ends = tags.after_value.rstrip(), tags.after_value.strip()
    comma = ""
    sink("{")
    while (yield from reader.take(tags.before_key)):
        name, value = list[str](), list[str]()
        if not (yield from reader.through((after_key,), name.append)):
            return False
        yield from reader.skip("".join(before_value))
        if tags.before_value.endswith("\n"):
            yield from reader.take("\n")
        key = "".join(name).strip()
        sink(f"{comma}{as_json(key)}: ")
        types = types_of(_member(_member(schema, "properties"), key), schema)
        if types == {"string"}:
            if not (yield from _read_text(reader, ends, sink)):
                return False
        elif (yield from reader.through(ends, value.append)):
            sink(_typed("".join(value), types))
        else:
            return False
        comma = ", "
        yield from reader.spaces()
    if more := bool((yield from reader.peek())):
        sink("}")
    return more


def read_keywords(reader: Reader, syntax: Keywords, sink: Sink) -> Reading[bool]:
    yield from reader.take(syntax.opening)
    depth, comma = 1, ""  # A comma is held, since JSON has none after the last item.
    sink("{")
    while depth:
        yield from reader.spaces()
        if mark := (yield from reader.take(*")]},:=")):
            depth -= mark in ")]}"
            comma = ", " if mark == "," else ""
            sink({",": "", ":": ": ", "=": ": ", ")": "]"}.get(mark, mark) if depth else "}")
            continue
        if not (yield from reader.peek()):
            return False
        sink(comma)
        comma = ""
        if mark := (yield from reader.take(*"([{")):
            depth += 1
            sink(mark.replace("(", "["))
        elif syntax.quote and (yield from reader.take(syntax.quote)):
            yield from _read_text(reader, (syntax.quote,), sink)
        elif mark := (yield from reader.take('"', "'")):
            yield from _read_escaped(reader, mark, sink)
        else:
            word = (yield from reader.span(r"[^()\[\]{},:=]")).strip()
            is_key = yield from reader.sees(":", "=")
            scalar = not is_key and _SCALAR.fullmatch(_WORDS.get(word, word))
            sink(scalar[0] if scalar else as_json(word))
    return True


def _read_text(reader: Reader, ends: tuple[str, ...], sink: Sink) -> Reading[bool]:
    sink('"')
    if ended := (yield from reader.through(ends, lambda text: sink(as_json(text)[1:-1]))):
        sink('"')
    return bool(ended)


def _read_escaped(reader: Reader, quote: str, sink: Sink) -> Reading[None]:
    """The rest of a string in Python or JSON."""
    sink('"')
    while mark := (yield from reader.through((quote, "\\"), lambda t: sink(as_json(t)[1:-1]))):
        if mark == quote:
            sink('"')
            return
        escaped = yield from reader.take(*"\"\\/bfnrtux'")
        sink({"": "\\\\", "'": "'", "x": "\\u00"}.get(escaped, f"\\{escaped}"))


def _typed(text: str, types: set[str]) -> str:
    """As JSON. What isn't of the types that the schema allows is left for the caller to see."""
    word = _WORDS.get(text.strip(), text.strip())
    with contextlib.suppress(ValueError, RecursionError):
        kind = _TYPES[type(json.loads(word, parse_constant=int))]  # which refuses NaN
        if kind in types - {"string"} or (types and "string" not in types):
            return word
        if not types and kind != "string":
            return word
    return as_json(text)


def types_of(schema: Any, root: Any) -> set[str]:
    """Those that a schema names, with integers as numbers. Empty if it names none."""
    types, branches = set[str](), [schema]
    for each in branches:
        if not isinstance(each, dict):
            continue
        named = each.get("type")
        types |= {str(name) for name in _listed(named) or [named] if name}
        values = [each["const"]] if "const" in each else _listed(each.get("enum"))
        types |= {_TYPES[type(value)] for value in values}
        if len(branches) < _MOST_BRANCHES:
            branches += [b for key in ("anyOf", "oneOf", "allOf") for b in _listed(each.get(key))]
            branches.append(referred(each, root))
    return {name.replace("integer", "number") for name in types}


def referred(schema: Any, root: Any) -> Any:
    """What its `$ref` points at, or None."""
    start, *path = str(schema.get("$ref")).split("/")
    for key in path:
        root = _member(root, key.replace("~1", "/").replace("~0", "~"))
    return root if start == "#" else None


def _member(schema: Any, key: str) -> Any:
    return schema.get(key) if isinstance(schema, dict) else None


def _listed(value: Any) -> list[Any]:
    return value[:_MOST_BRANCHES] if isinstance(value, list) else []
