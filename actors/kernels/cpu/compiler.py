"""How the kernels are compiled: once for each host and version, then loaded from disk."""

import ctypes
import hashlib
import logging
import os
import platform
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from filelock import FileLock
from llvmlite.binding import get_host_cpu_features
from numba.core.caching import UserProvidedCacheLocator

Function = TypeVar("Function", bound=Callable[..., Any])

logger = logging.getLogger(__name__)

X86_FEATURES: Any = get_host_cpu_features() if platform.machine() in ("x86_64", "AMD64") else {}
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18
# Linux lets a process use the tiles only once it has asked.
HAS_AMX = all(X86_FEATURES.get(name) for name in ("amx-bf16", "avx512bf16")) and not (
    ctypes.CDLL(None).syscall(*map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA)))
)
if X86_FEATURES.get("amx-tile") and numba.config.CPU_FEATURES is None:
    # LLVM keeps to 256 bits on Intel, for the sake of older processors that wider loops slow down.
    numba.config.CPU_FEATURES = X86_FEATURES.flatten() + ",-prefer-256-bit"


def _cache_folder() -> Path | None:
    """Named after all our sources, as Numba notices edits only to a function's own file."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    sources += bytes([HAS_AMX])
    try:
        root = numba.config.CACHE_DIR or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        folder = Path(root, "warmfront", "kernels", hashlib.sha256(sources).hexdigest()[:16])
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError) as error:
        logger.warning("Compiling kernels at every start (%s). Set NUMBA_CACHE_DIR.", error)
        return None
    return folder


_FOLDER = _cache_folder()
# Processes that add to Numba's index at once can file code under the wrong signature. With the
# lock, the second also loads what the first compiled.
_LOCK = FileLock(_FOLDER / "lock") if _FOLDER else None


class Locator(UserProvidedCacheLocator):  # type: ignore[misc]
    """Numba's own goes by the sources' path and age too, so each install would compile again."""

    def get_cache_path(self) -> str:
        return str(_FOLDER)

    def get_source_stamp(self) -> None:
        return None


def kernel(function: Function) -> Function:
    """Compile on first use. The code checks no bounds, and assumes finite numbers."""
    return _compile(function, parallel=False)


def parallel_kernel(function: Function) -> Function:
    """A `kernel` whose `prange` runs on Numba's threads."""
    return _compile(function, parallel=True)


def _compile(function: Function, parallel: bool) -> Function:
    compiled = numba.njit(nogil=True, fastmath=True, error_model="numpy", parallel=parallel)(
        function
    )
    if _LOCK:
        config = numba.config
        previous = config.CACHE_DIR, config.CACHE_LOCATOR_CLASSES
        config.CACHE_DIR, config.CACHE_LOCATOR_CLASSES = str(_FOLDER), f"{__name__}.Locator"
        compiled.enable_caching()
        config.CACHE_DIR, config.CACHE_LOCATOR_CLASSES = previous
        compiled.compile = _LOCK(compiled.compile)
    return cast(Function, compiled)
