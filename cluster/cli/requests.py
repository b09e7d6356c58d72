"""`warmfront requests`."""

import typer

from cluster.cli.client import DEFAULT_URL, AdminKey, Url, ask, path, print_table, query

requests = typer.Typer(help="List running requests, and cancel one.", no_args_is_help=True)


@requests.command("list")
def list_requests(
    tenant: str | None = None,
    model: str | None = None,
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
) -> None:
    """List what the replicas have in hand, oldest first, with a line for each choice."""
    route = path("requests") + query(tenant=tenant, model=model)
    listed = ask(url, admin_key, "GET", route)["requests"]
    if listed:
        print_table(list(listed[0]), (each.values() for each in listed))
    else:
        print("No request is running.")


@requests.command()
def cancel(id: str, url: Url = DEFAULT_URL, admin_key: AdminKey = None) -> None:
    """End a request. Its caller gets an error."""
    print(f"Cancelled {ask(url, admin_key, 'DELETE', path('requests', id))['id']}.")
