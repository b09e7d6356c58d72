"""From an adapter's source to its identity, checked against the model. Every call blocks."""

from functools import lru_cache
from pathlib import Path

from actors.adapters.files import CONFIG, WEIGHTS, AdapterFiles, fetch
from actors.config import ModelInfo, is_path
from actors.protocol import Adapter
from cluster.errors import RequestError

_fetched = lru_cache(4096)(fetch)  # so a hub id keeps its commit for the life of the process


def identify(name: str, source: str, model: ModelInfo | None, param: str = "model") -> Adapter:
    """A folder's files are read again whenever they have changed."""
    try:
        folder, pinned = fetch(source) if is_path(source) else _fetched(source)
        paths = [folder / file for file in (CONFIG, WEIGHTS) if (folder / file).exists()]
        stamp = tuple((s.st_ino, s.st_size, s.st_ctime_ns) for s in map(Path.stat, paths))
        files, digest = _read(folder, stamp)
        if model:
            files.check_fit(model)
    except (OSError, ValueError, RuntimeError) as error:  # also of a path that can't be one
        raise RequestError(f"adapter {name!r} can't be used: {error}", param=param) from None
    return Adapter(pinned, digest)


@lru_cache(1024)
def _read(folder: Path, stamp: object) -> tuple[AdapterFiles, str]:
    files = AdapterFiles(folder)
    return files, files.digest()
