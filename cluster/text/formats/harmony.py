"""gpt-oss's Harmony: the output is a series of messages, each on the channel that it names."""

import re

from cluster.text.formats.reader import Reader, Reading
from cluster.text.formats.spelling import CallFormat
from cluster.text.reasoning import Stage, Thinking

START = "<|start|>assistant"
_TO = " to=functions."
_ENDS = "<|end|>", "<|call|>", "<|return|>"

HARMONY = CallFormat(
    f"{_TO}NAME<|channel|>commentary json<|message|>ARGS",
    (START + _TO,),
    between=None,
    ends=_ENDS[1:],
    variant=f"<|channel|>commentary{_TO}NAME <|constrain|>json<|message|>ARGS",
)
CHANNELS = Thinking(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    answer="<|channel|>final<|message|>",
    restart=START,
    others=("<|constrain|>", *_ENDS),
)


class Channels:
    """Splits as `Reasoning` does. A call goes to the answer, in the spelling of `HARMONY`."""

    def __init__(self, stage: Stage) -> None:
        self.stage, self._reader = stage, Reader()
        self._thought, self._answer = list[str](), list[str]()
        self._reading = self._messages()

    def push(self, text: str, *, last: bool = False) -> tuple[str, str]:
        self._reader.feed(text, last)
        next(self._reading, None)
        result = "".join(self._thought), "".join(self._answer)
        self._thought.clear()
        self._answer.clear()
        return result

    def _messages(self) -> Reading[None]:
        while (yield from self._reader.peek()):
            if self.stage not in (Stage.THINKING, Stage.ANSWERING):
                yield from self._header()
            body = self._thought if self.stage is Stage.THINKING else self._answer
            yield from self._reader.through(_ENDS, body.append)
            self.stage = Stage.BETWEEN

    def _header(self) -> Reading[None]:
        if not (yield from self._reader.sees("<|", " to=")):
            self.stage = Stage.ANSWERING  # The model has left the format.
            return
        parts: list[str] = []
        whole = yield from self._reader.through(("<|message|>",), parts.append)
        header = "".join(parts)
        called = whole and re.search(r"to=functions\.([\w.:-]+)", header)
        if called:
            self._answer.append(
                START + HARMONY.call.removesuffix("ARGS").replace("NAME", called[1])
            )
        thinks = not called and "<|channel|>analysis" in header
        self.stage = Stage.THINKING if thinks else Stage.ANSWERING
