"""Converts a long text a window at a time, since a tokenizer takes some 300 bytes a token."""

import math
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

WINDOW, MARGIN = 16_384, 256  # characters. Two windows overlap by three margins.
AT_ONCE = 4 * WINDOW


class TooManyTokensError(Exception):
    pass


def encode_texts(backend: Any, texts: list[str], most: float = math.inf) -> "list[array[int]]":
    """Without special tokens. Long texts are given up once they have over `most` together."""
    if sum(map(len, texts)) <= AT_ONCE:  # Unlike `encode`, the batch forms let go of the GIL.
        encodings = backend.encode_batch_fast(texts, add_special_tokens=False)
        return [array("I", each.ids) for each in encodings]
    encoded = [array("I") for _ in texts]
    for text, tokens in zip(texts, encoded, strict=True):
        for more in _tokens_by_window(backend, text):
            if most < 0:
                raise TooManyTokensError
            tokens.extend(more)
            most -= len(more)
    return encoded


def encode_heads(backend: Any, texts: list[str], most: float) -> "list[array[int]]":
    """As `encode_texts`, but each long text is cut somewhere past `most` tokens."""
    if sum(map(len, texts)) <= AT_ONCE:
        return encode_texts(backend, texts)
    encoded = [array("I") for _ in texts]
    for text, tokens in zip(texts, encoded, strict=True):
        for more in _tokens_by_window(backend, text):
            tokens.extend(more)
            if len(tokens) > most:
                break
    return encoded


def in_groups(texts: Iterable[str]) -> Iterator[list[str]]:
    """Each is few enough to encode at once, or is one long text."""
    group, size = list[str](), 0
    for text in texts:
        if group and size + len(text) > AT_ONCE:
            yield group
            group, size = [], 0
        group.append(text)
        size += len(text)
    yield group


def text_by_window(backend: Any, tokens: Sequence[int]) -> Iterator[str]:
    """Each window is decoded after the one before it, and ends with a whole character if it can."""

    def decode(start: int, stop: int) -> str:
        return str(backend.decode_batch([tokens[start:stop]], skip_special_tokens=False)[0])

    before = start = 0
    while start < len(tokens):
        stops = range(start + WINDOW, start + WINDOW + 16)
        whole = (n for n in stops if not decode(start, n).endswith("\N{REPLACEMENT CHARACTER}"))
        stop = next(whole, stops[0])
        yield decode(before, stop)[len(decode(before, start)) :]
        before, start = start, stop


class _Window:
    def __init__(self, backend: Any, text: str, start: int, stop: int) -> None:
        (encoding,) = backend.encode_batch([text[start:stop]], add_special_tokens=False)
        self.start, self.stop, self.ids = start, stop, encoding.ids
        self.places = [start + begin for begin, _ in encoding.offsets]

    def index(self, place: int) -> int:
        return bisect_left(self.places, place)

    def between(self, start: int, stop: int) -> list[tuple[int, int]]:
        part = slice(self.index(start), self.index(stop))
        return list(zip(self.places[part], self.ids[part], strict=True))


def _tokens_by_window(backend: Any, text: str) -> Iterator[list[int]]:
    """Each starts at a token inside the one before, and they are joined where they agree.

    If they don't, the earlier one grows.
    """
    window, given = _Window(backend, text, 0, WINDOW), 0
    while window.stop < len(text):
        seam = window.stop - 2 * MARGIN, window.stop - MARGIN
        if ours := window.between(*seam):
            start = window.places[max(0, window.index(seam[0] - MARGIN) - 1)]
            following = _Window(backend, text, start, window.stop + WINDOW)
            if following.between(*seam) == ours:
                yield window.ids[given : window.index(seam[0])]
                window, given = following, following.index(seam[0])
                continue
        window = _Window(backend, text, window.start, 2 * window.stop - window.start)
    yield window.ids[given:]
