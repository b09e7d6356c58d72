"""How busy the host can keep a simulated H100 that serves an 8B model. Every figure is simulated.

The engine, the scheduler, the runner, the packing of batches and the GPU's branch of the sampler
are the real ones, on a vocabulary of 64 tokens. The model computes nothing: its result is ready
when `step_seconds` says, after the steps before it. The text that comes out means nothing.
"""

import argparse
import gc
import math
import random
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from actors.adapters.lora import Lora
from actors.config import AUTO, EngineSettings, ModelInfo
from actors.engine.core import Engine
from actors.engine.plan import StepFuture, StepPlan
from actors.kernels.interface import Chunk, ForwardBatch
from actors.kernels.transfer import Stopwatch
from actors.protocol import EngineOutput, EngineRequest, SamplingParams
from actors.worker import loading
from actors.worker.model_runner import ModelRunner
from actors.worker.sampling import Sampler
from benchmarks.harness import alternate, random_tokens, report
from benchmarks.scheduling import scheduler_for
from cache.keys import block_keys

# Llama 3.1 8B in 16 bits.
LAYERS, HIDDEN, REAL_VOCAB, LAYER_WEIGHTS, KV_BYTES = 32, 4096, 128_256, 6.98e9, 131_072
# An H100, at assumed shares of its peaks, with 55 GB of KV.
BYTES_PER_SECOND, FLOPS, KV_TOKENS = 0.8 * 3.35e12, 0.6 * 989e12, 420_000
LAUNCH_SECONDS = 20e-6  # of the host's time, for a kernel or a graph: also assumed
GRAPHED_ROWS = 512
VOCAB = 64  # at which an operation on a batch's logits takes a CPU about as long as a launch


def step_seconds(batch: ForwardBatch) -> float:
    """The products and then attention, each bound by memory or arithmetic. Sampling is free."""
    counts, head = np.diff(batch.query_start_loc), HIDDEN * REAL_VOCAB
    products = 2 * (LAYER_WEIGHTS * len(batch.tokens) + head * len(batch.outputs)) / FLOPS
    attention = 4 * LAYERS * HIDDEN * (counts * (batch.seq_lens - counts / 2)).sum() / FLOPS
    weights = 2 * (LAYER_WEIGHTS + head) / BYTES_PER_SECOND
    kv = KV_BYTES * batch.seq_lens.sum() / BYTES_PER_SECOND
    return float(max(weights, products) + max(kv, attention))


def launches(batch: ForwardBatch) -> int:
    """Decodes are one graph, a small mixed step has one a layer, and a large one is eager."""
    rows = len(batch.tokens)
    per_layer = 10 if rows > GRAPHED_ROWS else 3 if rows > len(batch.seq_lens) else 0
    return 15 + LAYERS * per_layer  # The first are for the inputs and the logits.


class SimulatedModel:
    """Implements `Model`, and keeps the device's timeline."""

    rope, vision = None, ""
    state_bytes: Sequence[int] = ()
    identity: tuple[str, ...] = ()
    decoder_prefix: tuple[int, ...] = ()

    def __init__(self, real: ModelRunner, info: ModelInfo) -> None:
        self.shape, self.linears = real._model.shape, real._model.linears
        self.kv_heads, self.caches = real._model.kv_heads, real._model.caches
        self.free_at = self.last_seconds = self.total_seconds = 0.0
        self._logits = torch.randn(VOCAB, VOCAB, generator=torch.Generator().manual_seed(0))
        self._logits[:, [token for token in info.eos_ids if token < VOCAB]] = -1e4

    def forward(
        self, batch: ForwardBatch, pages: Sequence[Any], lora: Lora | None = None
    ) -> torch.Tensor:
        self.last_seconds = seconds = step_seconds(batch)
        self.free_at = max(self.free_at, time.monotonic()) + seconds
        self.total_seconds += seconds
        launched = time.thread_time() + launches(batch) * LAUNCH_SECONDS
        while time.thread_time() < launched:
            pass
        return self._logits[torch.from_numpy(batch.positions[batch.outputs] % VOCAB)]


class SimulatedStopwatch(Stopwatch):
    def __init__(self, model: SimulatedModel) -> None:
        self._model = model

    def stop(self) -> None:
        model = self._model
        model.free_at = max(model.free_at, time.monotonic())  # not before its last launch
        self._ready, self._seconds = model.free_at, model.last_seconds

    def done(self) -> bool:
        return time.monotonic() >= self._ready

    def wait(self) -> float:
        if (left := self._ready - time.monotonic()) > 0:
            time.sleep(left)
        return self._seconds


class WideSampler(Sampler):
    def random_words(self, chunks: Sequence[Chunk], count: int) -> torch.Tensor:
        """As many as the real vocabulary takes: no other work of the host's grows with that."""
        return super().random_words(chunks, 2 * math.ceil(REAL_VOCAB**0.5))[:, :count]


class StandIn(ModelRunner):
    overlaps = True

    def __init__(self, real: ModelRunner, info: ModelInfo) -> None:
        self._device = SimulatedModel(real, info)
        super().__init__(self._device, real._kernels, real.pages, threads=1)
        self.preprocessor, self.sampler = real.preprocessor, WideSampler(on_host=False)
        self.stopwatch = partial(SimulatedStopwatch, self._device)

    @property
    def busy_seconds(self) -> float:
        """Of simulated device time, up to now."""
        return self._device.total_seconds - max(0.0, self._device.free_at - time.monotonic())

    def submit(self, plan: StepPlan) -> StepFuture:
        folded = [new._replace(tokens=[t % VOCAB for t in new.tokens]) for new in plan.new]
        future = super().submit(replace(plan, new=folded))
        if self.overlaps or not plan.scheduled:
            return future
        result = future.result()
        return StepFuture(lambda: result)


def load(folder: Path, settings: EngineSettings) -> tuple[StandIn, ModelInfo]:
    """As `loading.load`, for any tiny model. What is on auto becomes what a GPU would get."""
    blocks = AUTO if settings.kv_cache else KV_TOKENS // settings.block_size
    usual: dict[str, Any] = loading.ON_GPU | {"kv_blocks": blocks}
    chosen = {name: value for name, value in usual.items() if getattr(settings, name) == AUTO}
    settings = replace(settings, **chosen, device="cpu", kernels="reference", threads=1)
    real, info = loading.load(folder, settings)
    fingerprint = f"simulated {info.fingerprint}"  # Its blocks must never pass for real ones.
    info = replace(info, fingerprint=fingerprint, double_cost_context=6 * HIDDEN, can_shift=False)
    return StandIn(real, info), info


def busy_share(
    runner: StandIn, info: ModelInfo, clients: int, prompts: tuple[int, int], requests: int
) -> float:
    """Each client sends a request when its last has ended. Timed over `requests` ends."""
    ends: SimpleQueue[EngineOutput] = SimpleQueue()
    serial = count()

    def order(most: int) -> EngineRequest:
        prompt, number = random_tokens(random.randint(*prompts)), next(serial)
        sampling = SamplingParams(top_p=0.9, repetition_penalty=1.1, seed=number)
        keys = block_keys(b"", prompt, info.settings.block_size)
        return EngineRequest(str(number), "", prompt, b"", keys, most, sampling)

    def on_outputs(outputs: list[EngineOutput]) -> None:
        for output in outputs:
            if output.finish_reason:
                ends.put(output)

    # The first ones are at all stages of their output, as in a steady state.
    first = [order(random.randint(1, 512)) for _ in range(clients)]
    later = [order(random.randint(128, 512)) for _ in range(requests + clients // 8 + 1)]
    engine, marks = Engine(scheduler_for(runner, info), runner, on_outputs), []
    try:
        for request in first:
            engine.add(request)
        for request in later:
            if error := ends.get(timeout=60).error:
                raise RuntimeError(error)
            marks.append((time.monotonic(), runner.busy_seconds))
            engine.add(request)
    finally:
        engine.stop()
    runner.submit(StepPlan(finished=[request.id for request in first + later]))
    (began, before), (ended, after) = marks[clients // 8], marks[-1]  # once all have started
    return 100 * (after - before) / (ended - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--requests", type=int, default=128, help="timed, in each repeat")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    sizes: dict[str, Any] = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    with tempfile.TemporaryDirectory() as folder:
        config = LlamaConfig(vocab_size=VOCAB, num_attention_heads=2, **sizes)
        LlamaForCausalLM(config).save_pretrained(folder)
        runner, info = load(Path(folder), EngineSettings(speculation=False))
    gc.freeze()  # or a full collection walks all of torch and transformers, for many steps' time

    def side(overlaps: bool, prompts: tuple[int, int]) -> float:
        runner.overlaps = overlaps
        return busy_share(runner, info, args.clients, prompts, args.requests)

    results = {
        f"Simulated H100, % of the time busy: prompts of {prompts[0]} to {prompts[1]} tokens": (
            alternate(
                {
                    "overlapped": partial(side, True, prompts),
                    "in turn": partial(side, False, prompts),
                },
                args.repeats,
            )
        )
        for prompts in ((256, 1536), (16, 256))
    }
    report("standin", results, simulated=True, **vars(args))


if __name__ == "__main__":
    main()
