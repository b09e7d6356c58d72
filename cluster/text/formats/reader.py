"""Lets a parser be written as if it had the whole text, as a generator that yields to wait.

What such a parser finds can't depend on how the text was split. The reader never goes back, and
holds no more than a mark's length between two pieces, so the time is linear.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]


class Reader:
    def __init__(self) -> None:
        self.copy: list[str] | None = None  # gets all that is read, while it is set
        self._text, self._at, self._last = "", 0, False

    def feed(self, text: str, last: bool) -> None:
        self._text, self._at, self._last = self._text[self._at :] + text, 0, last

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while self._at == len(self._text) and not self._last:
            yield
        return self._text[self._at : self._at + 1]

    def character(self) -> Reading[str]:
        return self._advance(len((yield from self.peek())))

    def sees(self, *marks: str) -> Reading[str]:
        """The first of `marks` that comes next, if any does."""
        for mark in marks:
            while not self._last and len(self._text) - self._at < len(mark):
                if not mark.startswith(self._text[self._at :]):
                    break
                yield
            if self._text.startswith(mark, self._at):
                return mark
        return ""

    def take(self, *marks: str) -> Reading[str]:
        return self._advance(len((yield from self.sees(*marks))))

    def take_cut(self, marks: list[str]) -> bool:
        """Reads the start of a mark in which the text ends. Call it when `take` has found none."""
        rest = self._text[self._at : self._at + max(map(len, marks), default=0)]
        cut = any(mark.startswith(rest) for mark in marks)
        return cut and bool(self._advance(len(rest)))

    def stream(self, characters: str, sink: Sink) -> Reading[None]:
        """Reads a run of the `characters`, which are a class of a regular expression."""
        run = re.compile(f"{characters}+")
        while (yield from self.peek()) and (found := run.match(self._text, self._at)):
            sink(self._advance(len(found[0])))

    def span(self, characters: str) -> Reading[str]:
        parts: list[str] = []
        yield from self.stream(characters, parts.append)
        return "".join(parts)

    def spaces(self) -> Reading[str]:
        return self.span(r"\s")

    def through(self, marks: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Reads up to the first of `marks`, and then it. Returns it, or nothing at the end."""
        others = f"[^{re.escape(''.join(mark[0] for mark in marks))}]"
        while True:
            yield from self.stream(others, sink)
            if (mark := (yield from self.take(*marks))) or not (yield from self.peek()):
                return mark
            sink(self._advance(1))

    def skip(self, text: str) -> Reading[None]:
        """Reads whichever parts of `text` are there, however they are spaced."""
        for part in parts_of(text):
            yield from self.spaces()
            yield from self.take(part)

    def _advance(self, count: int) -> str:
        text = self._text[self._at : self._at + count]
        self._at += count
        if self.copy is not None:
            self.copy.append(text)
        return text


def parts_of(text: str) -> list[str]:
    """Cut wherever models differ in their spacing."""
    return re.sub(r"(?<=[>\]])(?=[<\[`])", " ", text).split()
