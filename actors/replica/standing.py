"""What a replica tells the routers: how fast it has lately been, and where its cache has room."""

from collections.abc import Mapping
from typing import NamedTuple


class Standing(NamedTuple):
    """Times are seconds for one token, and 0 until they have been measured."""

    prefill: float = 0.0  # at the start of a prompt
    host: float = 0.0
    disk: float = 0.0
    room: Mapping[str, int] = {}  # blocks that a tenant can add before it evicts its own
