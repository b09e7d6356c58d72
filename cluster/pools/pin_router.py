"""Where the router of a pool that 1f70679 deployed looks for `ROUTERS`, during an upgrade."""

from actors.replica.pin_router import ROUTERS

__all__ = ["ROUTERS"]
