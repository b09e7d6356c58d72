"""One choice's text, from its tokens."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from tokenizers import Tokenizer

from cluster.text.incremental import Detokenizer, StopStrings


class Written(NamedTuple):
    text: str
    tokens: list[int]
    finish_reason: str | None


class Output:
    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        stops: Sequence[str],
        stop_ids: Collection[int],
    ) -> None:
        self._detokenizer = Detokenizer(tokenizer, prompt)
        self._stops, self._stop_ids = StopStrings(stops), stop_ids

    def write(self, tokens: list[int], finish_reason: str | None) -> Written:
        """Take more tokens. Those after a stop string are dropped, however they were bundled."""
        text = ""
        for count, token in enumerate(tokens, 1):
            if token not in self._stop_ids:
                text += self._stops.push(self._detokenizer.push(token))
            if self._stops.stopped:
                return Written(text, tokens[:count], "stop")
        if finish_reason:
            text += self._stops.push(self._detokenizer.flush()) + self._stops.flush()
        return Written(text, tokens, "stop" if self._stops.stopped else finish_reason)
