"""One choice's text, thinking and tool calls, from its tokens."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from tokenizers import Tokenizer

from cluster.text.incremental import Detokenizer, StopStrings
from cluster.text.reasoning import Reasoning, Stage
from cluster.text.tool_calls import CallDelta, CallParser


@dataclass
class Written:
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    reasoning: str = ""
    reasoning_tokens: int = 0
    calls: list[CallDelta] = field(default_factory=list)


class Output:
    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        stops: Sequence[str],
        stop_ids: Collection[int],
        stage: Stage = Stage.ANSWERING,
        calls: CallParser | None = None,
        markers: Mapping[int, str] = {},
    ) -> None:
        """`markers` are tokens that the parsers must see, even if decoding would skip them."""
        self._detokenizer = Detokenizer(tokenizer, prompt)
        self._stops, self._stop_ids = StopStrings(stops), stop_ids
        self._reasoning, self._calls, self._markers = Reasoning(stage), calls, markers

    def write(self, tokens: Sequence[int], finish_reason: str | None) -> Written:
        """Take more tokens. Those after a stop string are dropped, however they were bundled."""
        written = Written()
        for token in tokens:
            written.tokens.append(token)
            if token not in self._stop_ids:
                text = self._detokenizer.push(token) or self._markers.get(token, "")
                self._sort(self._stops.push(text), written)
                written.reasoning_tokens += self._reasoning.stage is Stage.THINKING
            if self._stops.stopped:
                return self._finish("", "stop", written)
        if not finish_reason:
            return written
        rest = self._stops.push(self._detokenizer.flush()) + self._stops.flush()
        return self._finish(rest, "stop" if self._stops.stopped else finish_reason, written)

    def _finish(self, rest: str, reason: str, written: Written) -> Written:
        self._sort(rest, written, last=True)
        called = self._calls and self._calls.count and not self._calls.unfinished
        written.finish_reason = "tool_calls" if called and reason == "stop" else reason
        return written

    def _sort(self, text: str, written: Written, *, last: bool = False) -> None:
        thought, text = self._reasoning.push(text, last=last)
        if self._calls:
            text, calls = self._calls.push(text, last=last)
            written.calls += calls
        written.reasoning += thought
        written.text += text
