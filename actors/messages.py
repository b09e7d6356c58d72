"""What a replica tells a gateway. Importing this needs neither Ray nor torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from actors.engine import Load
from actors.plan import Score
from actors.settings import ModelCard
from actors.source import ModelSource

HEARTBEAT_SECONDS = 4.0  # the longest that a healthy replica leaves an open call silent


@dataclass(frozen=True)
class ReplicaCard:
    id: str
    node: str
    pid: int
    source: ModelSource
    model: ModelCard
    load: Load
    tiers: dict[str, dict[str, int]]  # below the device: total and cached blocks
    adapters: int  # on the device


class Progress(NamedTuple):
    """The tokens since the last message, which may be none."""

    replica: str
    tokens: list[int]
    cached_tokens: int | None  # known from the first token on
    finish_reason: str | None
    scores: Sequence[Score] = ()  # of more of the prompt, and then of `tokens`


class WrongReplicaError(RuntimeError):
    """The call was meant for another replica, or its tokens and keys for another model."""


class UnfitOrderError(Exception):
    """An order's grammar or adapter can't be used. The arguments: whose fault, and what."""


class ReplicaLostError(Exception):
    """The replica died, fell silent or was never reached."""
