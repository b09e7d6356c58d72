"""Remembers the tokens of a chat's turns, so that only its new ones are tokenized.

A tokenizer first cuts its input at its added tokens, and no merge crosses a cut. So a text that is
cut just before each of them has the tokens of its parts.
"""

import contextlib
import math
import threading
from array import array
from collections.abc import Callable
from hashlib import sha256
from itertools import pairwise
from typing import Any

from cachetools import LRUCache

from cluster.text.literal import any_of

REMEMBERED_BYTES = 32 << 20
_ENTRY_BYTES = 200
_LEAST_CHARACTERS = 256  # in a part


class Turns:
    """Safe to use from several threads."""

    def __init__(
        self, backend: Any, encode: "Callable[[list[str], float], list[array[int]]]"
    ) -> None:
        self._encode, self._lock = encode, threading.Lock()
        self._known: LRUCache[bytes, array[int]] = LRUCache(
            REMEMBERED_BYTES, getsizeof=lambda tokens: _ENTRY_BYTES + 4 * len(tokens)
        )
        added = [t for t in backend.get_added_tokens_decoder().values() if not t.normalized]
        looks_back = any(token.lstrip or token.single_word for token in added)
        self._marks = any_of([] if looks_back else [token.content for token in added])

    def encode(self, text: str, owner: bytes, most: float = math.inf) -> "array[int]":
        """Without special tokens of its own. Owners share nothing, which timing could reveal."""
        cuts = [0]
        for mark in self._marks.finditer(text):
            if mark.start() - cuts[-1] >= _LEAST_CHARACTERS:
                cuts.append(mark.start())
        parts = [text[start:stop] for start, stop in pairwise([*cuts, len(text)])]
        keys = [sha256(owner + part.encode()).digest() for part in parts]
        with self._lock:
            found = {key: self._known[key] for key in keys if key in self._known}
        new = {key: part for key, part in zip(keys, parts, strict=True) if key not in found}
        found.update(zip(new, self._encode([*new.values()], most), strict=True))
        short = len(parts[-1]) < _LEAST_CHARACTERS  # The next turn won't be cut there.
        with self._lock, contextlib.suppress(ValueError):  # a part larger than the whole cache
            self._known.update((key, found[key]) for key in keys[: len(keys) - short])
        return array("I", b"".join(map(found.__getitem__, keys)))
