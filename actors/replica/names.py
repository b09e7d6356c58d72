"""What a pool is called in Serve and on disk, where a name can't have a slash."""

from actors.protocol import POOL_APP_PREFIX


def folder_of(pool: str) -> str:
    return pool.replace("/", "+")  # which no model's or tenant's name has


def app_of(pool: str) -> str:
    return POOL_APP_PREFIX + folder_of(pool)


def pool_in(folder: str) -> str:
    return folder.replace("+", "/")


def pool_of(app: str) -> str:
    """Empty for an application that isn't a pool."""
    return pool_in(app.removeprefix(POOL_APP_PREFIX)) if app.startswith(POOL_APP_PREFIX) else ""
