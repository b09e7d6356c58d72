"""Splits a model's thinking from its answer, as the text comes."""

from enum import Enum, auto

THINK, THINK_END = "<think>", "</think>"


class Stage(Enum):
    UNDECIDED = auto()  # the output may yet begin with THINK
    THINKING = auto()
    BETWEEN = auto()  # the space after THINK_END
    ANSWERING = auto()

    @classmethod
    def after(cls, prompt: str) -> "Stage":
        """A template may open the thinking itself, or close it to switch it off."""
        end = prompt.rstrip()
        if end.endswith(THINK):
            return cls.THINKING
        return cls.ANSWERING if end.endswith(THINK_END) else cls.UNDECIDED


def started(text: str, marker: str) -> int:
    """Where the end of `text` could be the start of `marker`; its length if nowhere."""
    places = range(max(0, len(text) - len(marker)), len(text))
    return next((at for at in places if marker.startswith(text[at:])), len(text))


class Reasoning:
    def __init__(self, stage: Stage) -> None:
        self.stage, self._held = stage, ""

    def push(self, text: str, *, last: bool = False) -> tuple[str, str]:
        """What is now certain to be thinking, and what to be the answer."""
        text, self._held, thought = self._held + text, "", ""
        if self.stage is Stage.UNDECIDED:
            if text.lstrip().startswith(THINK):
                self.stage, text = Stage.THINKING, text.partition(THINK)[2]
            elif THINK.startswith(text.lstrip()) and not last:
                self._held = text
                return "", ""
            else:
                self.stage = Stage.ANSWERING
        if self.stage is Stage.THINKING:
            thought, ended, text = text.partition(THINK_END)
            if ended:
                self.stage = Stage.BETWEEN
            elif not last:
                safe = started(thought, THINK_END)
                thought, self._held = thought[:safe], thought[safe:]
        if self.stage is Stage.BETWEEN and (text := text.lstrip()):
            self.stage = Stage.ANSWERING
        return thought, text
