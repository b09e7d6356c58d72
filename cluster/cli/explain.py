"""`warmfront explain`."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.cells import cell_len

from cluster.cli.client import DEFAULT_URL, AdminKey, AsJson, ModelName, Url, ask, fail, print_table

# Of a request's body, the fields that decide its tokens and its route.
_ROUTED = {"prompt", "messages", "model", "cache_salt", "prompt_cache_key", "tools", "tool_choice"}
_ROUTED |= {"chat_template_kwargs", "reasoning_effort", "truncate_prompt_tokens"}
_ROUTED |= {"add_generation_prompt", "continue_final_message"}
_SHOWN = 32  # characters on each side, so that no line wraps
_CAUSES = {
    "differs": "differs from the nearest earlier one",
    "image": "has another image than the nearest earlier one",
    "no_checkpoint": "was seen before, but has no checkpoint to resume from yet",
    "evicted": "was seen before, but is no longer cached",
    "new": "goes beyond what is cached",
}


def explain(
    prompt: Annotated[str | None, typer.Argument(help="Text, or - to read it from stdin.")] = None,
    file: Annotated[Path | None, typer.Option(help="A request's JSON body, instead.")] = None,
    tenant: str = "default",
    model: ModelName = None,
    as_json: AsJson = False,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
) -> None:
    """Show where a prompt would go, and where it leaves the tenant's cache."""
    if (prompt is None) == (file is None):
        fail("give either a prompt or --file")
    body = _read_body(file) if file else {"prompt": sys.stdin.read() if prompt == "-" else prompt}
    body |= {"model": model} if model else {}
    answer = ask(url, admin_key, "POST", "/v1/cache/explain", body, tenant)
    if as_json:
        print(json.dumps(answer, indent=2))
        return
    print(
        f"{answer['cached_tokens']} of {answer['prompt_tokens']} tokens are cached on "
        f"{answer['replica']}, the choice in pool {answer['pool']}.\n"
    )
    _print_costs(answer["candidates"], answer["replica"])
    divergence = answer["divergence"]
    if divergence and divergence["cause"] == "cache_off":
        print("\nThis tenant caches nothing: it has `cache: false` or `max_cache_share: 0`.")
    elif divergence:
        _print_divergence(divergence)


def _read_body(file: Path) -> dict[str, Any]:
    try:
        body = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        fail(f"can't read {file} as JSON: {error}")
    body = body if isinstance(body, dict) else {"messages": body}
    return {name: body[name] for name in _ROUTED if name in body}


def _print_costs(candidates: list[dict[str, Any]], choice: str) -> None:
    scorers = list(next(each["costs"] for each in candidates if each["costs"] is not None))
    rows = []
    for each in candidates:
        costs = ["filtered out"]
        if each["costs"] is not None:
            costs = [f"{cost:.0f}" for cost in (*each["costs"].values(), each["total"])]
        rows.append(
            ["*" * (each["replica"] == choice), each["replica"], each["cached_tokens"], *costs]
        )
    print_table(["", "replica", "cached", *scorers, "total"], rows)


def _print_divergence(divergence: dict[str, Any]) -> None:
    before, after, earlier = (
        repr(divergence[part] or "")[1:-1] for part in ("before", "after", "earlier")
    )
    before, after, earlier = before[-_SHOWN:], after[:_SHOWN], earlier[:_SHOWN]
    print(f"\nAt token {divergence['token']} the prompt {_CAUSES[divergence['cause']]}:")
    if earlier:
        print(f"  earlier  {before}{earlier}")
    print(f"  this     {before}{after}\n           {' ' * cell_len(before)}^")
