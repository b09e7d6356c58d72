"""What 8-bit weights and KV cost in perplexity, and what they give in memory and speed."""

import argparse
import math
import multiprocessing
import re
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from actors.config import EngineSettings, ModelSource
from actors.kernels import load_kernels
from actors.kernels.check import check_product
from actors.kernels.interface import Chunk
from actors.kernels.weights import quantize
from actors.models.building import build_model
from actors.models.checkpoint import Checkpoint
from actors.protocol import SamplingParams
from actors.worker.loading import load
from actors.worker.model_runner import ModelRunner
from benchmarks.engine import CASES, llama_cpp, ours
from benchmarks.harness import alternate, report

WINDOW = 512
SIDES: dict[str, dict[str, Any]] = {
    "int8": {"quantization": "int8", "kv_dtype": "int8"},
    "16 bits": {},
}


def perplexity(runner: ModelRunner, tokens: list[int]) -> float:
    losses = []
    for start in range(0, len(tokens) - WINDOW, WINDOW):
        own, scored = tokens[start : start + WINDOW + 1], range(WINDOW)
        chunk = Chunk("", own, len(own), 0, WINDOW, range(WINDOW), SamplingParams(), scored)
        losses.append(
            torch.nn.functional.cross_entropy(runner.logits([chunk]), torch.tensor(own[1:]))
        )
    return math.exp(sum(losses) / len(losses))


def loading_peak(folder: Path, quantization: Any) -> tuple[int, int]:
    """The bytes that a new process gains at most while it loads the weights, and that it keeps."""

    def resident(field: str) -> int:
        return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) << 10

    checkpoint, cpu = Checkpoint(folder), torch.device("cpu")
    kernels: Any = load_kernels("cpu", cpu, torch.float32)
    sample = torch.ones(64, 64, dtype=checkpoint.dtype)
    for grouped in False, True:  # so that the kernels' code is in memory already
        check_product(
            kernels, quantize(sample, quantization) if quantization else sample, grouped=grouped
        )
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before = resident("VmRSS")
    build_model(checkpoint, kernels, None, EngineSettings(quantization=quantization or "auto"))
    return resident("VmHWM") - before, kernels._arena.taken


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a text file, for the perplexity")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER", help="of its programs")
    parser.add_argument("--gguf", type=Path, help="the same model in Q8_0")
    args = parser.parse_args()
    folder = ModelSource(args.model).fetch()
    for name, settings in SIDES.items():
        with multiprocessing.get_context("spawn").Pool(1) as process:
            peak, weights = process.apply(loading_peak, (folder, settings.get("quantization")))
        print(
            f"{name}: loading adds {peak / weights:.2f} times the {weights / 1e6:.0f} MB of weights"
        )
    loaded = {name: load(folder, EngineSettings(**settings)) for name, settings in SIDES.items()}
    tokens = AutoTokenizer.from_pretrained(folder).encode(args.text.read_text())
    results = {
        "perplexity": {name: [perplexity(runner, tokens)] for name, (runner, _) in loaded.items()},
        "blocks": {name: [float(info.settings.kv_blocks)] for name, (_, info) in loaded.items()},
    }
    for name, case in list(CASES.items())[:3]:
        sides = {side: ours(runner, info, case) for side, (runner, info) in loaded.items()}
        if args.llama_cpp:
            threads = loaded["int8"][1].settings.threads
            sides["llama.cpp"] = llama_cpp(args.llama_cpp, args.gguf, threads, case)
        results[f"{name} (tokens/s)"] = alternate(sides, args.repeats)
    report("quantization", results, model=args.model, tokens=len(tokens))


if __name__ == "__main__":
    main()
