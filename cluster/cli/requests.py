"""`warmfront requests`."""

import json

import typer

from cluster.cli.client import DEFAULT_URL, AdminKey, AsJson, Url, ask, path, print_table, query

_PHASES = {
    "queue": "waiting for a replica, or for its turn on one",
    "loading": "fetching cached KV from the host, the disk or a peer",
    "prefill": "computing the prompt",
    "preempted": "paused to make room for others",
    "decode": "generating",
    "gateway": "tokenizing, routing and sending, or reading a shared result",
}

requests = typer.Typer(
    help="List running requests, explain one, or cancel one.", no_args_is_help=True
)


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
def show(
    id: str, as_json: AsJson = False, url: Url = DEFAULT_URL, admin_key: AdminKey = None
) -> None:
    """Say where the time of a recent request went. ID is that of its response or its log line."""
    found = ask(url, admin_key, "GET", path("requests", id))
    if as_json:
        print(json.dumps(found, indent=2))
        return
    print(
        "Tenant {tenant}, model {model}: status {status} after {seconds:.3f} s.\n"
        "{prompt_length} prompt tokens, {cached_tokens} of them cached, "
        "and {completion_tokens} generated.".format(**found)
    )
    notes = {
        "replica": "It went to replica {replica} of pool {pool}.",
        "first_token_seconds": "Its first token came after {first_token_seconds:.3f} s.",
        "resumes": "Replicas that it lost: {resumes}.",
        "limit": "The tenant's {limit} refused it.",
    }
    print(*(note.format(**found) for name, note in notes.items() if found[name]), "", sep="\n")
    spent, whole = {name: found[f"{name}_seconds"] for name in _PHASES}, found["seconds"] or 1
    rows = ([name, f"{s:.3f}", f"{s / whole:.0%}", _PHASES[name]] for name, s in spent.items())
    print_table(["phase", "seconds", "share", ""], rows)
    print(f"\nThe most time went to {_PHASES[max(spent, key=spent.__getitem__)]}.")


@requests.command()
def cancel(id: str, url: Url = DEFAULT_URL, admin_key: AdminKey = None) -> None:
    """End a request. Its caller gets an error."""
    print(f"Cancelled {ask(url, admin_key, 'DELETE', path('requests', id))['id']}.")
