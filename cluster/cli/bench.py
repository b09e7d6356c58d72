"""`warmfront bench`."""

import asyncio
import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import httpx
import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from cluster.cli.client import (
    DEFAULT_URL,
    AdminKey,
    AsJson,
    ModelName,
    Url,
    answer_of,
    fail,
    headers_of,
    print_table,
    unreachable,
)

_DESCRIBED = {
    "rate": 1,
    "prompt_tokens": 512,
    "shared_tokens": 0,
    "prefixes": 1,
    "output_tokens": 64,
}


def _part(name: str, help: str, least: float = 1) -> Any:
    panel = "A described load"
    return typer.Option(
        min=least, help=help, show_default=str(_DESCRIBED[name]), rich_help_panel=panel
    )


def bench(
    target: Annotated[
        float, typer.Option(min=1e-3, help="Seconds to the first token, at p90.")
    ] = 1,
    seconds: Annotated[float, typer.Option(min=1, help="For how long requests are sent.")] = 60,
    rate: Annotated[float | None, _part("rate", "Requests a second.", 1e-3)] = None,
    prompt_tokens: Annotated[int | None, _part("prompt_tokens", "In each request.")] = None,
    shared_tokens: Annotated[
        int | None, _part("shared_tokens", "Of those, in a common prefix.", 0)
    ] = None,
    prefixes: Annotated[int | None, _part("prefixes", "How many such prefixes there are.")] = None,
    output_tokens: Annotated[int | None, _part("output_tokens", "In each answer.")] = None,
    trace: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="In Mooncake's format.")
    ] = None,
    speed: Annotated[
        float, typer.Option(min=1e-3, help="Plays the trace so many times as fast.")
    ] = 1,
    seed: Annotated[int, typer.Option(help="Of a described load's arrivals.")] = 0,
    plot: Annotated[Path, typer.Option(dir_okay=False, help="A PNG, SVG or PDF.")] = Path(
        "warmfront-bench.png"
    ),
    tenant: str = "default",
    model: ModelName = None,
    as_json: AsJson = False,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
) -> None:
    """Send a load to an idle cluster, and say how many replicas and how much cache it needs."""
    from cluster.bench import loads, study
    from cluster.bench.client import RefusedError

    parts = rate, prompt_tokens, shared_tokens, prefixes, output_tokens
    given = {name: part for name, part in zip(_DESCRIBED, parts, strict=True) if part is not None}
    if not all(map(math.isfinite, (target, seconds, speed, *given.values()))):
        fail("every number should be finite")
    if trace and given:
        fail(f"--{next(iter(given)).replace('_', '-')} describes a load, and can't go with --trace")
    if plot.suffix not in (".png", ".svg", ".pdf") or not plot.parent.is_dir():
        fail(f"--plot {plot} should end in .png, .svg or .pdf, in a folder that exists")
    described = loads.Description(**_DESCRIBED | given)  # type: ignore[arg-type]
    if described.shared_tokens > described.prompt_tokens:
        fail("--shared-tokens is more than --prompt-tokens")
    calls: Iterable[loads.Call] = described.calls(seed)
    try:
        calls = loads.read_trace(trace, speed) if trace else calls
    except (ValueError, OSError) as error:
        fail(f"can't read {trace} as JSON lines in UTF-8: {error}")

    async def run(progress: Progress) -> study.Report:
        limits, headers = httpx.Limits(max_connections=None), headers_of(admin_key, tenant)
        async with httpx.AsyncClient(
            base_url=url, headers=headers, timeout=900, limits=limits
        ) as client:
            scale = loads.TRACE_SCALE if trace else described.scale
            return await study.Study(client, tenant, model, progress).report(
                calls, scale, seconds, target
            )

    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn()
    try:
        with Progress(*columns, console=Console(stderr=True)) as progress:
            report = asyncio.run(run(progress))
    except httpx.HTTPStatusError as error:
        fail(
            answer_of(error.response)
            if "json" in error.response.headers.get("content-type", "")
            else error
        )
    except (study.BenchError, RefusedError) as error:
        fail(error)
    except (httpx.HTTPError, httpx.InvalidURL, json.JSONDecodeError) as error:
        unreachable(url, error)
    if as_json:
        print(json.dumps(report))
    else:
        _print(report)
        print(f"The plot is {plot}.")
    try:
        study.plot(report, plot)
    except OSError as error:
        fail(error)


def _print(report: dict[str, Any]) -> None:
    print(
        "Pool {pool}. Replicas: {replicas}, each with a cache of {cache_tokens:,} tokens.\n"
        "{requests} requests: the first token took {p50:.3f} s at the median, {p90:.3f} s at p90. "
        "{cached:.0%} of prompt tokens were cached.".format(**report, **report["measured"])
    )
    if report["too_long"]:
        print(f"Left out as too long for the context: {report['too_long']}.")
    if failures := report["failures"]:
        print(
            f"Failed, and left out: {sum(failures.values())}. The first: {next(iter(failures))!a}"
        )
    left_out = " and ".join(report["not_simulated"])
    print(f"\nPredicted{left_out and f', leaving out {left_out}'}:")
    print_table(
        ["replicas", "median (s)", "p90 (s)", "cached", "p90 if the load lasts (s)"],
        (
            "{replicas} {p50:.3f} {p90:.3f} {cached:.0%} {lasting_p90:.3f}".format(**row).split()
            for row in report["predicted"]
        ),
    )
    print(f"\nFor a p90 of {report['target']:g} s:")
    if not report["needs"]:
        print("No number of replicas is enough, since the prompts take longer to compute.")
    for field, start in (
        ("needs", "This load needs"),
        ("needs_with_more_cache", "Or, with more cache,"),
    ):
        if need := report[field]:
            replicas, tokens = need["replicas"], need["cache_tokens"]
            print(
                f"{start} {replicas} replica{'s' * (replicas > 1)} with {tokens:,} tokens of cache "
                f"each ({-(-tokens // report['block_size']):,} blocks)."
            )
