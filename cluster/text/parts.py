"""Carries the parts of a message with images through the rewrites of a chat, which take strings.

The parts are joined by a mark that nobody can guess, and taken apart again for the template.
"""

import secrets
from collections.abc import Iterable, Sequence

import regex

from cluster.validation import Json

_SECRET = f"y{secrets.token_hex(8)}y"
_MARK = regex.compile(rf"{_SECRET}(\d*)y")  # with an image's number, or between two texts


def joined(parts: Iterable[str | int]) -> str:
    """Of texts, and the numbers of images."""
    marked = (part if isinstance(part, str) else f"{_SECRET}{part}y" for part in parts)
    return f"{_SECRET}y".join(marked)


def image_numbers(messages: Sequence[Json]) -> list[int]:
    texts = (m["content"] for m in messages if isinstance(m.get("content"), str))
    return [int(number) for text in texts for number in _MARK.findall(text) if number]


def as_lists(message: Json, *, always: bool) -> Json:
    """As a multimodal template takes it. Unless `always`, plain text stays a string."""
    if not (isinstance(text := message.get("content"), str) and (always or _SECRET in text)):
        return message
    parts = [
        {"type": "image"} if at % 2 else {"type": "text", "text": piece}
        for at, piece in enumerate(_MARK.split(text))
        if piece
    ]
    return message | {"content": parts or [{"type": "text", "text": ""}]}


def as_text(message: Json, image: str) -> Json:
    """For a template that knows only strings, with `image` written for each."""
    if not isinstance(text := message.get("content"), str):
        return message
    return message | {"content": _MARK.sub(lambda mark: image if mark[1] else "", text)}


def unmarked(text: str) -> str:
    return _MARK.sub("", text)
