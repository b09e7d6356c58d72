"""Runs the sides of a comparison in turn, so that a noisy machine treats them alike."""

import json
import os
import platform
import random
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import median
from typing import Any

RESULTS = Path(__file__).parent / "results"
Samples = dict[str, list[float]]  # by side


def alternate(sides: Mapping[str, Callable[[], float]], repeats: int) -> Samples:
    """One round to warm up, then `repeats` measured ones."""
    rounds = [{name: side() for name, side in sides.items()} for _ in range(1 + repeats)]
    return {name: [measured[name] for measured in rounds[1:]] for name in sides}


def random_tokens(count: int) -> list[int]:
    """A prompt that no cache has seen."""
    return [random.randrange(100, 30_000) for _ in range(count)]


def spread(values: list[float]) -> str:
    return f"{median(values):.4g} ({min(values):.4g} to {max(values):.4g})"


def report(name: str, results: Mapping[str, Samples], **conditions: Any) -> None:
    """Print medians and ranges, with the first side's ratio to each other one, and save them."""
    for case, samples in results.items():
        print(case)
        first, *_ = samples
        for side, values in samples.items():
            ratios = [a / b for a, b in zip(samples[first], values, strict=True) if b]
            ratio = f"   {first} / {side}: {spread(ratios)}" if side != first and ratios else ""
            print(f"  {side:13} {spread(values)}{ratio}")
    save(name, results, **conditions)


def save(name: str, results: Mapping[str, Samples], **conditions: Any) -> None:
    machine = {"platform": platform.platform(), "cores": os.cpu_count()}
    RESULTS.mkdir(exist_ok=True)
    saved = {"machine": machine, "conditions": conditions, "results": results}
    (RESULTS / f"{name}.json").write_text(json.dumps(saved, indent=2))
    _plot(results, RESULTS / f"{name}.png")


def _plot(results: Mapping[str, Samples], path: Path) -> None:
    """A panel for each case, with each side's median and range."""
    try:
        from matplotlib.figure import Figure
    except ImportError:  # as on a bare GPU machine
        print("Install matplotlib to get a plot.")
        return
    heights = [1.5 + len(samples) for samples in results.values()]
    figure = Figure((8, 0.35 * sum(heights) + 0.5), layout="constrained")
    panels = figure.subplots(len(results), squeeze=False, height_ratios=heights)[:, 0]
    for panel, (case, samples) in zip(panels, results.items(), strict=True):
        middles = [median(values) for values in samples.values()]
        ranges = [[abs(end(v) - median(v)) for v in samples.values()] for end in (min, max)]
        panel.barh(list(samples), middles, xerr=ranges)
        panel.set_title(case, loc="left", fontsize=10)
        panel.invert_yaxis()
    figure.savefig(path)
