"""Guesses a request's next tokens: what followed its last ones before, or what its grammar forces.

Tokens are kept as the characters of a string, so that a search is native, and always aligned.
"""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from actors.engine.request import RequestState
from cache.keys import BlockHash
from cache.latest import Latest
from cache.shares import Share

WINDOW = 16_384  # tokens that are searched: of a request, and of a root's outputs
KEPT_ROOTS = 16  # for each tenant
MOST_TOKENS = 17  # in a guess
# The classes of matches, by their least length, and how often one goes on until more is known.
LENGTHS, USUAL_RATES = (1, 2, 3, 4, 6, 9, 16), (0.15, 0.3, 0.45, 0.55, 0.65, 0.75, 0.9)
LEARNING_RATE = 0.1
_END = chr(0x10FFFF)  # of an output, and above any token


class Guess(NamedTuple):
    tokens: list[int]
    chances: list[float]  # that each is right, with all those before it


class RecentOutputs:
    """Kept on the terms of cached blocks, since a draft's speed tells what its source holds."""

    def __init__(self) -> None:
        self._texts: dict[tuple[str, str], Latest[BlockHash, str]] = {}

    def of(self, request: RequestState) -> str:
        roots = self._texts.get((request.tenant, request.generation))
        return "" if roots is None else roots.get(request.root, "")

    def add(self, request: RequestState) -> None:
        """With the end of its prompt, by which the start of a like answer is found."""
        first = max(len(request.prompt) - LENGTHS[-1], len(request.tokens) - WINDOW)
        text = self.of(request) + _text(request.tokens[max(first, _after_images(request)) :]) + _END
        roots = self._texts.setdefault((request.tenant, request.generation), Latest(KEPT_ROOTS))
        roots.put(request.root, text[-WINDOW:])

    def keep(self, shares: Mapping[str, Share]) -> None:
        """Forget those of a tenant that was purged or deleted, or that may cache nothing."""
        allowed = {(tenant, share.generation) for tenant, share in shares.items() if share.cap}
        self._texts = {owner: roots for owner, roots in self._texts.items() if owner in allowed}


class Drafter:
    """One request's. It learns from every guess, whether or not a step had room for that."""

    def __init__(self, request: RequestState) -> None:
        self._request, self._text, self._seen = request, "", _after_images(request)
        self._rates = list(USUAL_RATES)
        self._last: list[tuple[str, int | None]] = []  # each token guessed, and its class if any

    def guess(self, recent: str) -> Guess:
        self._catch_up()
        forced = _text(self._request.forced[:MOST_TOKENS])
        text, wanted = self._text + forced, MOST_TOKENS - len(forced)
        length, end = _longest_match(text, text, len(text) - 1)
        found = (text[end : end + wanted] * wanted)[:wanted]  # One that reaches the end is a loop.
        if (other := _longest_match(text, recent, len(recent), length + 1))[0]:
            length, end = other
            found = recent[end : end + wanted].partition(_END)[0]
        kinds = [bisect_right(LENGTHS, length + n) - 1 for n in range(len(found))]
        self._last = [*((token, None) for token in forced), *zip(found, kinds, strict=True)]
        rates = [1.0] * len(forced) + [self._rates[kind] for kind in kinds]
        return Guess([*map(ord, forced + found)], [*accumulate(rates, mul)])

    def _catch_up(self) -> None:
        tokens = self._request.tokens
        new = _text(tokens[max(self._seen, len(tokens) - WINDOW) :])
        self._text, self._seen = (self._text + new)[-WINDOW:], len(tokens)
        for token, (guessed, kind) in zip(new, self._last, strict=False):
            if kind is not None:
                self._rates[kind] += LEARNING_RATE * ((token == guessed) - self._rates[kind])
            if token != guessed:
                break


def _longest_match(text: str, source: str, stop: int, least: int = 1) -> tuple[int, int]:
    """The length and the end of the last longest run in `source[:stop]` with which `text` ends.

    Each search goes on from where the one before stopped, so the source is read about once.
    """
    best, most = (0, len(source)), min(LENGTHS[-1], len(text))
    while least <= most and (start := source.rfind(text[-least:], 0, stop)) >= 0:
        stop = start + least
        while least < min(most, stop) and source[stop - least - 1] == text[-least - 1]:
            least += 1
        best, least = (least, stop), least + 1
    return best


def _text(tokens: Iterable[int]) -> str:
    return "".join(map(chr, tokens))


def _after_images(request: RequestState) -> int:
    """An image's tokens are never drafted: they may have no embedding of their own."""
    return request.images[-1].stop if request.images else 0
