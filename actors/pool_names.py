"""How pools are named. A pool's prefill replicas are deployed as a pool of their own."""

POOL_APP_PREFIX = "warmfront-pool-"
SHARED = "shared"
_PREFILL = ".prefill"  # No tenant's name has a dot.


def prefill_of(pool: str) -> str:
    return pool + _PREFILL


def base_of(pool: str) -> str:
    return pool.removesuffix(_PREFILL)
