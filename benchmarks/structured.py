"""Tokens per second of a batch in which half of the requests follow a schema, beside a free one."""

import argparse
import time
from functools import partial
from itertools import count

from actors.config import EngineSettings, ModelInfo, ModelSource
from actors.engine.plan import Runner
from actors.protocol import EngineRequest, SamplingParams
from actors.worker.loading import load
from benchmarks.harness import alternate, report
from benchmarks.scheduling import scheduler_for, step
from benchmarks.schemas import SCHEMAS
from cluster.config import Settings
from cluster.protocol.grammars import build_grammar
from cluster.protocol.options import Options
from cluster.text.formats import HERMES
from cluster.text.reasoning import Stage

BATCH, STEPS = 16, 96


def grammar_of(schema: object) -> str:
    asked = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    return build_grammar("", Options.parse(asked), HERMES, Stage.ANSWERING, {})


def rate(runner: Runner, info: ModelInfo, constrained: int) -> float:
    """A request that ends is replaced by one with a one-token prompt, so every step is full."""
    scheduler, serial = (
        scheduler_for(runner, info),
        count(),
    )
    ids: dict[int, str] = {}
    texts, began = list(map(grammar_of, SCHEMAS)), time.perf_counter()
    for _ in range(STEPS):
        for place in [p for p in range(BATCH) if ids.get(p) not in scheduler.requests]:
            sampling = SamplingParams(seed=(number := next(serial)))
            order = EngineRequest(str(number), "", [100], b"", [], STEPS, sampling, info.eos_ids)
            ids[place] = order.id
            if place < constrained:
                order.grammar = texts[number % len(texts)]
                runner.prepare(order).result()
            scheduler.add(order)
        step(scheduler, runner)
    return BATCH * STEPS / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=Settings().model)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    folder = ModelSource(args.model).fetch()
    runner, info = load(folder, EngineSettings(speculation=False))
    measure = partial(rate, runner, info)
    sides = {"half": partial(measure, BATCH // 2), "free": partial(measure, 0)}
    results = {"constrained (tokens/s)": alternate(sides, args.repeats)}
    report("structured", results, model=args.model, threads=info.settings.threads)


if __name__ == "__main__":
    main()
