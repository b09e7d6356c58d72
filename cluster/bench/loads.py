"""A load: when each request arrives, how long it is, and which prefix it shares."""

import random
from collections.abc import Iterator, Sequence
from itertools import count, islice
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

BLOCK = 16
TRACE_SCALE = 32  # An id in a trace stands for 512 tokens.
MOST_IDS = 128  # in a described prompt, which bounds the time to simulate it


class Call(NamedTuple):
    """Its prompt is shrunk: each token stands for the load's `scale` real ones."""

    at: float  # seconds
    ids: Sequence[int]  # one for each block; an id stands for everything up to that block's end
    length: int  # of the shrunk prompt
    output: int  # tokens, not shrunk

    @property
    def full_blocks(self) -> Sequence[int]:
        return self.ids[: self.length // BLOCK]

    def prompt(self, vocabulary: Sequence[int] = range(1024), scale: int = 1) -> list[int]:
        runs = (random.Random(id).choices(vocabulary, k=BLOCK * scale) for id in self.ids)
        return [token for run in runs for token in run][: self.length * scale]


Load = Sequence[Call]


class Description(NamedTuple):
    rate: float
    prompt_tokens: int
    shared_tokens: int
    prefixes: int
    output_tokens: int

    @property
    def scale(self) -> int:
        return -(-self.prompt_tokens // (BLOCK * MOST_IDS))

    def calls(self, seed: int) -> Iterator[Call]:
        """Without end, at random moments."""
        rng, at, length = random.Random(seed), 0.0, self.prompt_tokens // self.scale
        shared = min(round(self.shared_tokens / self.scale / BLOCK), length // BLOCK)
        fresh = count(self.prefixes * shared)
        while True:
            first = shared * rng.randrange(self.prefixes)
            ids = [*range(first, first + shared), *islice(fresh, -(-length // BLOCK) - shared)]
            yield Call(at, ids, length, self.output_tokens)
            at += rng.expovariate(self.rate)


class _Row(msgspec.Struct):
    timestamp: float  # milliseconds
    input_length: Annotated[int, msgspec.Meta(gt=0)]
    output_length: Annotated[int, msgspec.Meta(ge=0)]
    hash_ids: list[Annotated[int, msgspec.Meta(ge=0, lt=2**62)]]


def read_trace(path: Path, speed: float = 1) -> Load:
    """JSON lines in Mooncake's format. The calls are in order, from time 0."""
    rows = []
    with path.open(encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    rows.append(row := msgspec.json.decode(line, type=_Row))
                    if len(row.hash_ids) * BLOCK * TRACE_SCALE < row.input_length:
                        raise ValueError(
                            f"hash_ids needs one id for each {BLOCK * TRACE_SCALE} tokens"
                        )
            except (ValueError, msgspec.DecodeError) as error:
                raise ValueError(f"line {number}: {error}") from None
    if not rows:
        raise ValueError("it is empty")
    rows.sort(key=lambda row: row.timestamp)
    return [
        Call(
            (row.timestamp - rows[0].timestamp) / 1e3 / speed,
            row.hash_ids,
            -(-row.input_length // TRACE_SCALE),
            row.output_length,
        )
        for row in rows
    ]
