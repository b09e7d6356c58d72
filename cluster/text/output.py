"""One choice's text, thinking and tool calls, from its tokens."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from tokenizers import Tokenizer

from cluster.text.formats.calls import CallDelta, CallParser
from cluster.text.formats.harmony import CHANNELS, Channels
from cluster.text.incremental import Detokenizer, StopStrings
from cluster.text.reasoning import THINK, Reasoning, Stage, Thinking


@dataclass
class Written:
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    stop: str = ""  # the string that ended it
    reasoning: str = ""
    reasoning_tokens: int = 0
    calls: list[CallDelta] = field(default_factory=list)


@dataclass(frozen=True)
class Ending:
    """What ends an output, besides its length."""

    strings: Sequence[str] = ()
    ids: Collection[int] = ()
    min_tokens: int = 0  # before which a string doesn't
    include: bool = False  # whether the text has the string or the token that did


class Output:
    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        ending: Ending,
        stage: Stage = Stage.ANSWERING,
        calls: CallParser | None = None,
        markers: Mapping[int, str] = {},
        *,
        skip_special: bool = True,
        unseen: Mapping[int, str] = {},
        thinking: Thinking = THINK,
    ) -> None:
        """`markers` are tokens that the parsers must see, even if decoding would skip them.

        `unseen` are such tokens too, which only the stop strings should see.
        """
        self._detokenizer = Detokenizer(tokenizer, prompt, skip_special)
        self._ending, self._unseen, self._count = ending, unseen.values(), 0
        self._reasoning = Channels(stage) if thinking is CHANNELS else Reasoning(stage, thinking)
        self._calls = calls
        self._markers = {**markers, **unseen}
        # A stop string applies to the answer, unless it names a mark: then to the thinking too.
        marks = [thinking.opening.strip(), thinking.closing, *self._unseen]
        marked = [stop for stop in ending.strings if any(mark in stop for mark in marks)]
        others = [stop for stop in ending.strings if stop not in marked]
        self._stops = [StopStrings(each, include=ending.include) for each in (marked, others)]

    def write(self, tokens: Sequence[int], finish_reason: str | None) -> Written:
        """Take more tokens. Those after a stop string are dropped, however they were bundled."""
        written, ending = Written(), self._ending
        for token in tokens:
            written.tokens.append(token)
            self._count += 1
            if ending.include or token not in ending.ids:
                self._sort(self._detokenizer.push(token) or self._markers.get(token, ""), written)
                written.reasoning_tokens += self._reasoning.stage is Stage.THINKING
            if written.stop:
                break
        if finish_reason or written.stop:
            self._sort("" if written.stop else self._detokenizer.flush(), written, last=True)
            reason = "stop" if written.stop else finish_reason
            called = self._calls and self._calls.count and not self._calls.unfinished
            written.finish_reason = "tool_calls" if called and reason == "stop" else reason
        return written

    def _sort(self, text: str, written: Written, *, last: bool = False) -> None:
        text = self._until(self._stops[0], text, written, last)
        for mark in self._unseen:
            text = text.replace(mark, "")
        thought, text = self._reasoning.push(text, last=last)
        text = self._until(self._stops[1], text, written, last)
        if self._calls:
            text, calls = self._calls.push(text, last=last)
            written.calls += calls
        written.reasoning += thought
        written.text += text

    def _until(self, stops: StopStrings, text: str, written: Written, last: bool) -> str:
        if stops.stopped:
            return ""
        stops.armed = self._count > self._ending.min_tokens
        text = stops.push(text)
        written.stop = stops.stopped or written.stop
        return text + stops.flush() if last else text
