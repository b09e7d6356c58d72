"""What is stored about a job: its request, the entries of its log, and its outcome."""

import secrets
import time
import uuid
from dataclasses import dataclass, field, replace

from cluster.errors import RequestError
from cluster.protocol.results import CompletionDelta
from cluster.requests.request import GenerationRequest
from cluster.stored import Stored
from cluster.tenants.records import Tenant
from cluster.validation import Json

BATCHES, RESPONSES, WORKFLOWS, HANDLE = "/v1/batches", "/v1/responses", "/v1/workflows", "handle"
DEADLINE_SECONDS = 86_400  # after which a job no longer waits for a limit or a replica


@dataclass(frozen=True)
class Job(Stored):
    id: str
    tenant: str
    owner: str  # in the store
    key: str  # whom usage is counted under
    route: str
    body: Json  # as the caller sent it
    model: str = ""
    shown: Json = field(default_factory=dict)  # the object that stands for it until it has ended
    created: int = field(default_factory=lambda: int(time.time()))
    seed: int = field(default_factory=lambda: secrets.randbits(63))  # the same in every try

    @classmethod
    def new(cls, tenant: Tenant, key: str, route: str, body: Json) -> "Job":
        id = ("batch_" if route == BATCHES else "") + uuid.uuid4().hex
        return cls(id, tenant.name, tenant.owner, key, route, body)

    @property
    def streamed(self) -> bool:
        return bool(self.body.get("stream"))

    def own(self, request: GenerationRequest) -> GenerationRequest:
        return replace(request, id=self.id, created=self.created, seed=self.seed)


@dataclass(frozen=True)
class First(Stored):
    """The job that an idempotency key stands for."""

    id: str


@dataclass(frozen=True)
class Entry(Stored):
    """An event of a stream, with the deltas since the one before; or a workflow's step."""

    event: Json
    pieces: list[CompletionDelta] = field(default_factory=list)


@dataclass(frozen=True)
class Outcome(Stored):
    status: int
    body: Json
    headers: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, error: RequestError) -> "Outcome":
        return cls(error.status, error.envelope())
