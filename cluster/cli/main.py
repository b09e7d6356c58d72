"""The commands. Those that talk to a running server import nothing heavy."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any, NoReturn
from urllib.parse import quote

import httpx
import typer
from rich.console import Console
from rich.table import Table

DEFAULT_CONFIG = Path(__file__).parents[2] / "configs" / "app.yaml"
DEFAULT_URL = "http://127.0.0.1:8000"

Url = Annotated[str, typer.Option(envvar="WARMFRONT_URL", help="The server's address.")]
AdminKey = Annotated[
    str | None, typer.Option(envvar="WARMFRONT_ADMIN_KEY", help="If the server has one.")
]

main = typer.Typer(
    help="Serve a language model to many tenants, from warm KV caches.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@main.command()
def serve(
    config: Annotated[Path, typer.Argument(show_default="the built-in one")] = DEFAULT_CONFIG,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="Overrides CONFIG.")] = None,
) -> None:
    """Start the cluster, and serve until interrupted."""
    from cluster.cli.configfile import read_config
    from cluster.cli.launch import LaunchError, launch

    sys.path.append(str(Path.cwd()))  # for plugins, as `serve run` does
    try:
        loaded = read_config(config)
        if port:
            loaded.serve.http_options.port = port
        launch(loaded)
    except (ValueError, OSError, LaunchError) as error:
        _fail(error)


@main.command()
def check(config: Path) -> None:
    """Check a config without starting or downloading anything."""
    from cluster.cli.configfile import read_config

    sys.path.append(str(Path.cwd()))
    try:
        settings = read_config(config).settings
        if Path((source := settings.source()).model).is_absolute():
            source.fetch()
    except ValueError as error:
        _fail(error)
    tenants = ", ".join(sorted({"default", *settings.tenants}))
    print(f"The config is valid. Model: {settings.model}. Tenants: {tenants}.")


@main.command()
def status(
    as_json: Annotated[bool, typer.Option("--json", help="Print all of it, as JSON.")] = False,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
) -> None:
    """Show the pools and their replicas."""
    state = _ask(url, admin_key, "GET", "/admin/status")
    if as_json:
        print(json.dumps(state, indent=2))
        return
    redis = "connected" if state["redis"]["connected"] else f"AWAY ({state['redis']['reason']})"
    print(f"Model: {state['model']}\nRedis: {redis}")
    table = Table("pool", "replica", "pid", "running", "waiting", "held", "cached", "blocks")
    for name, pool in state["pools"].items():
        print(_pool_line(name, pool))
        for replica in pool["replicas"]:
            cells = [replica[key] for key in ("id", "pid", "running", "waiting")]
            cells += [replica["blocks"][key] for key in ("held", "cached", "total")]
            table.add_row(name, *map(str, cells))
    Console(markup=False).print(table)


@main.command()
def scale(tenant: str, replicas: int, url: Url = DEFAULT_URL, admin_key: AdminKey = None) -> None:
    """Set the size of TENANT's own pool, or of the pool `shared`."""
    path = f"/admin/pools/{quote(tenant, safe='')}"
    print(_pool_line(tenant, _ask(url, admin_key, "PATCH", path, {"replicas": replicas})))


def _pool_line(name: str, pool: dict[str, Any]) -> str:
    reason = f" ({pool['reason']})" if pool["reason"] else ""
    return f"Pool {name}: {pool['ready']} of {pool['target']} ready{reason}"


def _ask(url: str, key: str | None, method: str, path: str, body: object = None) -> Any:
    headers = {"authorization": f"Bearer {key}"} if key else {}
    try:
        response = httpx.request(
            method, url.rstrip("/") + path, json=body, headers=headers, timeout=30
        )
        answer = response.json()
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        _fail(f"no Warmfront answers at {url} ({error}); start one, or give --url")
    if response.status_code == 401:
        _fail("this server needs its admin key: set WARMFRONT_ADMIN_KEY or give --admin-key")
    if response.is_error:
        _fail(answer["error"]["message"] if "error" in answer else response.text)
    return answer


def _fail(problem: object) -> NoReturn:
    print(f"warmfront: {problem}", file=sys.stderr)
    raise typer.Exit(1)
