"""Keeps a control token that is spelled out in a message from becoming that token.

Before a chat is rendered, each such spelling is swapped for a placeholder that nobody can guess.
A text with placeholders is then encoded by a twin of the tokenizer, which shares its vocabulary
but knows the control tokens by secret names. The template's tokens are given those names, and the
placeholders get their spellings back, which the twin takes for text.
"""

import math
import secrets
from array import array
from collections.abc import Callable, Collection
from typing import Any

import regex
from tokenizers import AddedToken, Tokenizer

from cluster.text.windows import encode_texts

_SECRET = f"x{secrets.token_hex(8)}x"
_PLACEHOLDER = regex.compile(rf"{_SECRET}(\d+)x")
_FLAGS = "single_word", "lstrip", "rstrip", "normalized"


def any_of(marks: Collection[str]) -> Any:
    """A pattern for the longest of them. Unlike `re`, this module lets go of the GIL to search."""
    return regex.compile("|".join(map(regex.escape, sorted(marks, key=len)[::-1])) or "(?!)")


class Literals:
    """Safe to use from several threads."""

    def __init__(self, backend: Any, control: Collection[int]) -> None:
        added = backend.get_added_tokens_decoder()
        self._backend, self._ids = backend, {added[id].content: id for id in control}
        self._spellings = {id: spelling for spelling, id in self._ids.items()}
        self._control = any_of(self._ids)
        self._twin = twin = Tokenizer(backend.model)
        for part in "normalizer", "pre_tokenizer":
            if getattr(backend, part):
                setattr(twin, part, getattr(backend, part))
        names = {id: f"<{_SECRET}{id}>" if id in control else added[id].content for id in added}
        twin.add_tokens(
            [AddedToken(names[id], **{f: getattr(added[id], f) for f in _FLAGS}) for id in added]
        )
        # A unigram model may find a control token in plain text. It is then spelled by letter.
        self._ours: dict[Any, list[int]] = {
            id: [t.id for letter in spelling for t in backend.model.tokenize(letter)]
            for id, spelling in self._spellings.items()
            if backend.model.id_to_token(id) and type(backend.model).__name__ == "Unigram"
        }
        self._ours |= {twin.token_to_id(name): [id] for id, name in names.items()}

    def protect(self, value: Any) -> Any:
        """JSON, with placeholders in all its strings."""
        if isinstance(value, str):
            return self._control.sub(lambda found: f"{_SECRET}{self._ids[found[0]]}x", value)
        if isinstance(value, dict):
            return {self.protect(key): self.protect(each) for key, each in value.items()}
        return list(map(self.protect, value)) if isinstance(value, list) else value

    def restore(self, text: str) -> str:
        return _PLACEHOLDER.sub(lambda found: self._spellings[int(found[1])], text)

    def encode(
        self,
        texts: list[str],
        most: float = math.inf,
        how: "Callable[[Any, list[str], float], list[array[int]]]" = encode_texts,
    ) -> "list[array[int]]":
        if not any(_SECRET in text for text in texts):
            return how(self._backend, texts, most)
        renamed = (self._control.sub(lambda m: f"<{_SECRET}{self._ids[m[0]]}>", t) for t in texts)
        return [
            array("I", (id for token in tokens for id in self._ours.get(token, (token,))))
            for tokens in how(self._twin, list(map(self.restore, renamed)), most)
        ]
