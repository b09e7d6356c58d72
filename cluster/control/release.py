"""Names the code that this process runs."""

from hashlib import sha256
from importlib.metadata import distributions
from pathlib import Path

_ROOT = Path(__file__).parents[2]


def _digest_of_sources() -> str:
    """Not the version number, which many commits share."""
    packages = (_ROOT / name for name in ("actors", "cache", "cluster"))
    files = sorted(file for package in packages for file in package.rglob("*.py"))
    return sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:12]


RELEASE = _digest_of_sources()  # read at import, since an upgrade replaces the files under us
_NUMBER = next((each.version for each in distributions(name="warmfront")), "uninstalled")
VERSION = f"{_NUMBER} (code {RELEASE})"
