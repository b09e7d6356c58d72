"""Tokens per second of the engine beside `transformers.generate`, on the same threads."""

import argparse
import time
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM

from actors.loading import load
from actors.plan import Executor, Sampling
from actors.request import Order
from actors.scheduler import Limits, Scheduler
from actors.settings import EngineSettings, ModelCard
from actors.source import ModelSource
from benchmarks.harness import alternate, random_tokens, report
from cache.blocks import BlockPool
from cache.keys import block_keys

DECODE_STEPS = 32


class Case(NamedTuple):
    requests: int
    context: int
    decodes: bool


CASES = {
    "prefill, 1,024 tokens": Case(1, 1024, decodes=False),
    "decode, 1 request, context 160": Case(1, 160, decodes=True),
    "decode, 16 requests, context 160": Case(16, 160, decodes=True),
}


def ours(executor: Executor, card: ModelCard, case: Case) -> float:
    scheduler = Scheduler(BlockPool(card.kv_blocks), Limits.of(card))
    greedy, requests = Sampling(temperature=0), []
    for number in range(case.requests):
        prompt = random_tokens(case.context)
        keys = block_keys(b"", prompt, card.block_size)
        requests.append(scheduler.add(Order(str(number), "", prompt, b"", keys, 10**6, greedy)))

    def step() -> None:
        plan = scheduler.schedule()
        scheduler.commit(plan, executor.run(plan))

    began = time.perf_counter()
    while not all(request.generated for request in requests):
        step()
    prefilled = time.perf_counter()
    for _ in range(DECODE_STEPS if case.decodes else 0):
        step()
    return _rate(case, began, prefilled, time.perf_counter())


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
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    folder = ModelSource(args.model).fetch()
    executor, card = load(folder, EngineSettings(threads=args.threads))
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=card.dtype)
    model.to(card.device)

    def peer(case: Case) -> float:
        torch.set_num_threads(card.threads)
        return theirs(model, case)

    results = {
        f"{name} (tokens/s)": alternate(
            {"warmfront": partial(ours, executor, card, case), "transformers": partial(peer, case)},
            args.repeats,
        )
        for name, case in CASES.items()
    }
    report("engine", results, model=args.model, device=card.device, threads=card.threads)


if __name__ == "__main__":
    main()
