"""Grammars, which llguidance enforces token by token.

It lets go of the GIL to compile and to compute a mask, but not to read a tokenizer or to consume
tokens. Copies of a matcher share a lexer, with its lock and its limits, so tenants share none.
"""

import json
import threading
import time
from collections import OrderedDict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import cast

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from cache.latest import Latest

# Fuel rather than time: it bounds compiling and each mask, and the same grammar always passes.
LIMITS = LLParserLimits(verbose_errors=False)
# A mask holds up its tenant's other masks, so a matcher has a budget of processor time.
FIRST_SECONDS, TOKEN_SECONDS = 0.25, 0.008
# Kept for each tenant, beside its latest. Compiled, a grammar may take a hundred times its text.
KEPT_GRAMMARS, KEPT_CHARACTERS = 32, 256 << 10
KEPT_TENANTS = 64
# A lexer grows during slow masks, by up to 200 MB a second, until it is full and fails them all.
SLOW_MASK_SECONDS, KEPT_GROWTH_SECONDS = 0.002, 0.2


class GrammarError(ValueError):
    pass


@dataclass
class _Compiled:
    matcher: LLMatcher | str  # or what is wrong, since failing takes as long as passing
    growth_seconds: float = 0.0


class Grammars:
    """One model's. Making it holds the GIL for long, so do that before serving."""

    def __init__(self, tokenizer_json: bytes, vocab_size: int, eos_ids: Collection[int]) -> None:
        self._tokenizer = _read_tokenizer(tokenizer_json, vocab_size, sorted(eos_ids))
        self._kept = Latest[str, OrderedDict[str, _Compiled]](KEPT_TENANTS)
        self._lock = threading.Lock()

    def matcher(self, grammar: str, tenant: str = "") -> "GrammarMatcher":
        """Slow: call it on a thread, and for one tenant on one at a time."""
        with self._lock:
            self._kept.put(tenant, kept := self._kept.get(tenant, OrderedDict()))
        while sum(each.growth_seconds for each in kept.values()) > KEPT_GROWTH_SECONDS:
            del kept[max(kept, key=lambda text: kept[text].growth_seconds)]
        kept[grammar] = compiled = kept.pop(grammar, None) or _Compiled(self._compile(grammar))
        while len(kept) > KEPT_GRAMMARS or sum(map(len, kept)) - len(grammar) > KEPT_CHARACTERS:
            kept.popitem(last=False)
        if isinstance(compiled.matcher, str):
            raise GrammarError(compiled.matcher)
        return GrammarMatcher(compiled)

    def _compile(self, grammar: str) -> LLMatcher | str:
        if isinstance(self._tokenizer, str):
            return self._tokenizer
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LIMITS)
        matcher.compute_bitmask()  # The first mask is the dearest, and some errors wait for it.
        return matcher.get_error()[:300] if matcher.is_error() else matcher


def _read_tokenizer(text: bytes, vocab_size: int, eos_ids: list[int]) -> LLTokenizer | str:
    """Or else what is wrong."""
    if not eos_ids:
        return "this model has no end-of-sequence token, which a grammar needs"
    try:
        return LLTokenizer(_without_metaspace(text.decode()), vocab_size, eos_ids)
    except ValueError as error:
        return f"grammars don't work with this tokenizer: {error}"


def _without_metaspace(text: str) -> str:
    """llguidance knows SentencePiece's mark for a space only in the form that Llama 2 has it."""
    if '"Metaspace"' not in text:
        return text
    fields = json.loads(text)
    if (decoder := fields.get("decoder") or {}).get("type") == "Metaspace":
        space = {"type": "Replace", "pattern": {"String": decoder["replacement"]}, "content": " "}
        fields["decoder"] = {"type": "Sequence", "decoders": [space, {"type": "ByteFallback"}]}
        # It tokenizes the text that a grammar forces, of which no space may be lost or added.
        fields |= {"normalizer": None, "pre_tokenizer": decoder | {"prepend_scheme": "never"}}
    return json.dumps(fields)


class GrammarMatcher:
    """One request's grammar."""

    def __init__(self, compiled: _Compiled) -> None:
        self.error = ""  # set once it can't go on
        self._compiled, self._consumed = compiled, 0
        self._seconds_left, self._slow = FIRST_SECONDS, False

    @cached_property
    def _matcher(self) -> LLMatcher:
        """A copy can be as large as the grammar's text, so a request that only waits has none."""
        return cast(LLMatcher, self._compiled.matcher).deep_copy()

    def allowed(self, output: Sequence[int]) -> bytes:
        """A bit for each token that may follow `output`, which only ever grows."""
        began, new = time.thread_time(), output[self._consumed :]
        for token in new:  # one by one, so that others get the GIL while a resumed one catches up
            self._matcher.consume_tokens([token])
        self._consumed, mask = len(output), self._matcher.compute_bitmask()
        self._slow = (seconds := time.thread_time() - began) > SLOW_MASK_SECONDS
        if self._slow:
            self._compiled.growth_seconds += seconds
        self._seconds_left += TOKEN_SECONDS * max(1, len(new)) - seconds
        self.error = self._matcher.get_error() if self._seconds_left > 0 else "too slow"
        return mask

    def forced(self) -> Sequence[int]:
        """The tokens that must follow the output of the last mask.

        This repeats a part of that mask's work while it holds the GIL, so not after a slow one.
        """
        return () if self._slow or self._matcher.is_stopped() else self._matcher.compute_ff_tokens()
