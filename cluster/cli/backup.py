"""`warmfront backup` and `warmfront restore`."""

import json
import os
import tempfile
from pathlib import Path
from typing import Annotated, Any
from zipfile import BadZipFile, ZipFile

import httpx
import typer

from cluster.cli.client import DEFAULT_URL, AdminKey, Url, answer_of, fail, headers_of, unreachable

_TIMEOUT = httpx.Timeout(3600, connect=30)


def backup(
    file: Annotated[
        Path, typer.Argument(dir_okay=False, help="It is replaced once the new one is whole.")
    ],
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
) -> None:
    """Save a running cluster's tenants, keys, models, usage, jobs and files to FILE."""
    if file.exists() and not file.is_file():
        fail(f"{file} is a pipe or a device; give a file")
    try:
        with (
            tempfile.TemporaryDirectory(dir=file.parent) as folder,
            _client(url, admin_key) as client,
        ):
            (draft := Path(folder, "backup")).touch(0o600)
            with client.stream("GET", "/admin/backup") as response, draft.open("wb") as copy:
                if not response.is_success:
                    response.read()
                    answer_of(response)
                copy.writelines(response.iter_bytes())
                copy.flush()
                os.fsync(copy)
            with ZipFile(draft) as archive:
                counts = json.loads(archive.read("manifest.json"))["counts"]
            draft.replace(file)
    except (httpx.RemoteProtocolError, httpx.ReadError, BadZipFile, KeyError):
        fail("the backup was cut short, and nothing was saved; the cluster's log may say why")
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        unreachable(url, error)
    except OSError as error:
        fail(f"can't write {file}: {error.strerror}")
    print(f"Saved to {file}. {_listed(counts)}")


def restore(
    file: Annotated[Path, typer.Argument(exists=True, dir_okay=False)],
    url: Url = DEFAULT_URL,
    admin_key: AdminKey = None,
) -> None:
    """Fill a running, empty cluster from FILE."""
    try:
        with _client(url, admin_key) as client, file.open("rb") as content:
            answer_of(client.get("/admin/tenants"))  # so that a wrong key costs no upload
            done = answer_of(client.post("/admin/restore", content=content))
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        unreachable(url, error)
    print(f"Restored. {_listed(done)} Jobs that go on: {done['resumed_jobs']}.")
    if names := done["not_in_config"]:
        print(f"Kept, though only the old config had them: {', '.join(names)}.")


def _client(url: str, key: str | None) -> httpx.Client:
    return httpx.Client(base_url=url, headers=headers_of(key, None), timeout=_TIMEOUT)


def _listed(counts: dict[str, Any]) -> str:
    return "Tenants: {tenants}. Keys: {keys}. Jobs: {jobs}. Files: {files}.".format(**counts)
