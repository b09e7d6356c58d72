"""`warmfront models`."""

import json
from typing import Annotated, Any

import typer

from cluster.cli.client import DEFAULT_URL, AdminKey, AsJson, Url, ask, fail, path, print_table
from cluster.cli.fields import Assignments, parse_fields, print_fields

models = typer.Typer(help="List, add, change and remove models. Alone, it lists them.")


@models.callback(invoke_without_command=True)
def list_by_default(
    context: typer.Context,
    as_json: AsJson = False,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
) -> None:
    if not context.invoked_subcommand:
        list_models(as_json, url, admin_key)
    else:  # The server may be named before the subcommand, too.
        context.default_map = {context.invoked_subcommand: {"url": url, "admin_key": admin_key}}


@models.command("list")
def list_models(
    as_json: AsJson = False, url: Url = DEFAULT_URL, admin_key: AdminKey = None
) -> None:
    """List the models, with their replicas over all pools."""
    answer = ask(url, admin_key, "GET", path("models"))
    if as_json:
        print(json.dumps(answer, indent=2))
        return
    pools, rows = ask(url, admin_key, "GET", path("status"))["pools"].values(), []
    for each in answer["models"].values():
        own = [pool for pool in pools if pool["model"] == each["name"]]
        ready, target = (sum(pool[count] for pool in own) for count in ("ready", "target"))
        problem = each["error"] or next((pool["reason"] for pool in own if pool["reason"]), None)
        name = each["name"] + " (default)" * each["default"]
        rows.append([name, each["model"], each["task"], f"{ready} of {target}", problem])
    print_table(["name", "model", "task", "ready", "problem"], rows)


@models.command()
def show(name: str, url: Url = DEFAULT_URL, admin_key: AdminKey = None) -> None:
    """Show all of a model's fields."""
    print_fields(ask(url, admin_key, "GET", path("models", name)))


@models.command()
def add(
    name: str,
    fields: Annotated[
        list[str] | None,
        typer.Argument(metavar="[MODEL] [FIELD=VALUE]...", help="MODEL is a hub id or a folder."),
    ] = None,
    model: Annotated[str | None, typer.Option(help="The same as MODEL.")] = None,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
) -> None:
    """Add a model, which requests then ask for as NAME."""
    fields = fields or []
    if fields and "=" not in fields[0] and not model:
        model, *fields = fields
    body = _body(fields, model)
    if "model" not in body:
        fail(f"say which model it is: warmfront models add {name} HUB_ID_OR_FOLDER")
    print_fields(ask(url, admin_key, "POST", path("models"), body | {"name": name}))


@models.command("set")
def set_fields(
    name: str, fields: Assignments = None, url: Url = DEFAULT_URL, admin_key: AdminKey = None
) -> None:
    """Change fields: engine.threads=2 'replicas={min: 0, max: 4}'. `null` restores a default."""
    print_fields(ask(url, admin_key, "PATCH", path("models", name), _body(fields)))


@models.command()
def remove(name: str, url: Url = DEFAULT_URL, admin_key: AdminKey = None) -> None:
    """Remove a model, with its pools and cache. Its usage stays."""
    ask(url, admin_key, "DELETE", path("models", name))
    print(f"Removed {name}.")


def _body(assignments: list[str] | None, model: str | None = None) -> dict[str, Any]:
    """With this machine's paths resolved and read, since the server has another folder."""
    from cluster.config.models import located
    from cluster.config.templates import read_template

    body = parse_fields(assignments, text=("model", "revision", "chat_template"))
    body |= {"model": model} if model else {}
    for name in [name for name in body if name.startswith("engine.")]:
        if not isinstance(engine := body.setdefault("engine", {}), dict):
            fail(f"{name}: can't go with engine={engine}")
        engine[name.removeprefix("engine.")] = body.pop(name)
    for name, resolve in ("model", located), ("chat_template", read_template):
        try:
            body |= {name: resolve(body[name])} if body.get(name) else {}
        except ValueError as error:
            fail(f"{name}: {error}")
    return body
