"""The commands. Those that talk to a running server import nothing heavy."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from cluster.cli import backup, batch, bench, cache, explain, models, requests, tenants
from cluster.cli.client import (
    DEFAULT_URL,
    AdminKey,
    AsJson,
    ModelName,
    Url,
    ask,
    fail,
    path,
    print_table,
)
from cluster.control.release import VERSION

DEFAULT_CONFIG = Path(__file__).parents[2] / "configs" / "app.yaml"
RAY_DEFAULTS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DEDUP_LOGS": "0",  # or it drops request lines that look alike
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",  # or a frozen one keeps its GPU as it "drains"
    "RAY_worker_niceness": "0",  # for Serve's proxy
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "20",  # or a start fails on a busy machine
}

main = typer.Typer(
    help="Serve language models to many tenants, from warm KV caches.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
main.add_typer(models.models, name="models")
main.add_typer(tenants.tenants, name="tenants")
main.add_typer(tenants.keys, name="keys")
main.add_typer(cache.cache, name="cache")
main.add_typer(requests.requests, name="requests")
main.command()(explain.explain)
main.command()(tenants.usage)
main.command()(batch.batch)
main.command()(bench.bench)
main.command()(backup.backup)
main.command()(backup.restore)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"warmfront {VERSION}")
        raise typer.Exit


@main.callback()
def options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print it, and end.")
    ] = False,
) -> None:
    pass


@main.command()
def serve(
    config: Annotated[Path, typer.Argument(show_default="the built-in one")] = DEFAULT_CONFIG,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="Overrides CONFIG.")] = None,
    ray_dashboard: Annotated[bool, typer.Option(help="`serve deploy` needs it.")] = True,
    metrics_port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="For Prometheus.")
    ] = None,
) -> None:
    """Start the cluster, and serve until interrupted."""
    for name, value in RAY_DEFAULTS.items():  # before Ray is imported, and reads them
        os.environ.setdefault(name, value)
    from cluster.cli.configfile import read_config
    from cluster.cli.launch import LaunchError, launch

    sys.path.append(str(Path.cwd()))  # for plugins, as `serve run` does
    try:
        loaded = read_config(config)
        if port:
            loaded.serve.http_options.port = port
        launch(loaded, ray_dashboard, metrics_port)
    except (ValueError, OSError, LaunchError) as error:
        fail(error)


@main.command()
def check(
    config: Annotated[Path | None, typer.Argument()] = None,
    model: Annotated[
        str | None,
        typer.Option(help="A hub id, a folder, or a name in CONFIG, to judge by its config.json."),
    ] = None,
    device_memory: Annotated[
        list[str] | None, typer.Option(help="Of one device.", show_default="24GB and 80GB")
    ] = None,
) -> None:
    """Check a config, or whether a model can be served and in how much memory."""
    from actors.config import is_path
    from cluster.cli.model import check_folders, describe, named
    from cluster.config import Settings
    from cluster.errors import RequestError

    if not (config or model):
        fail("give a CONFIG, a --model, or both")
    if device_memory and not model:
        fail("--device-memory needs --model")
    sys.path.append(str(Path.cwd()))
    try:
        settings = Settings()
        if config:
            from cluster.cli.configfile import read_config
            from cluster.tenants.adapters import identify

            settings = read_config(config).settings
            for terms in settings.tenant_defaults, *settings.tenants.values():
                for name, key in terms.adapter_models().items():
                    if is_path(origin := terms.of_model(key).adapters[name]):
                        identify(name, origin, None, "adapters")
        if model:
            spec = named(settings, model)
            print(describe(spec.source, spec.engine.settings, device_memory))
            return
        check_folders(settings)
    except (ValueError, RequestError) as error:
        fail(error)
    names = ", ".join(sorted({"default", *settings.tenants}))
    others = f" Other models: {', '.join(settings.models)}." if settings.models else ""
    print(f"The config is valid. Model: {settings.model}.{others} Tenants: {names}.")


@main.command()
def status(as_json: AsJson = False, url: Url = DEFAULT_URL, admin_key: AdminKey = None) -> None:
    """Show the pools and their replicas."""
    state = ask(url, admin_key, "GET", "/admin/status")
    if as_json:
        print(json.dumps(state, indent=2))
        return
    redis, reason = "connected", state["redis"].get("reason")
    if reason:
        redis = f"{'NOT USABLE' if state['redis']['connected'] else 'AWAY'} ({reason})"
    print(f"Model: {state['model']}\nRedis: {redis}\nVersion: {state.get('version', 'unknown')}")
    rows = []
    for name, pool in state["pools"].items():
        print(_pool_line(name, pool))
        if pool["prefill"]["target"]:
            print(_pool_line(f"{name} (prefill)", pool["prefill"]))
        for replica in pool["replicas"]:
            cells = [replica[key] for key in ("id", "role", "pid", "running", "waiting")]
            cells += [replica["blocks"][key] for key in ("held", "cached", "total")]
            rows.append([name, *cells])
    print_table(
        ["pool", "replica", "role", "pid", "running", "waiting", "held", "cached", "blocks"], rows
    )


@main.command()
def scale(
    tenant: str,
    replicas: int,
    model: ModelName = None,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
) -> None:
    """Set the size of TENANT's own pool of a model, or of its pool `shared`."""
    body = {"replicas": replicas} | ({"model": model} if model else {})
    state = ask(url, admin_key, "PATCH", path("pools", tenant), body)
    print(_pool_line(f"{tenant} of {model}" if model else tenant, state))


def _pool_line(name: str, pool: dict[str, Any]) -> str:
    reason = f" ({pool['reason']})" if pool["reason"] else ""
    return f"Pool {name}: {pool['ready']} of {pool['target']} ready{reason}"
