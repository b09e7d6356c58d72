"""Tokens per second of the engine beside llama.cpp and transformers, on the same threads."""

import argparse
import json
import subprocess
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM

from actors.config import EngineSettings, ModelInfo, ModelSource
from actors.engine.plan import Runner
from actors.protocol import EngineRequest, SamplingParams
from actors.worker.loading import load
from benchmarks.harness import alternate, random_tokens, report
from benchmarks.scheduling import scheduler_for, step
from cache.keys import block_keys

DECODE_STEPS = 32


class Case(NamedTuple):
    requests: int
    context: int
    decodes: bool = True
    shared: bool = False


CASES = {
    "prefill, 1,024 tokens": Case(1, 1024, decodes=False),
    "decode, 1 request, context 160": Case(1, 160),
    "decode, 16 requests, context 160": Case(16, 160),
    "decode, 16 requests, context 1,056": Case(16, 1056),
    "decode, 16 requests sharing 1,024 tokens": Case(16, 1024, shared=True),
}


def ours(runner: Runner, info: ModelInfo, case: Case) -> Callable[[], float]:
    """It counts a token for each step, and so doesn't speculate."""
    scheduler = scheduler_for(
        runner, replace(info, settings=replace(info.settings, speculation=False))
    )
    prompts = [random_tokens(case.context) for _ in range(case.requests)]
    if case.shared:
        prompts = [prompts[0] + random_tokens(1) for _ in prompts]

    def measure() -> float:
        """Contexts to decode from stay cached, to spare later rounds their prefill."""
        asked = prompts if case.decodes else [random_tokens(case.context)]
        for most in (1, 10**6) if case.decodes else (1,):  # First alone, so that all start level.
            requests, began = [], time.perf_counter()
            for number, prompt in enumerate(asked):
                keys, greedy = (
                    block_keys(b"", prompt, info.settings.block_size),
                    SamplingParams(temperature=0),
                )
                requests.append(
                    scheduler.add(EngineRequest(str(number), "", prompt, b"", keys, most, greedy))
                )
            while not all(request.generated for request in requests):
                step(scheduler, runner)
        prefilled = time.perf_counter()
        for _ in range(DECODE_STEPS if case.decodes else 0):
            step(scheduler, runner)
        ended = time.perf_counter()
        for name in list(scheduler.requests):
            scheduler.abort(name)
        return _rate(case, began, prefilled, ended)

    return measure


def llama_cpp(folder: Path, gguf: Path, threads: int, case: Case) -> Callable[[], float]:
    """At the best of its settings. It computes a prompt once, and copies or shares its KV."""
    steps = DECODE_STEPS if case.decodes else 1
    sizes = {"-npp": case.context, "-ntg": steps, "-npl": case.requests, "-t": threads}
    sizes |= {"-tb": threads, "-c": case.requests * (case.context + 256)}
    command = [str(folder / "llama-batched-bench"), "-m", str(gguf), "-pps"]
    command += ["--output-format", "jsonl", *(str(word) for pair in sizes.items() for word in pair)]

    def measure(settings: list[str]) -> float:
        printed = subprocess.run(command + settings, capture_output=True, text=True, check=True)
        figures = json.loads(printed.stdout.strip().splitlines()[-1])
        return float(figures["speed_tg" if case.decodes else "speed_pp"])

    caches: list[list[str]] = [[], ["-kvu"]] if case.shared else [[]]
    best = max((["-fa", flash, *cache] for flash in ("on", "off") for cache in caches), key=measure)
    print("llama.cpp is fastest with", *best, flush=True)
    return partial(measure, best)


def theirs(model: Any, case: Case) -> float:
    prompts = [random_tokens(case.context) for _ in range(case.requests)]
    ids, moments = torch.tensor(prompts, device=model.device), []

    def note_time(tokens: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        tokens[0, -1].item()  # waits for a GPU
        moments.append(time.perf_counter())
        return torch.zeros(len(tokens), dtype=torch.bool, device=tokens.device)

    began = time.perf_counter()
    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=1 + (DECODE_STEPS if case.decodes else 0),
        do_sample=False,
        eos_token_id=None,
        stopping_criteria=[note_time],
    )
    return _rate(case, began, moments[0], moments[-1])


def _rate(case: Case, began: float, prefilled: float, ended: float) -> float:
    if case.decodes:
        return case.requests * DECODE_STEPS / (ended - prefilled)
    return case.requests * case.context / (prefilled - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER", help="of its programs")
    parser.add_argument("--gguf", type=Path, help="the same model, for llama.cpp")
    parser.add_argument("--only", default="", help="words in the names of the cases to run")
    args = parser.parse_args()
    folder = ModelSource(args.model).fetch()
    settings = EngineSettings(threads=args.threads or 0, dtype=args.dtype)
    runner, info = load(folder, settings)
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=info.settings.dtype)
    model.to(info.settings.device)
    results = {}
    for name, case in CASES.items():
        if args.only not in name:
            continue
        sides = {"warmfront": ours(runner, info, case)}
        if args.llama_cpp:
            sides["llama.cpp"] = llama_cpp(args.llama_cpp, args.gguf, info.settings.threads, case)
        if case.requests * case.context < 4096:  # It would prefill them all in every round.
            sides["transformers"] = partial(theirs, model, case)
        results[f"{name} (tokens/s)"] = alternate(sides, args.repeats)
    report(
        "engine",
        results,
        model=args.model,
        device=info.settings.device,
        threads=info.settings.threads,
    )


if __name__ == "__main__":
    main()
