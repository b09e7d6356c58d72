"""Tenants' files, on disk: `OWNER/ID` has the content and `OWNER/ID.json` the rest. Calls block."""

import contextlib
import logging
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from cluster.errors import NotFoundError, RateLimitError, ServerError
from cluster.jobs.records import Job
from cluster.stored import Stored
from cluster.tenants.records import Tenant
from cluster.validation import Json

logger = logging.getLogger("ray.serve")

MAX_FILE_BYTES = 200 * 2**20
FILE_TTL = 30 * 86_400


@dataclass(frozen=True)
class File(Stored):
    id: str
    filename: str
    purpose: str
    bytes: int
    created: float
    expires_at: int

    def shown(self) -> Json:
        fields = {name: value for name, value in vars(self).items() if name != "created"}
        return {"object": "file", "status": "processed", "created_at": int(self.created), **fields}


class Files:
    def __init__(self, root: Path) -> None:
        self.root = root

    def folder(self, owner: str) -> Path:
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder := self.root / owner).mkdir(exist_ok=True)
        return folder

    def upload(self, tenant: Tenant, content: BinaryIO, size: int, filename: str, ttl: int) -> File:
        folder, limit = self.folder(tenant.owner), tenant.settings.max_file_bytes
        with FileLock(folder / "lock"):
            if size + (used := _bytes_in(folder)) > limit:
                self.sweep(tenant.owner)
                used = _bytes_in(folder)
            if size + used > limit:
                problem = f"tenant {tenant.name!r} would pass its max_file_bytes of {limit:,}"
                raise RateLimitError("max_file_bytes", f"{problem}; delete some files", 60)
            path = folder / f"file-{uuid.uuid4().hex}"
            try:
                with path.open("wb") as copy:
                    shutil.copyfileobj(content, copy)
                return self.publish(path, filename, "batch", ttl)
            except OSError:
                path.unlink(missing_ok=True)
                raise

    def publish(self, path: Path, filename: str, purpose: str, ttl: int) -> File:
        """Make content that is in place a file. Until then nobody can see it."""
        now = time.time()
        file = File(path.name, filename, purpose, path.stat().st_size, now, int(now) + ttl)
        with path.open("rb") as content:
            os.fsync(content)
        file.save(path.with_suffix(".json"))
        return file

    def find(self, owner: str, id: str, param: str = "file_id") -> tuple[File, Path]:
        path = self.root / owner / id
        with contextlib.suppress(FileNotFoundError):
            if re.fullmatch("file-[0-9a-f]{32}", id):
                file = File.load(path.with_suffix(".json"))
                if file.expires_at > time.time():
                    return file, path
        raise NotFoundError(f"no file {id!r:.80}", param=param, code="file_not_found")

    def all(self, owner: str) -> list[File]:
        """Oldest first."""
        files = []
        for path in (self.root / owner).glob("file-*.json"):
            with contextlib.suppress(NotFoundError), _skipping_damage():
                files.append(self.find(owner, path.stem)[0])
        return sorted(files, key=lambda file: file.created)

    def remove(self, owner: str, id: str) -> None:
        _, path = self.find(owner, id)
        for part in path.with_suffix(".json"), path:
            part.unlink(missing_ok=True)

    def start_batch(self, job: Job, input_id: str) -> None:
        """Give it a folder, with a link to its input, so that deleting the file doesn't stop it."""
        _, path = self.find(job.owner, input_id, "input_file_id")
        (folder := self.folder(job.owner) / job.id).mkdir()
        (folder / "input").hardlink_to(path)

    def of_batches(self, owner: str, ids: Iterable[str]) -> Iterator[Path]:
        """What those that are running would have."""
        return (
            self.root / owner / id / part for id in ids for part in ("input", "output", "error")
        )

    def clear_batch(self, job: Job) -> None:
        shutil.rmtree(self.root / job.owner / job.id, ignore_errors=True)

    def forget(self, owner: str) -> None:
        shutil.rmtree(self.root / owner, ignore_errors=True)

    def sweep(self, owner: str = "*") -> None:
        """Delete what has expired, and what a crash left half made long ago."""
        now = time.time()
        for path in [*self.root.glob(f"{owner}/file-*"), *self.root.glob(f"{owner}/batch_*")]:
            described = path.with_suffix(".json")
            with _skipping_damage(), contextlib.suppress(FileNotFoundError):
                if described.exists():
                    if File.load(described).expires_at <= now:
                        path.with_suffix("").unlink(missing_ok=True)
                        described.unlink()
                elif path.stat().st_ctime < now - FILE_TTL:
                    (shutil.rmtree if path.is_dir() else os.unlink)(path)


@contextlib.contextmanager
def _skipping_damage() -> Iterator[None]:
    try:
        yield
    except (ServerError, OSError) as error:
        logger.error("Skipping a file: %s", error)


def _bytes_in(folder: Path) -> int:
    """Of the files, and of deleted ones that a batch still reads."""
    sizes = {}
    for path in [*folder.glob("file-" + "?" * 32), *folder.glob("batch_*/input")]:
        with contextlib.suppress(FileNotFoundError):
            found = path.stat()
            sizes[found.st_ino] = found.st_size
    return sum(sizes.values())
