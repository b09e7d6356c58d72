"""`warmfront batch`: upload a file, wait for its batch, and download the results."""

import contextlib
import json
import sys
import tempfile
import time
from collections import Counter
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import httpx
import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from cluster.cli.client import DEFAULT_URL, Url, fail, headers_of, unreachable

ENDED = ("completed", "failed", "expired", "cancelled")
PATIENCE_SECONDS = 600  # for a server that is restarting


def batch(
    file: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="JSON lines.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", show_default="FILE's name, with .results.jsonl")
    ] = None,
    endpoint: Annotated[str | None, typer.Option(show_default="the lines' url")] = None,
    model: Annotated[str | None, typer.Option(help="For the lines that name none.")] = None,
    tenant: Annotated[str | None, typer.Option(help="To act as, with the admin key.")] = None,
    url: Url = DEFAULT_URL,
    key: Annotated[
        str | None,
        typer.Option("--key", "--admin-key", envvar=["WARMFRONT_API_KEY", "WARMFRONT_ADMIN_KEY"]),
    ] = None,
) -> None:
    """Run FILE as a batch, and write every line's result or error in FILE's order."""
    output = output or file.with_suffix(".results.jsonl")
    if not file.is_file():
        fail(f"{file} is a pipe or a device; save it as a file first")
    if output.exists():
        fail(f"{output} exists; remove it, or give another --output")
    try:
        tempfile.TemporaryFile(dir=output.parent).close()  # Fail now, rather than hours later.
        with httpx.Client(base_url=url, headers=headers_of(key, tenant), timeout=300) as client:
            ended = _wait(client, _start(client, file, endpoint or _usual_url(file), model))
            _download(client, ended, output)
    except httpx.HTTPStatusError as error:
        fail(_message(error.response))
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        unreachable(url, error)
    except OSError as error:
        fail(error)
    for problem in (ended["errors"] or {"data": []})["data"][:20]:
        print(ascii(problem["message"])[1:-1], file=sys.stderr)
    counts = ended["request_counts"]
    where = f"; see {output}" if output.exists() else ""
    print(f"{ended['status']}: {counts['completed']} of {counts['total']} lines succeeded{where}")
    if ended["status"] != "completed" or counts["failed"]:
        raise typer.Exit(1)


def _usual_url(file: Path) -> str:
    urls = Counter[str]()
    with file.open(encoding="utf-8-sig", errors="replace") as lines:
        for line in islice(filter(str.strip, lines), 100):
            with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
                urls[str(json.loads(line)["url"])] += 1
    return max(urls, key=urls.__getitem__, default="/v1/chat/completions")


def _naming(model: str, line: bytes) -> bytes:
    """A line that can't be read is left for the server to report."""
    with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
        if (parsed := json.loads(line))["body"].get("model") is None:
            parsed["body"]["model"] = model
            return json.dumps(parsed).encode() + b"\n"
    return line


def _start(client: httpx.Client, file: Path, endpoint: str, model: str | None) -> str:
    with file.open("rb") as lines, tempfile.TemporaryFile() as copy:
        if model:
            copy.writelines(_naming(model, line) for line in lines)
            copy.seek(0)
        content = file.name, copy if model else lines
        sent = client.post("/v1/files", data={"purpose": "batch"}, files={"file": content})
    id = sent.raise_for_status().json()["id"]
    created = client.post("/v1/batches", json={"input_file_id": id, "endpoint": endpoint})
    client.delete(f"/v1/files/{id}")  # The batch keeps its own link to the content.
    return str(created.raise_for_status().json()["id"])


def _wait(client: httpx.Client, id: str) -> Any:
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True)) as bar:
        task, heard, cancelled = bar.add_task(id, total=None), time.monotonic(), False
        while True:
            try:
                time.sleep(0.5)
                state = client.get(f"/v1/batches/{id}").raise_for_status().json()
            except httpx.HTTPError as error:
                refused = isinstance(error, httpx.HTTPStatusError) and _is_refusal(error.response)
                if refused or time.monotonic() > heard + PATIENCE_SECONDS:
                    raise
                continue
            except KeyboardInterrupt:  # The first cancels, and keeps what is done.
                if cancelled:
                    raise
                cancelled = client.post(f"/v1/batches/{id}/cancel").is_success
                continue
            counts, heard = state["request_counts"], time.monotonic()
            done = counts["completed"] + counts["failed"]
            bar.update(task, total=counts["total"] or None, completed=done)
            if state["status"] in ENDED:
                return state


def _download(client: httpx.Client, ended: Any, output: Path) -> None:
    ids = [id for kind in ("output", "error") if (id := ended[f"{kind}_file_id"])]
    with tempfile.TemporaryFile(dir=output.parent) as both:
        for id in ids:
            with client.stream("GET", f"/v1/files/{id}/content") as response:
                both.writelines(response.raise_for_status().iter_bytes())
        places, offset = {}, both.seek(0)
        for line in both:
            places[int(json.loads(line)["id"].rpartition("_")[2])] = offset
            offset += len(line)
        with output.open("xb") if places else contextlib.nullcontext(both) as ordered:
            for _, offset in sorted(places.items()):
                both.seek(offset)
                ordered.write(both.readline())
    for id in ids:  # or they would use up the tenant's quota
        client.delete(f"/v1/files/{id}")


def _is_refusal(response: httpx.Response) -> bool:
    """Serve too answers 404 while the gateway restarts, but not in JSON."""
    return response.is_client_error and "json" in response.headers.get("content-type", "")


def _message(response: httpx.Response) -> str:
    if response.status_code == 401:
        return "this server needs a key: set WARMFRONT_API_KEY or give --key"
    with contextlib.suppress(ValueError, KeyError, httpx.ResponseNotRead):
        return str(response.json()["error"]["message"])
    return f"the server answered {response.status_code}"
