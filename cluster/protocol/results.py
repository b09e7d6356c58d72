"""What callers get back. Plain dicts, so that they unpickle without this package."""

from collections import defaultdict
from collections.abc import AsyncIterable, Iterable, Sequence
from copy import copy
from typing import Any, NamedTuple, NotRequired, TypedDict, cast

from cluster.text.logprobs import Logprob, Packed

_ADDED = {"text", "token_ids", "reasoning", "reasoning_tokens", "logprobs"}


class Tokens(NamedTuple):
    prompt: int = 0
    cached: int = 0
    completion: int = 0

    @property
    def computed(self) -> int:
        return self.prompt - self.cached + self.completion


class ToolCallDelta(TypedDict):
    """Some more of a tool call. Its first delta has the id, the type and the function's name."""

    index: int
    id: NotRequired[str]
    type: NotRequired[str]
    function: dict[str, str]


class CompletionDelta(TypedDict):
    """Some more of one choice. Only its last delta has a `finish_reason`."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None
    prompt_tokens: int
    cached_tokens: int
    replica: str
    service_tier: str
    stop_sequence: NotRequired[str]  # that ended it
    reasoning: NotRequired[str]
    reasoning_tokens: NotRequired[int]
    tool_calls: NotRequired[list[ToolCallDelta]]
    logprobs: NotRequired[list[Logprob]]


class Result(CompletionDelta):
    """The first choice, whole. With `n` above 1, `choices` has them all."""

    choices: NotRequired[list[CompletionDelta]]


class Prewarmed(TypedDict):
    prompt_tokens: int
    cached_tokens: int  # before the call
    replica: str


def join(deltas: Iterable[CompletionDelta]) -> list[CompletionDelta]:
    """Each choice as one delta, in order."""
    choices = defaultdict[int, Any](dict)
    for delta in deltas:
        extend(choices[delta["index"]], delta)
    return [choices[index] for index in sorted(choices)]


async def collect(
    deltas: AsyncIterable[CompletionDelta], *, packed: bool = False
) -> list[CompletionDelta]:
    """`join`, as they come. If `packed`, their logprobs can only be iterated."""
    choices = defaultdict[int, Any](lambda: {"logprobs": Packed()} if packed else {})
    async for delta in deltas:
        extend(choices[delta["index"]], delta)
    return [choices[index] for index in sorted(choices)]


def result_of(choices: Sequence[CompletionDelta]) -> Result:
    return cast(Result, {**choices[0], "choices": choices} if choices[1:] else choices[0])


def extend(delta: CompletionDelta, more: CompletionDelta) -> None:
    """Add the choice's next delta to one that nobody else has."""
    whole, calls = cast(dict[str, Any], delta), delta.get("tool_calls", [])
    for key, value in more.items():
        if key in _ADDED and key in whole:
            whole[key] += value
        elif key != "tool_calls":
            whole[key] = copy(value)
    for call in more.get("tool_calls", ()):
        if calls and "id" not in call:
            calls[-1]["function"]["arguments"] += call["function"]["arguments"]
        else:
            calls.append({**call, "function": dict(call["function"])})
            delta["tool_calls"] = calls


class Tally:
    """A prompt counts once, and is cached as far as none of its `n` choices computed it."""

    def __init__(self, n: int, deltas: Iterable[CompletionDelta] = ()) -> None:
        self.reasoning_tokens = self._completion_tokens = 0
        self._n = n
        self._prompts: dict[int, tuple[int, int]] = {}  # their tokens, and the cached ones
        for delta in deltas:
            self.add(delta)

    def add(self, delta: CompletionDelta) -> None:
        self.add_prompt(delta["index"], delta["prompt_tokens"], delta["cached_tokens"])
        self._completion_tokens += len(delta["token_ids"])
        self.reasoning_tokens += delta.get("reasoning_tokens", 0)

    def add_prompt(self, choice: int, tokens: int, cached: int) -> None:
        most, least = self._prompts.get(choice // self._n, (tokens, cached))
        self._prompts[choice // self._n] = max(most, tokens), min(least, cached)

    @property
    def tokens(self) -> Tokens:
        prompts = self._prompts.values()
        lengths, cached = sum(n for n, _ in prompts), sum(n for _, n in prompts)
        return Tokens(lengths, cached, self._completion_tokens)
