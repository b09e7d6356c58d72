"""Where a tier keeps blocks. Stores know nothing about models."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Collection, Iterator
from itertools import count
from pathlib import Path
from typing import IO, Protocol

import numpy as np

from cache.blocks import Entry
from cache.keys import BlockHash
from cache.sealing import HEADER_BYTES, BadBlockError, header_for, read_header, unseal

_FILE_SYSTEM_BLOCK = 4096


class Store(Protocol):
    """`put`, `touch` and `get` may raise `OSError` or `BadBlockError`, which is a miss."""

    def footprint(self, sealed_bytes: int) -> int:
        """The space that one block takes."""

    def found(self, sealed_bytes: int) -> Iterator[Entry]:
        """The blocks that were here before this process started."""

    def put(self, entry: Entry, payload: memoryview) -> None: ...

    def touch(self, entry: Entry) -> None:
        """The block is here already, and has a new priority."""

    def get(self, entry: Entry, length: int) -> memoryview: ...

    def delete(self, entry: Entry) -> None: ...

    def close(self) -> None: ...


class MemoryStore:
    def __init__(self) -> None:
        self._blocks: dict[BlockHash, memoryview] = {}

    def footprint(self, sealed_bytes: int) -> int:
        return sealed_bytes

    def found(self, sealed_bytes: int) -> Iterator[Entry]:
        return iter(())

    def put(self, entry: Entry, payload: memoryview) -> None:
        self._blocks[entry.key] = payload

    def touch(self, entry: Entry) -> None:
        pass

    def get(self, entry: Entry, length: int) -> memoryview:
        return self._blocks[entry.key]

    def delete(self, entry: Entry) -> None:
        self._blocks.pop(entry.key, None)

    def close(self) -> None:
        pass


class DiskStore:
    """One file per block, `ROOT/POOL/SLOT/TENANT.GENERATION/KEY`, with its priority as its mtime.

    A replica locks a slot for as long as it lives. Nothing is synced: checksums catch torn files.
    """

    def __init__(self, root: Path, pool: str) -> None:
        root.mkdir(parents=True, exist_ok=True)
        root.chmod(0o700)
        self._slot, self._lock = _claim(root / pool)

    def footprint(self, sealed_bytes: int) -> int:
        return -(-sealed_bytes // _FILE_SYSTEM_BLOCK) * _FILE_SYSTEM_BLOCK

    def found(self, sealed_bytes: int) -> Iterator[Entry]:
        for path in self._slot.glob("*.*/*"):
            with contextlib.suppress(OSError, BadBlockError), path.open("rb") as file:
                header, status = read_header(file.read(HEADER_BYTES)), os.fstat(file.fileno())
                if (header.key.hex(), status.st_size) == (path.name, sealed_bytes):
                    tenant, _, generation = path.parent.name.partition(".")
                    yield Entry(tenant, generation, *header[:3], status.st_mtime)
                    continue
            with contextlib.suppress(OSError):
                path.unlink()

    def put(self, entry: Entry, payload: memoryview) -> None:
        path = self._path(entry)
        path.parent.mkdir(mode=0o700, exist_ok=True)
        path.touch(mode=0o600)
        with path.open("wb") as file:
            file.writelines([header_for(entry.key, entry.parent, entry.depth, payload), payload])
        self.touch(entry)

    def touch(self, entry: Entry) -> None:
        os.utime(self._path(entry), (entry.priority, entry.priority))

    def get(self, entry: Entry, length: int) -> memoryview:
        return unseal(np.fromfile(self._path(entry), np.uint8).data, entry.key, length)

    def delete(self, entry: Entry) -> None:
        with contextlib.suppress(OSError):
            self._path(entry).unlink()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(self._lock.fileno())
        self._lock.close()

    def _path(self, entry: Entry) -> Path:
        return self._slot / f"{entry.tenant}.{entry.generation}" / entry.key.hex()


def tenant_folders(root: Path) -> list[Path]:
    return list(root.glob("*/*/*.*/"))


def sweep(folders: Collection[Path], keep: Collection[tuple[str, str]]) -> None:
    """Delete the folders that aren't of a (tenant, generation) to keep, in idle slots too."""
    for folder in folders:
        if tuple(folder.name.split(".", 1)) not in keep:
            shutil.rmtree(folder, ignore_errors=True)


def _claim(folder: Path) -> tuple[Path, IO[str]]:
    """The free slot that was closed last, or else a new one."""
    used = sorted(folder.glob("*/lock"), key=lambda lock: -lock.stat().st_mtime)
    numbers = count()
    while True:
        slot = used.pop(0).parent if used else folder / str(next(numbers))
        slot.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (slot / "lock").open("a")
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return slot, lock
        lock.close()
