"""Scores as callers see them: with each token's text, bytes and place."""

import codecs
import pickle
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self, TypedDict

from actors.protocol import TokenLogprobs
from cluster.text.tokenizer import Tokenizer


class Alternative(TypedDict):
    token: str
    bytes: list[int]
    logprob: float | None  # None for a prompt's first token


class Logprob(Alternative):
    token_id: int
    text_offset: int
    top_logprobs: list[Alternative]


class _Part(NamedTuple):
    pickled: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.pickled,)


class Packed:
    """Entries in a tenth of the memory that they take as objects. It unpickles as a plain list."""

    def __init__(self, parts: Sequence[_Part] = ()) -> None:
        self.parts = list(parts)

    def __iadd__(self, more: "list[Logprob] | Packed") -> Self:
        self.parts += more.parts if isinstance(more, Packed) else [_Part(pickle.dumps(more))]
        return self

    def __iter__(self) -> Iterator[Logprob]:
        return (entry for part in self.parts for entry in pickle.loads(part.pickled))

    def __copy__(self) -> "Packed":
        return Packed(self.parts)

    def __reduce__(self) -> tuple[Any, ...]:
        return sum, (self.parts, [])


class Logprobs:
    """One choice's."""

    def __init__(self, tokenizer: Tokenizer, offset: int, *, opens: bool = False) -> None:
        """If the output `opens` a text, its first token is spelled as at the start of one."""
        self._tokenizer, self._opens = tokenizer, opens
        self._place, self._offset = 0, offset  # in the prompt's text, and past it
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")

    def of_prompt(
        self, scores: Sequence[TokenLogprobs], text: str, first: int | None
    ) -> list[Logprob]:
        """Of the next part of it. The part that begins it comes with its `first` token."""
        entries = []
        if first is not None:
            self._place = 0
            self._characters.reset()
        for token, logprob, top in scores if first is None else [(first, None, []), *scores]:
            entries.append(self._entry(token, logprob, top, self._place))
            spelled = self._characters.decode(self._tokenizer.bytes_of(token))
            # The tokenizer may have added a token, or a space, that the text doesn't have.
            forms = (f for f in (spelled, spelled.lstrip()) if text.startswith(f, self._place))
            self._place += len(next(forms, ""))
        return entries

    def of_output(self, scores: Sequence[TokenLogprobs]) -> list[Logprob]:
        entries = []
        for score in scores:
            entries.append(self._entry(*score, self._offset))
            self.skip([score.token])
        return entries

    def skip(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            self._offset += len(self._characters.decode(self._bytes_of(token)))
            self._opens = False

    def _bytes_of(self, token: int) -> bytes:
        spelled = self._tokenizer.bytes_of(token)
        if self._opens and not self._tokenizer.decode([token]).startswith(" "):
            return spelled.removeprefix(b" ")
        return spelled

    def _entry(
        self, token: int, logprob: float | None, top: list[tuple[int, float]], offset: int
    ) -> Logprob:
        return {
            **self._alternative(token, logprob),
            "token_id": token,
            "text_offset": offset,
            "top_logprobs": [self._alternative(*each) for each in top],
        }

    def _alternative(self, token: int, logprob: float | None) -> Alternative:
        spelled = self._bytes_of(token)
        try:
            name = spelled.decode()
        except UnicodeDecodeError:  # OpenAI's form, which keeps such tokens apart as keys
            name = "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)
        return Alternative(token=name, bytes=list(spelled), logprob=logprob)
