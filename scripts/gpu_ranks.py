"""The part of `scripts/gpu-check` that compares two ranks with one."""

import random
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from actors.engine.plan import ReadBlocks, StepPlan, WriteBlocks
from actors.kernels.check import relative_error
from actors.parallel.ranks import Leader
from actors.parallel.runner import load_on_ranks
from actors.protocol import SamplingParams
from actors.worker.loading import load
from benchmarks.engine_loop import EngineLoop
from scripts.gpu_comparisons import VOCAB, WHOLE_ENGINE, _random_model, _within
from scripts.gpu_parts import SMALL, Findings


def compare() -> Findings:
    """Over NCCL, with graphs and overlapping steps. Over gloo if there is no GPU."""
    alone = replace(WHOLE_ENGINE, device="cpu" if SMALL else "cuda")
    leader = Leader(split := replace(alone, tensor_parallel=2))
    yield "backend", torch.distributed.get_backend()
    with tempfile.TemporaryDirectory() as folder:
        _random_model("llama", small=False).save_pretrained(folder)
        one, two = load(Path(folder), alone), load_on_ranks(leader, Path(folder), split)
    yield "graphs", two[1].settings.cuda_graphs
    if not (SMALL or two[1].settings.cuda_graphs):
        raise RuntimeError("the graphs failed their check at start")
    prompts = [random.choices(range(VOCAB), k=n) for n in ((40, 3) if SMALL else (700, 129, 40, 1))]
    scores, most = [], 4 if SMALL else 24
    for loaded in one, two:
        with EngineLoop(*loaded) as loop:
            outputs = loop.generate(prompts, most, SamplingParams(temperature=0, logprobs=0))
        scores.append(torch.tensor([[score.logprob for score in each] for each in outputs]))
    yield from _within("error", [relative_error(*scores)], 1e-3)

    read = StepPlan(kv_operations=[ReadBlocks(range(256))])
    payloads = one[0].submit(read).result().payloads[::-1]
    two[0].submit(StepPlan(kv_operations=[WriteBlocks(range(256), payloads)]))
    if two[0].submit(read).result().payloads != payloads:
        raise RuntimeError("blocks changed on their way through the ranks")
    yield "blocks", "agree"
    leader.close()
