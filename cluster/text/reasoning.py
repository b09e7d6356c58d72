"""Splits a model's thinking from its answer, as the text comes."""

from enum import Enum, auto
from typing import NamedTuple


class Thinking(NamedTuple):
    """How a family of models marks it."""

    opening: str
    closing: str
    padding: str = ""  # before `closing`; the template adds it again
    wrappers: tuple[tuple[str, str], ...] = ()  # tokens around an answer, which callers never see
    # These are for a model that writes its thinking and its answer as separate messages.
    restart: str = ""  # what begins each message
    answer: str = ""  # the header of the answer's
    others: tuple[str, ...] = ()  # more tokens that its parser must see


THINK = Thinking("<think>", "</think>")
THINKING = (
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<|channel>thought\n", "<channel|>", padding="\n"),
    Thinking(
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        wrappers=(("<|START_RESPONSE|>", "<|END_RESPONSE|>"), ("<|START_TEXT|>", "<|END_TEXT|>")),
    ),
)


class Stage(Enum):
    UNDECIDED = auto()  # the output may yet begin with thinking
    THINKING = auto()
    BETWEEN = auto()  # the space after it
    ANSWERING = auto()

    @classmethod
    def after(cls, prompt: str, marks: Thinking = THINK) -> "Stage":
        """A template may open the thinking itself, or close it to switch it off."""
        end = prompt.rstrip()
        if end.endswith(marks.opening.rstrip()):
            return cls.THINKING
        if marks.restart:
            return cls.UNDECIDED if end.endswith((marks.restart, marks.closing)) else cls.ANSWERING
        return cls.ANSWERING if end.endswith(marks.closing) else cls.UNDECIDED


def _started(text: str, marker: str) -> int:
    """Where the end of `text` could be the start of `marker`; its length if nowhere."""
    places = range(max(0, len(text) - len(marker)), len(text))
    return next((at for at in places if marker.startswith(text[at:])), len(text))


class Reasoning:
    def __init__(self, stage: Stage, marks: Thinking = THINK) -> None:
        self.stage, self._marks, self._held = stage, marks, ""
        self._spaces: list[str] = []  # at the start, which are the answer's if it has no thinking

    def push(self, text: str, *, last: bool = False) -> tuple[str, str]:
        """What is now certain to be thinking, and what to be the answer."""
        opening, closing, padding = self._marks[:3]
        text, self._held, thought = self._held + text, "", ""
        if self.stage is Stage.UNDECIDED:
            rest = text.lstrip()
            self._spaces.append(text.removesuffix(rest))
            if rest.startswith(opening):
                self.stage, text = Stage.THINKING, rest.removeprefix(opening)
            elif opening.startswith(rest) and not last:
                self._held = rest
                return "", ""
            else:
                self.stage, text = Stage.ANSWERING, "".join(self._spaces) + rest
        if self.stage is Stage.THINKING:
            thought, ended, text = text.partition(closing)
            if ended:
                self.stage, thought = Stage.BETWEEN, thought.removesuffix(padding)
            elif not last:
                safe = min(_started(thought, closing), _started(thought, padding + closing))
                thought, self._held = thought[:safe], thought[safe:]
        if self.stage is Stage.BETWEEN and (text := text.lstrip()):
            self.stage = Stage.ANSWERING
        return thought, text
