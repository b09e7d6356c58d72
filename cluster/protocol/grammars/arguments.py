"""The grammar of a function's arguments, in the syntax of a format."""

import json
from collections.abc import Callable
from typing import Any

from cluster.errors import RequestError
from cluster.protocol.grammars.lark import Lark
from cluster.protocol.tools import Function
from cluster.text.formats.arguments import referred, types_of
from cluster.text.formats.spelling import Keywords, Tags, as_json

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_ALL_TYPES = ["string", "number", "boolean", "null", "array", "object"]
_DEFINITIONS = "$defs", "definitions"
_KEY = r"/[a-zA-Z_][a-zA-Z0-9_.-]*/"
_MOST_CHARACTERS = 4_000_000  # Each argument that has a reference repeats the definitions.
# llguidance enforces these in JSON. Around other syntaxes we would have to, and don't.
_ONLY_IN_JSON = {
    "string": {"pattern", "format", "minLength", "maxLength"},
    "array": {"prefixItems"},
    "object": {"patternProperties", "minProperties", "maxProperties"},
}
_BRANCHING = {"anyOf", "oneOf", "allOf", "$ref"}
_SHAPING = {"properties", "required", "items", "enum", "const"}.union(*_ONLY_IN_JSON.values())


def arguments_rule(
    lark: Lark, function: Function, syntax: Tags | Keywords | None, param: str
) -> str:
    given = {"type": "object", **(function.parameters or _NO_PARAMETERS)}
    if given["type"] != "object":
        raise RequestError("should be a schema of the type object", param=param)
    schema = lark.checked(given, param, lenient=not function.strict)
    if not syntax:
        return lark.json(schema, lenient=not function.strict)
    try:
        return _Arguments(lark, syntax, schema, function.strict, param).whole()
    except RecursionError:
        raise RequestError("is nested too deeply", param=param) from None
    except (TypeError, AttributeError, ValueError):  # It hasn't been validated yet.
        raise RequestError("is not a valid JSON schema", param=param) from None


class _Arguments:
    def __init__(
        self, lark: Lark, syntax: Tags | Keywords, root: Any, strict: bool, param: str
    ) -> None:
        self._lark, self._syntax, self._root = lark, syntax, root
        self._strict, self._param = strict, param
        self._rules: dict[tuple[str, int], str] = {}  # by schema, which may refer to itself

    def whole(self) -> str:
        schema = self._root
        if "properties" not in schema and isinstance(target := referred(schema, schema), dict):
            schema = target
        self._pass_over(_BRANCHING & schema.keys())
        return self._lark.rule(self._object(schema) or '""')

    def _object(self, schema: Any) -> str:
        """Its properties come in the order in which a template writes them."""
        lark, syntax = self._lark, self._syntax
        self._pass_over(_ONLY_IN_JSON["object"] & schema.keys())
        opening, comma, closing = "", "", ""
        required = dict.fromkeys(schema.get("required", ()), True)
        properties = schema.get("properties", {})
        keys = [key for key in {**properties, **required} if properties.get(key) is not False]
        if isinstance(syntax, Keywords):
            opening, comma, closing = map(lark.text, (syntax.opening, syntax.comma, syntax.closing))
            keys = sorted(keys, key=str.lower) if syntax.quote else keys
        others = schema.get("additionalProperties", True)
        if not keys and others is not False:
            pair = self._pair(None, others)
            return f"{opening} ({pair} ({comma} {pair})*)? {closing}"
        first = later = ""  # all from here on, if none has been written and if one has
        for key in reversed(keys):
            pair = self._pair(key, properties.get(key, others))
            starting = f"{pair} {later}"
            first = lark.rule(starting if key in required else f"{starting} | {first or '()'}")
            later = lark.rule(f"({comma} {pair}){'' if key in required else '?'} {later}")
        return f"{opening} {first} {closing}".strip()

    def _pair(self, key: str | None, schema: Any) -> str:
        lark, syntax = self._lark, self._syntax
        if isinstance(syntax, Tags):
            before, after = syntax.before_key, syntax.before_value
            value = self._once("tagged", schema, self._tagged)
        else:
            before, after = "", syntax.equals
            value = self._quoted(schema) if syntax.quote else self._json(schema)
        if key is None:
            return lark.rule(f"{lark.text(before)} {_KEY} {lark.text(after)} {value}")
        return lark.rule(f"{lark.text(before + key + after)} {value}")

    def _tagged(self, schema: Any) -> str:
        """A value and the tag that ends it. A string is bare, and all else is JSON."""
        assert isinstance(self._syntax, Tags)
        lark, end = self._lark, self._syntax.after_value
        if "string" not in (types_of(schema, self._root) or {"string"}):
            return f"{self._json(schema)} {lark.text(end)}"
        if branches := self._branches(schema):
            return " | ".join(self._once("tagged", each, self._tagged) for each in branches)
        if values := _values(schema):
            texts = (value if isinstance(value, str) else as_json(value) for value in values)
            return " | ".join(lark.text(text + end) for text in texts)
        self._pass_over(_ONLY_IN_JSON["string"] & schema.keys())
        return f"{lark.through(end.strip())} {lark.text(end.partition(end.strip())[2])}"

    def _quoted(self, schema: Any) -> str:
        return self._once("quoted", schema, self._literal)

    def _literal(self, schema: Any) -> str:
        """A value in a syntax that has a mark around its strings, at any depth."""
        assert isinstance(self._syntax, Keywords)
        if branches := self._branches(schema):
            return " | ".join(map(self._quoted, branches))
        if values := _values(schema):
            return " | ".join(self._lark.text(self._syntax.value(value)) for value in values)
        kinds = schema.get("type", _ALL_TYPES)
        kinds = [kinds] if isinstance(kinds, str) else kinds
        return " | ".join(self._of_type(kind, schema, self._syntax) for kind in kinds)

    def _of_type(self, kind: str, schema: Any, syntax: Keywords) -> str:
        lark = self._lark
        self._pass_over(_ONLY_IN_JSON.get(kind, set()) & schema.keys())
        if kind == "string":
            return f"{lark.text(syntax.quote)} {lark.through(syntax.quote)}"
        if kind == "object":
            return self._object(schema)
        if kind != "array":
            return self._json(schema | {"type": kind})
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        if most == 0:
            return '"[" "]"'
        item = self._quoted(schema.get("items"))
        count = f"{{{max(0, least - 1)},{'' if most is None else int(most) - 1}}}"
        more = f"({lark.text(syntax.comma)} {item}){count}" if most != 1 else ""
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _branches(self, schema: Any) -> list[Any]:
        """The schemas of which it allows any."""
        if not (used := sorted(_BRANCHING & schema.keys())):
            return []
        branches = [referred(schema, self._root)] if used[0] == "$ref" else schema[used[0]]
        if used[1:] or _SHAPING & schema.keys() or (used == ["allOf"] and branches[1:]):
            self._pass_over(set(used))
        return list(branches[:1] if used[0] == "allOf" else branches)

    def _json(self, schema: Any) -> str:
        schema = schema if isinstance(schema, dict) else {}
        if '"$ref"' in (text := json.dumps(schema)):
            shared = {key: self._root[key] for key in _DEFINITIONS if key in self._root}
            schema, text = schema | shared, text + json.dumps(shared)
            local = sum(text.count(f'"$ref": "#/{key}/') for key in _DEFINITIONS)
            if local < text.count('"$ref": "'):  # It would point elsewhere without its root.
                self._pass_over({"$ref"})
                schema = {}
        if self._lark.size > _MOST_CHARACTERS:
            raise RequestError("is too large for this model's format of calls", param=self._param)
        return self._lark.json(schema, lenient=not self._strict)

    def _once(self, kind: str, schema: Any, body: Callable[[Any], str]) -> str:
        schema = schema if isinstance(schema, dict) else {}
        key = kind, id(schema) if schema else 0

        def named(name: str) -> str:
            self._rules[key] = name
            return body(schema)

        return self._rules.get(key) or self._lark.recursive(named)

    def _pass_over(self, keywords: set[str]) -> None:
        if keywords and self._strict:
            problem = f"{min(keywords)} can't be enforced here in this model's format of calls"
            raise RequestError(f"{problem}; leave it out, or turn strict off", param=self._param)


def _values(schema: Any) -> list[Any]:
    return [schema["const"]] if "const" in schema else list(schema.get("enum", ()))
