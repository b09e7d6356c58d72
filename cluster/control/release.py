"""Names the code that this process runs."""

from hashlib import sha256
from importlib.metadata import version
from pathlib import Path

_ROOT = Path(__file__).parents[2]


def _digest_of_sources() -> str:
    """Not the version number, which many commits share."""
    packages = (_ROOT / name for name in ("actors", "cache", "cluster"))
    files = sorted(file for package in packages for file in package.rglob("*.py"))
    return sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:12]


RELEASE = _digest_of_sources()  # read at import, since an upgrade replaces the files under us
VERSION = f"{version('warmfront')} (code {RELEASE})"
