"""What a replica tells a gateway. Importing this needs neither Ray nor torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypedDict

from actors.engine import Load
from actors.plan import Score
from actors.settings import ModelCard
from actors.source import ModelSource

PROTOCOL_VERSION = 2  # Raise it with any change to what gateways and replicas send each other.
HEARTBEAT_SECONDS = 4.0
LONGEST_HEARTBEAT_SECONDS = 64.0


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

    def next_within(self, last: float) -> float:
        """How long a healthy replica may now leave the call silent, given how long it just could.

        It doubles while a request waits, since a long queue's heartbeats would slow the engine.
        """
        return HEARTBEAT_SECONDS if self.tokens else min(2 * last, LONGEST_HEARTBEAT_SECONDS)


class Running(TypedDict):
    """One choice of a call."""

    id: str
    tenant: str
    replica: str
    state: str
    seconds: float
    prompt_tokens: int
    completion_tokens: int


class Fork(NamedTuple):
    token: int  # the first position at which a prompt differs from an earlier sequence
    instead: list[int]  # how that went on


class Reading(NamedTuple):
    """For metrics. Hits and pauses are those since the last reading."""

    tenants: Mapping[str, tuple[int, int, int]]  # running requests, waiting ones, and blocks
    tiers: Mapping[str, tuple[int, int]]  # used and total blocks
    held_blocks: int
    hits: Mapping[tuple[str, str], int]  # tokens, by tenant and source
    pauses: Mapping[str, int]


class WrongReplicaError(RuntimeError):
    """The call was meant for another replica, or its tokens and keys for another model."""


class UnfitOrderError(Exception):
    """An order's grammar or adapter can't be used. The arguments: whose fault, and what."""


class ReplicaLostError(Exception):
    """The replica died, fell silent or was never reached."""
