"""The contract between the scheduler, which plans a step, and the executor, which runs it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol


@dataclass(frozen=True, slots=True)
class Sampling:
    """How to draw a token. A draw depends only on (seed, choice, output position)."""

    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # counts the prompt and the output
    presence_penalty: float = 0.0  # these two count the output alone
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int = 0  # any integer, negative ones too
    choice: int = 0


@dataclass(frozen=True, slots=True)
class Shift:
    """Cached blocks whose KV is to be moved to other positions."""

    blocks: Sequence[int]
    position: int  # of their first token, where it was computed


@dataclass(frozen=True, slots=True)
class Chunk:
    """One request's part of a step: compute the KV of `tokens[start:stop]`.

    `tokens` (prompt, then output so far) and `blocks` are the request's own lists. They hold still
    until the step is committed, and the executor only reads them. Position `p` lives in block
    `blocks[p // block_size]`, and positions before `start` are already there.
    """

    request_id: str
    tokens: Sequence[int]
    prompt_length: int
    start: int
    stop: int
    blocks: Sequence[int]
    sampling: Sampling
    shift: Shift | None = None  # fills the positions just before `start`, before any chunk runs

    @property
    def samples(self) -> bool:
        """Whether the chunk reaches the request's last token, and so yields the next one."""
        return self.stop == len(self.tokens)


@dataclass(frozen=True, slots=True)
class StepPlan:
    """Decodes and prefill chunks in any order, at most one per request."""

    chunks: Sequence[Chunk]


class Executor(Protocol):
    def run(self, plan: StepPlan) -> list[int]:
        """Compute every chunk. Returns one token for each chunk that samples, in plan order."""
