"""What the dialects share."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from typing import ClassVar

from pydantic import Field, StrictBool

from cluster.protocol.options import Options
from cluster.protocol.results import CompletionDelta
from cluster.requests.request import GenerationRequest
from cluster.tenants.records import Tenant
from cluster.validation import Json, Model


class StreamOptions(Model):
    include_usage: StrictBool = False
    continuous_usage_stats: StrictBool = False  # vLLM's
    include_obfuscation: StrictBool = False  # pads events, and changes no output


class Body(Options, ABC):
    @abstractmethod
    def call(self, tenant: Tenant, key: str) -> GenerationRequest: ...

    @abstractmethod
    def whole(
        self, call: GenerationRequest, model: str, choices: Sequence[CompletionDelta]
    ) -> Json: ...


class StreamedBody(Body):
    stream: StrictBool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)

    ENDS_WITH_DONE: ClassVar = True

    @abstractmethod
    def events(
        self, call: GenerationRequest, model: str, deltas: AsyncIterator[CompletionDelta]
    ) -> AsyncIterator[Json]:
        """The same call and pieces always give the same events."""
