"""How the commands reach a running server, and how they print."""

import sys
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, NoReturn
from urllib.parse import quote, urlencode

import httpx
import typer
from rich.console import Console
from rich.table import Table

DEFAULT_URL = "http://127.0.0.1:8000"

Url = Annotated[str, typer.Option(envvar="WARMFRONT_URL", help="The server's address.")]
AdminKey = Annotated[
    str | None, typer.Option(envvar="WARMFRONT_ADMIN_KEY", help="If the server has one.")
]

ModelName = Annotated[str | None, typer.Option("--model", show_default="the default model")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the server's whole answer.")]


def path(*parts: str) -> str:
    # A dot is escaped too, or `..` would name another route.
    return "/admin/" + "/".join(quote(part, safe="").replace(".", "%2E") for part in parts)


def query(**given: object) -> str:
    return "?" + urlencode({name: value for name, value in given.items() if value}, doseq=True)


def headers_of(key: str | None, tenant: str | None) -> dict[str, str]:
    headers = {"authorization": f"Bearer {key}"} if key else {}
    return headers | ({"x-tenant": quote(tenant)} if tenant else {})


def ask(
    url: str, key: str | None, method: str, route: str, body: object = None, tenant: str = ""
) -> Any:
    try:
        response = httpx.request(
            method, url.rstrip("/") + route, json=body, headers=headers_of(key, tenant), timeout=30
        )
        return answer_of(response)
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        unreachable(url, error)


def answer_of(response: httpx.Response) -> Any:
    """Its JSON, or its text if it is CSV. An error ends the command."""
    is_csv = "csv" in response.headers.get("content-type", "")
    answer: Any = response.text if is_csv else response.json()
    if response.status_code == 401:
        fail("this server needs its admin key: set WARMFRONT_ADMIN_KEY or give --admin-key")
    if response.is_error:
        fail(answer["error"]["message"] if "error" in answer else response.text)
    return answer


def print_table(columns: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        cells = ("" if cell is None else str(cell) for cell in row)
        table.add_row(*(cell if cell.isprintable() else repr(cell) for cell in cells))
    Console(markup=False, emoji=False, width=1000).print(table)  # so that no cell is cut short


def unreachable(url: str, error: Exception) -> NoReturn:
    fail(f"no Warmfront answers at {url} ({error}); start one, or give --url")


def fail(problem: object) -> NoReturn:
    print(f"warmfront: {problem}", file=sys.stderr)
    raise typer.Exit(1)
