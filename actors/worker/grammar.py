"""Grammars, which llguidance enforces token by token."""

import threading
import time
from collections.abc import Collection, Sequence
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

# Fuel rather than time: it bounds compiling and each mask, and the same grammar always passes.
LIMITS = LLParserLimits(verbose_errors=False)
# A mask holds up its whole step, so a matcher has a budget of processor time.
FIRST_SECONDS, TOKEN_SECONDS = 0.25, 0.008


class GrammarError(ValueError):
    pass


class Grammars:
    """One model's. Compiling is slow, and lets go of the GIL: do it on a thread."""

    def __init__(self, tokenizer_json: bytes, vocab_size: int, eos_ids: Collection[int]) -> None:
        self._arguments = tokenizer_json, vocab_size, sorted(eos_ids)
        self._tokenizer: LLTokenizer | None = None
        self._lock = threading.Lock()
        self._compiled = lru_cache(64)(self._compile)

    def matcher(self, grammar: str) -> "GrammarMatcher":
        with self._lock:  # so that a burst of one grammar compiles it once
            return GrammarMatcher(self._compiled(grammar).deep_copy())

    def _compile(self, grammar: str) -> LLMatcher:
        text, vocab_size, eos_ids = self._arguments
        if not eos_ids:
            raise GrammarError("this model has no end-of-sequence token, which a grammar needs")
        try:
            self._tokenizer = self._tokenizer or LLTokenizer(text.decode(), vocab_size, eos_ids)
        except ValueError as error:
            raise GrammarError(f"grammars don't work with this tokenizer: {error}") from None
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LIMITS)
        matcher.compute_bitmask()  # The first mask is the dearest, and some errors wait for it.
        if matcher.is_error():
            raise GrammarError(matcher.get_error()[:300])
        return matcher


class GrammarMatcher:
    """One request's grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self.error = ""  # set once it can't go on
        self._matcher, self._consumed = matcher, 0
        self._seconds_left = FIRST_SECONDS

    def follow(self, output: Sequence[int]) -> None:
        if len(output) > self._consumed:
            self._matcher.consume_tokens(list(output[self._consumed :]))
            self._consumed = len(output)

    def allowed(self, output: Sequence[int]) -> bytes:
        """A bit for each token that may follow `output`, which only ever grows."""
        began = time.thread_time()
        self.follow(output)
        mask = self._matcher.compute_bitmask()
        self._seconds_left += TOKEN_SECONDS - (time.thread_time() - began)
        self.error = self._matcher.get_error() if self._seconds_left > 0 else "too slow"
        return mask
