"""Tells a model's or an adapter's files from any others, wherever they are kept."""

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def digest_files(paths: Iterable[Path]) -> str:
    def digest_of(path: Path) -> bytes:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    with ThreadPoolExecutor() as threads:
        return hashlib.sha256(b"".join(threads.map(digest_of, paths))).hexdigest()
