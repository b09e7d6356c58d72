"""Runs requests through the engine's own thread, with no replica or gateway around it."""

import time
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Self

import torch

from actors.config import ModelInfo
from actors.engine.core import Engine
from actors.engine.plan import Runner
from actors.models.checkpoint import Checkpoint
from actors.protocol import EngineOutput, EngineRequest, SamplingParams, TokenLogprobs
from benchmarks.scheduling import scheduler_for
from cache.keys import block_keys

PATIENCE = 120  # seconds without any output, after which the engine is taken for dead


class InMemory(Checkpoint):
    """The weights of a transformers model of the Llama family, which so needn't cross a disk."""

    def __init__(self, model: Any) -> None:
        self.folder, self.config, self.dtype = Path(), model.config, model.dtype
        self._generation, self.quantization, self._tensors = {}, {}, model.state_dict()
        self._shapes = {name: tuple(tensor.shape) for name, tensor in self._tensors.items()}

    def whole_config(self) -> Any:
        return self.config

    def raw(self, name: str, part: Sequence[range] = ()) -> torch.Tensor:
        tensor: torch.Tensor = self._tensors[name][*(slice(n.start, n.stop) for n in part)]
        return tensor.clone()

    def digest(self) -> str:
        return "in memory"


class EngineLoop:
    def __init__(self, runner: Runner, info: ModelInfo) -> None:
        self._block_size, self._numbers, self.open = info.settings.block_size, count(), set[str]()
        self._reports = reports = SimpleQueue[tuple[float, list[EngineOutput]]]()
        self._engine = Engine(
            scheduler_for(runner, info), runner, lambda out: reports.put((time.perf_counter(), out))
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._engine.stop()

    def add(self, prompt: list[int], most: int, sampling: SamplingParams) -> str:
        id, keys = str(next(self._numbers)), block_keys(b"", prompt, self._block_size)
        self.open.add(id)
        self._engine.add(EngineRequest(id, "", prompt, b"", keys, most, sampling))
        return id

    def steps(self) -> Iterator[tuple[float, list[EngineOutput]]]:
        """When the engine reported which outputs, until every request has ended."""
        while self.open:
            moment, outputs = self._reports.get(timeout=PATIENCE)
            for output in outputs:
                if output.finish_reason == "error":
                    raise RuntimeError(f"a request failed: {output.error}")
                if output.finish_reason:
                    self.open.remove(output.request_id)
            yield moment, outputs

    def abort_all(self) -> None:
        for id in self.open:
            self._engine.abort(id)
        list(self.steps())

    def generate(
        self, prompts: Sequence[list[int]], most: int, sampling: SamplingParams
    ) -> list[list[TokenLogprobs]]:
        """The logprobs of each prompt's output, which `sampling` must ask for."""
        scores = {self.add(prompt, most, sampling): list[TokenLogprobs]() for prompt in prompts}
        for _, outputs in self.steps():
            for output in outputs:
                scores[output.request_id] += output.logprobs
        return list(scores.values())
