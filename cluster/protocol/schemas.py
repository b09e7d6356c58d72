"""Checks a caller's JSON schema. Each function returns what is wrong with it, or nothing."""

import json
from functools import lru_cache
from typing import Any

from jsonschema import Draft7Validator, validators
from llguidance import LLMatcher

from actors.worker.grammar import LIMITS

# llguidance follows references on the native stack, which overflows at about three times this.
MAX_REFERENCE_DEPTH = 1500


def _meta_validator() -> Any:
    """Lets through what any draft allows. Checking for repeats would take quadratic time."""
    meta = {key: value for key, value in Draft7Validator.META_SCHEMA.items() if key[0] != "$"}
    known = {k: v for k, v in meta["properties"].items() if not k.startswith("exclusiveM")}
    meta["properties"] = known | {"$defs": known["definitions"]}
    checks = {name: f for name, f in Draft7Validator.VALIDATORS.items() if name != "uniqueItems"}
    return validators.create({}, checks)(meta)


_META = _meta_validator()


@lru_cache(256)
def invalid(text: str) -> str:
    try:
        error = next(_META.iter_errors(json.loads(text)), None)
    except RecursionError:
        return "is nested too deeply"
    where = f"at {error.json_path:.100}, {error.message:.200}" if error else ""
    return where and f"is not a valid JSON schema: {where}"


@lru_cache(256)
def unenforceable(text: str) -> str:
    if problem := invalid(text):
        return problem
    if _reference_depth(json.loads(text)) > MAX_REFERENCE_DEPTH:
        return "is too large: it refers to too many definitions"
    grammar = f'{{"grammars": [{{"json_schema": {text}}}]}}'
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=LIMITS)
    return f"the schema can't be enforced: {' '.join(messages[0].split()):.300}" if failed else ""


def _reference_depth(schema: object) -> int:
    """A bound on how deep its references can lead, since a path enters each target once."""
    deepest: dict[tuple[int, str], int] = {}
    left = [(schema, 1, 0)]
    while left:
        node, depth, scope = left.pop()
        if isinstance(node, dict):
            if any(isinstance(node.get(key), str) for key in ("$id", "id")):
                scope = id(node)  # in which the same reference means another target
            if isinstance(target := node.get("$ref"), str):
                deepest[scope, target] = max(depth, deepest.get((scope, target), 0))
            node = list(node.values())
        left += [(child, depth + 1, scope) for child in node] if isinstance(node, list) else []
    return sum(deepest.values())
