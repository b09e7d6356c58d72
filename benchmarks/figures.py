"""What the routing benchmarks report of a run, whether it was real or simulated."""

from collections.abc import Sequence

import numpy as np

from benchmarks.harness import Samples
from cluster.bench.client import Answer

REUSE, MEAN, P90 = "reuse (%)", "mean first token (ms)", "p90 first token (ms)"


def figures_of(answers: Sequence[Answer]) -> dict[str, float]:
    waits = [1000 * answer.first_token for answer in answers]
    cached = sum(answer.cached_tokens for answer in answers)
    return {
        REUSE: 100 * cached / sum(answer.prompt_tokens for answer in answers),
        MEAN: float(np.mean(waits)),
        P90: float(np.percentile(waits, 90)),
    }


def record(results: dict[str, Samples], case: str, side: str, figures: dict[str, float]) -> None:
    print(f"{case}, {side}:", *(f"{value:.1f}" for value in figures.values()), flush=True)
    for name, value in figures.items():
        results.setdefault(f"{case}: {name}", {}).setdefault(side, []).append(value)
