"""Tokens per second with speculation and without, after the first token. The tokens must be equal.

Each run starts with an empty cache and no recent outputs, so no answer is drafted from itself.
"""

import argparse
import time
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from transformers import AutoTokenizer

from actors.config import EngineSettings, ModelSource, export_tokenizer
from actors.protocol import EngineRequest, SamplingParams
from actors.worker.loading import load
from actors.worker.preprocessor import RequestPreprocessor
from benchmarks.harness import alternate, report
from benchmarks.scheduling import scheduler_for, step
from benchmarks.structured import grammar_of
from cache.keys import block_keys
from cluster.config import Settings

PASSAGE = (
    "The lighthouse at Cape Arden was built in 1871, after three ships had been lost on the reef "
    "in a single winter. Its first keeper, a retired pilot named Elias Thorne, carried oil up the "
    "ninety steps twice a night and wrote the weather in a book that the village still owns. When "
    "the lamp was electrified, the keeper's cottage became a school, and later a small museum. "
    "Visitors today can climb to the gallery, look at the original lens, and on a clear morning "
    "see the islands forty miles to the north."
)
FILE = """def load_orders(path):
    orders = []
    with open(path) as file:
        for line in file:
            name, quantity, price = line.strip().split(",")
            orders.append({"name": name, "quantity": int(quantity), "price": float(price)})
    return orders


def total(orders):
    result = 0
    for order in orders:
        result += order["quantity"] * order["price"]
    return result


def largest(orders):
    return max(orders, key=lambda order: order["quantity"] * order["price"])
"""
PEOPLE = (
    "Maria Lopez, 34, is a nurse in Madrid, Spain. Write to her at maria.lopez@example.com.",
    "Tom Becker is a 51-year-old carpenter from Hamburg in Germany (tom@example.org).",
    "Our new teacher, Aiko Sato (aiko.s@example.net), is 28 and lives in Osaka, Japan.",
)
FIELDS = "first_name", "last_name", "age", "occupation", "city", "country", "email_address"
PERSON = {
    "type": "object",
    "properties": {name: {"type": "integer" if name == "age" else "string"} for name in FIELDS},
    "required": list(FIELDS),
    "additionalProperties": False,
}
TOPICS = "tides bees glass chess rain bread maps owls salt jazz silk moss rust kites tea fog"


class Case(NamedTuple):
    batches: list[list[str]]  # of prompts, one after another
    max_tokens: int
    temperature: float = 0.0
    grammar: str = ""
    opening: str = ""  # of the answer. Without one, so small a model ignores the file.


def cases() -> dict[str, Case]:
    edit = f"```python\n{FILE}```\nRename `result` to `amount` in this file. Give the whole file."
    extract = [[f"Describe this person in JSON.\n\n{text}"] for text in PEOPLE]
    return {
        "copying": Case([[f"Repeat this passage exactly.\n\n{PASSAGE}"]], 110),
        "editing a file": Case([[edit]], 130, opening="```python\ndef load_orders"),
        "JSON under a schema": Case(extract, 90, grammar=grammar_of(PERSON)),
        "fresh text": Case([["Write a story about a journey over the mountains."]], 128, 0.8),
        "sixteen streams": Case([[f"Write about {each}." for each in TOPICS.split()]], 64, 0.8),
    }


class Bench:
    def __init__(self, model: str) -> None:
        folder = ModelSource(model).fetch()
        self.runner, on = load(folder, EngineSettings())
        off = replace(on, settings=replace(on.settings, speculation=False))
        self.infos, files = {"auto": on, "off": off}, partial(export_tokenizer, folder)
        self.counts: dict[tuple[str, str], Counter[str]] = {}  # of the last run, by case and side
        self._preprocessors = {k: RequestPreprocessor(v, files) for k, v in self.infos.items()}
        self._tokenizer: Any = AutoTokenizer.from_pretrained(folder)
        self._outputs: dict[str, list[list[int]]] = {}

    def rate(self, name: str, case: Case, side: str) -> float:
        runner, seconds, outputs = self.runner, 0.0, []
        runner.preprocessor = self._preprocessors[side]
        scheduler = scheduler_for(runner, self.infos[side])
        counts = self.counts[name, side] = Counter()
        for prompts in case.batches:
            asked = [self._request(case, seed, text) for seed, text in enumerate(prompts)]
            assert not any(runner.prepare(each).result() for each in asked if each.grammar)
            requests = [scheduler.add(each) for each in asked]
            while not all(request.generated for request in requests):
                step(scheduler, runner)
            began = time.perf_counter()
            while scheduler.requests:
                new = step(scheduler, runner)
                counts.update(decodes=len(new), tokens=sum(len(each.token_ids) for each in new))
            seconds += time.perf_counter() - began
            step(scheduler, runner)  # tells the runner that they have finished
            outputs += [request.tokens for request in requests]
        assert self._outputs.setdefault(name, outputs) == outputs, f"{name}: the tokens differ"
        speculator = scheduler.speculator
        counts.update(drafted=speculator.drafted.total(), accepted=speculator.accepted.total())
        return counts["tokens"] / seconds

    def _request(self, case: Case, seed: int, text: str) -> EngineRequest:
        chat, info = [{"role": "user", "content": text}], self.infos["auto"]
        prompt = self._tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        prompt += self._tokenizer.encode(case.opening, add_special_tokens=False)
        keys = block_keys(b"", prompt, info.settings.block_size)
        terms = case.max_tokens, SamplingParams(case.temperature, seed=seed), info.eos_ids
        return EngineRequest(str(seed), "", prompt, b"", keys, *terms, grammar=case.grammar)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=Settings().model)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    bench, results = Bench(args.model), {}
    for name, case in cases().items():
        sides = {side: partial(bench.rate, name, case, side) for side in bench.infos}
        results[f"{name} (tokens/s)"] = alternate(sides, args.repeats)
        own = bench.counts[name, "auto"]
        print(
            f"{name}: {own['tokens']} tokens, {own['decodes'] / own['tokens']:.2f} steps per token,"
            f" {own['accepted']} of {own['drafted']} drafted tokens accepted"
        )
    report("speculation", results, model=args.model, threads=bench.infos["auto"].settings.threads)


if __name__ == "__main__":
    main()
