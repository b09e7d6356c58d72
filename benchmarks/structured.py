"""Tokens per second of a batch in which half of the requests follow a schema, beside a free one."""

import argparse
import time
from functools import partial
from itertools import count

from actors.config import EngineSettings, ModelCard, ModelSource, export_tokenizer
from actors.engine.plan import Executor
from actors.engine.request import Equipment
from actors.engine.scheduler import Limits, Scheduler
from actors.protocol import Order, Sampling
from actors.worker.grammar import Grammars
from actors.worker.loading import load
from benchmarks.harness import alternate, report
from benchmarks.schemas import SCHEMAS
from cache.blocks import BlockPool
from cluster.config import Settings
from cluster.protocol.options import Options
from cluster.requests.grammars import build_grammar
from cluster.text.reasoning import Stage
from cluster.text.tool_calls import HERMES

BATCH, STEPS = 16, 96


def grammar_of(schema: object) -> str:
    asked = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    return build_grammar(Options.parse(asked), HERMES, Stage.ANSWERING, {})


def rate(executor: Executor, card: ModelCard, grammars: Grammars, constrained: int) -> float:
    """A request that ends is replaced by one with a one-token prompt, so every step is full."""
    scheduler, serial = Scheduler(BlockPool(card.kv_blocks), Limits.of(card)), count()
    texts, began = list(map(grammar_of, SCHEMAS)), time.perf_counter()
    for _ in range(STEPS):
        for place in (p for p in range(BATCH) if str(p) not in scheduler.requests):
            sampling = Sampling(seed=(number := next(serial)))
            order = Order(str(place), "", [100], b"", [], STEPS, sampling, card.eos_ids)
            guide = grammars.guide(texts[number % len(texts)]) if place < constrained else None
            scheduler.add(order, Equipment(guide))
        plan = scheduler.schedule()
        scheduler.commit(plan, executor.run(plan))
    return BATCH * STEPS / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=Settings().model)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    folder = ModelSource(args.model).fetch()
    executor, card = load(folder, EngineSettings())
    grammars = Grammars(export_tokenizer(folder)["tokenizer.json"], card.vocab_size, card.eos_ids)
    measure = partial(rate, executor, card, grammars)
    sides = {"half": partial(measure, BATCH // 2), "free": partial(measure, 0)}
    results = {"constrained (tokens/s)": alternate(sides, args.repeats)}
    report("structured", results, model=args.model, threads=card.threads)


if __name__ == "__main__":
    main()
