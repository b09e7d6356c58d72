"""Tokens per second of a batch in which half of the requests follow a schema, beside a free one."""

import argparse
import time
from functools import partial
from itertools import count

from actors.config import EngineSettings, ModelInfo, ModelSource, export_tokenizer
from actors.engine.plan import Runner
from actors.engine.request import Equipment
from actors.engine.scheduler import Scheduler, SchedulerConfig
from actors.protocol import EngineRequest, SamplingParams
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


def rate(runner: Runner, info: ModelInfo, grammars: Grammars, constrained: int) -> float:
    """A request that ends is replaced by one with a one-token prompt, so every step is full."""
    scheduler, serial = Scheduler(BlockPool(info.kv_blocks), SchedulerConfig.of(info)), count()
    texts, began = list(map(grammar_of, SCHEMAS)), time.perf_counter()
    for _ in range(STEPS):
        for place in (p for p in range(BATCH) if str(p) not in scheduler.requests):
            sampling = SamplingParams(seed=(number := next(serial)))
            order = EngineRequest(str(place), "", [100], b"", [], STEPS, sampling, info.eos_ids)
            matcher = grammars.matcher(texts[number % len(texts)]) if place < constrained else None
            scheduler.add(order, Equipment(matcher))
        plan = scheduler.schedule()
        scheduler.commit(plan, runner.run(plan))
    return BATCH * STEPS / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=Settings().model)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    folder = ModelSource(args.model).fetch()
    runner, info = load(folder, EngineSettings())
    grammars = Grammars(export_tokenizer(folder)["tokenizer.json"], info.vocab_size, info.eos_ids)
    measure = partial(rate, runner, info, grammars)
    sides = {"half": partial(measure, BATCH // 2), "free": partial(measure, 0)}
    results = {"constrained (tokens/s)": alternate(sides, args.repeats)}
    report("structured", results, model=args.model, threads=info.threads)


if __name__ == "__main__":
    main()
