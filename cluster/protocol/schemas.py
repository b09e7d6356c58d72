"""Checks callers' JSON schemas, and tries their grammar where it can crash or hang harmlessly."""

import json
import re
import resource
import signal
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from typing import Any

from cachetools import LRUCache, cached
from jsonschema import Draft7Validator, validators
from llguidance import LLMatcher, LLTokenizer

from actors.worker.grammar import LIMITS
from cluster.errors import RequestError
from cluster.offload.forks import ForkLostError, forked

TRIAL_CPU_SECONDS, TRIAL_SECONDS = 30, 300
TRIAL_BYTES = 1 << 30
TRIAL_STACK = 4 << 20  # half of an engine's: llguidance follows references on it

ByField = Mapping[str, str]


def _digest(*args: object) -> bytes:
    return sha256(json.dumps(args).encode()).digest()


@cached(LRUCache(16_384), _digest, threading.Lock())
def check_grammar(tenant: str, schemas: ByField, parts: ByField, grammar: str) -> ByField:
    """Why some of a grammar's `parts` can't be enforced. Raises if one of `schemas` is invalid.

    It blocks. The answer is remembered for its tenant alone, or timing would tell of it.
    """
    try:
        return forked(_trial, schemas, parts, grammar)
    except ForkLostError:
        problem = "is too large: its grammar took too much time, memory or stack to compile"
        raise RequestError(problem, param=[*parts, *schemas][0].partition(".")[0]) from None


def _trial(schemas: ByField, parts: ByField, grammar: str) -> ByField:
    limits = {resource.RLIMIT_CPU: TRIAL_CPU_SECONDS, resource.RLIMIT_DATA: TRIAL_BYTES}
    for kind, most in (limits | {resource.RLIMIT_CORE: 0}).items():
        resource.setrlimit(kind, (most, most))
    signal.alarm(TRIAL_SECONDS)
    threading.stack_size(TRIAL_STACK)
    return ThreadPoolExecutor().submit(_compile, schemas, parts, grammar).result()


def _compile(schemas: ByField, parts: ByField, grammar: str) -> ByField:
    for param, text in schemas.items():
        if problem := _invalid(text):
            raise RequestError(problem, param=param)
    faults = {param: problem for param, part in parts.items() if (problem := _unenforceable(part))}
    if grammar and not faults:
        # All that an engine does. Only the engine, with its tokenizer, can refuse it.
        bytewise = re.sub(r"<\[\d+\]>", "<[256]>", grammar)
        LLMatcher(LLTokenizer("byte"), bytewise, log_level=0, limits=LIMITS).compute_bitmask()
    return faults


def _meta_validator() -> Any:
    """Lets through what any draft allows. Checking for repeats would take quadratic time."""
    meta = {key: value for key, value in Draft7Validator.META_SCHEMA.items() if key[0] != "$"}
    known = {k: v for k, v in meta["properties"].items() if not k.startswith("exclusiveM")}
    meta["properties"] = known | {"$defs": known["definitions"]}
    checks = {name: f for name, f in Draft7Validator.VALIDATORS.items() if name != "uniqueItems"}
    return validators.create({}, checks)(meta)


_META = _meta_validator()


def _invalid(text: str) -> str:
    try:
        error = next(_META.iter_errors(json.loads(text)), None)
    except RecursionError:
        return "is nested too deeply"
    where = f"at {error.json_path:.100}, {error.message:.200}" if error else ""
    return where and f"is not a valid JSON schema: {where}"


def _unenforceable(grammar: str) -> str:
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=LIMITS)
    return f"it can't be enforced: {' '.join(messages[0].split()):.300}" if failed else ""
