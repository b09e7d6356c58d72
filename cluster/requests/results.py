"""What callers get back. Plain dicts, so that they unpickle without this package."""

from collections.abc import Iterable
from typing import NotRequired, TypedDict

from cluster.tenants.usage import Tokens


class Piece(TypedDict):
    """Some more of one choice. Only its last piece has a `finish_reason`."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None
    prompt_tokens: int
    cached_tokens: int
    replica: str
    service_tier: str


class Result(Piece):
    """The first choice, whole. With `n` above 1, `choices` has them all."""

    choices: NotRequired[list[Piece]]


class Prewarmed(TypedDict):
    prompt_tokens: int
    cached_tokens: int  # before the call
    replica: str


def join(pieces: Iterable[Piece]) -> list[Piece]:
    """Each choice as one piece, in order."""
    by_choice: dict[int, list[Piece]] = {}
    for piece in pieces:
        by_choice.setdefault(piece["index"], []).append(piece)
    return [
        {
            **parts[-1],
            "text": "".join(part["text"] for part in parts),
            "token_ids": [token for part in parts for token in part["token_ids"]],
        }
        for _, parts in sorted(by_choice.items())
    ]


def count_tokens(choices: Iterable[Piece], n: int) -> Tokens:
    """A prompt counts once, and is cached as far as none of its `n` choices computed it."""
    prompts: dict[int, list[Piece]] = {}
    for choice in choices:
        prompts.setdefault(choice["index"] // n, []).append(choice)
    return Tokens(
        sum(group[0]["prompt_tokens"] for group in prompts.values()),
        sum(min(choice["cached_tokens"] for choice in group) for group in prompts.values()),
        sum(len(choice["token_ids"]) for group in prompts.values() for choice in group),
    )
