"""`warmfront cache`."""

from typing import Annotated

import typer

from cluster.cli.client import DEFAULT_URL, AdminKey, ModelName, Url, ask, query

cache = typer.Typer(help="Look at a tenant's cache.", no_args_is_help=True)


@cache.command()
def tree(
    tenant: Annotated[str, typer.Argument()] = "default",
    model: ModelName = None,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
) -> None:
    """Print the tenant's cached prefixes, with their lengths, holders and tiers."""
    nodes = ask(url, admin_key, "GET", "/v1/cache/tree" + query(model=model), tenant=tenant)[
        "nodes"
    ]
    print(f"{tenant}: {sum(node['tokens'] for node in nodes)} tokens cached")
    last_child = {node["parent"]: index for index, node in enumerate(nodes)}
    margins: dict[int | None, str] = {None: ""}
    for index, node in enumerate(nodes):
        margin, is_last = margins[node["parent"]], last_child[node["parent"]] == index
        margins[index] = margin + ("   " if is_last else "│  ")
        holders = ", ".join(f"{who} ({tier})" for who, tier in sorted(node["holders"].items()))
        end = node["start"] + node["tokens"]
        print(f"{margin}{'└─' if is_last else '├─'} {node['tokens']} tokens, to {end}: {holders}")
