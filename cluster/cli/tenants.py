"""`warmfront tenants`, `keys` and `usage`."""

import csv
import json
import sys
from datetime import UTC, datetime
from typing import Annotated

import typer

from cluster.cli.client import (
    DEFAULT_URL,
    AdminKey,
    AsJson,
    Url,
    ask,
    fail,
    path,
    print_table,
    query,
)
from cluster.cli.fields import Assignments, parse_fields, print_fields

tenants = typer.Typer(help="List and change tenants. Alone, it lists them.")
keys = typer.Typer(help="Create, list and revoke a tenant's keys.", no_args_is_help=True)

_COLUMNS = "name enabled replicas weight requests_per_minute tokens_per_minute key_count"


@tenants.callback(invoke_without_command=True)
def list_by_default(
    context: typer.Context,
    as_json: AsJson = False,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
) -> None:
    if not context.invoked_subcommand:
        list_tenants(as_json, url, admin_key)
    else:  # The server may be named before the subcommand, too.
        context.default_map = {context.invoked_subcommand: {"url": url, "admin_key": admin_key}}


@tenants.command("list")
def list_tenants(
    as_json: AsJson = False, url: Url = DEFAULT_URL, admin_key: AdminKey = None
) -> None:
    """List the tenants."""
    answer, columns = ask(url, admin_key, "GET", path("tenants")), _COLUMNS.split()
    if as_json:
        print(json.dumps(answer, indent=2))
    else:
        print_table(columns, ([each[c] for c in columns] for each in answer["tenants"].values()))


@tenants.command()
def show(name: str, url: Url = DEFAULT_URL, admin_key: AdminKey = None) -> None:
    """Show all of a tenant's fields."""
    print_fields(ask(url, admin_key, "GET", path("tenants", name)))


@tenants.command()
def create(
    name: str, fields: Assignments = None, url: Url = DEFAULT_URL, admin_key: AdminKey = None
) -> None:
    """Create a tenant."""
    if name in ask(url, admin_key, "GET", path("tenants"))["tenants"]:
        fail(f"tenant {name!r} exists; change it with `warmfront tenants set`")
    print_fields(ask(url, admin_key, "PUT", path("tenants", name), parse_fields(fields)))


@tenants.command("set")
def set_fields(
    name: str, fields: Assignments = None, url: Url = DEFAULT_URL, admin_key: AdminKey = None
) -> None:
    """Change fields: weight=3 'replicas={min: 0, max: 4}'. `null` restores a default."""
    print_fields(ask(url, admin_key, "PATCH", path("tenants", name), parse_fields(fields)))


@tenants.command()
def delete(name: str, url: Url = DEFAULT_URL, admin_key: AdminKey = None) -> None:
    """Delete a tenant, with its keys, pool and cache. Its usage stays."""
    ask(url, admin_key, "DELETE", path("tenants", name))
    print(f"Deleted {name}.")


@tenants.command()
def purge(name: str, url: Url = DEFAULT_URL, admin_key: AdminKey = None) -> None:
    """Drop all that is cached for a tenant."""
    ask(url, admin_key, "DELETE", path("tenants", name, "cache"))
    print(f"Purged the cache of {name}.")


@keys.command("create")
def create_key(
    tenant: str,
    label: str | None = None,
    expires_in: Annotated[str | None, typer.Option(help="Like 12h or 90d.")] = None,
    expires_at: Annotated[str | None, typer.Option(help="Like 2030-01-31T00:00:00Z.")] = None,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
) -> None:
    """Create a key and print it, this once."""
    body = {"label": label, "expires_in": expires_in, "expires_at": expires_at}
    given = {name: value for name, value in body.items() if value is not None}
    created = ask(url, admin_key, "POST", path("tenants", tenant, "keys"), given)
    print(f"Created {created['id']}. It can't be shown again.", file=sys.stderr)
    print(created["key"])


@keys.command("list")
def list_keys(
    tenant: str,
    revoked: Annotated[bool, typer.Option("--revoked", help="List revoked keys too.")] = False,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
) -> None:
    """List a tenant's keys, by id."""
    route = path("tenants", tenant, "keys") + "?include=revoked" * revoked
    times = ["created", "expires_at", "last_used_at"]
    columns = ["id", "label", *times, *["revoked"] * revoked]
    listed = [
        key | {name: datetime.fromtimestamp(key[name], UTC) for name in times if key.get(name)}
        for key in ask(url, admin_key, "GET", route)["keys"]
    ]
    print_table(columns, (map(key.get, columns) for key in listed))


@keys.command()
def revoke(tenant: str, key_id: str, url: Url = DEFAULT_URL, admin_key: AdminKey = None) -> None:
    """Revoke a key for good."""
    ask(url, admin_key, "DELETE", path("tenants", tenant, "keys", key_id))
    print(f"Revoked {key_id}.")


def usage(
    by: Annotated[
        list[str] | None,
        typer.Option(help="day, month, key, model or service_tier; may be repeated."),
    ] = None,
    start: Annotated[str | None, typer.Option(help="The first day, as YYYY-MM-DD in UTC.")] = None,
    end: Annotated[str | None, typer.Option(help="The last day.")] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
) -> None:
    """Show what each tenant has used, and its cost."""
    route = path("usage") + query(by=by, start=start, end=end, format="csv")
    text = ask(url, admin_key, "GET", route)
    if as_csv:
        print(text, end="")
    else:
        columns, *rows = csv.reader(text.splitlines())
        print_table(columns, rows)
