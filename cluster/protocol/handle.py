"""The handle's own way to ask, for a job."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import AfterValidator

from cluster.protocol.base import Body
from cluster.protocol.messages import parse_prompt
from cluster.protocol.results import Piece, result_of
from cluster.requests.request import Call
from cluster.tenants.records import Tenant
from cluster.validation import Json


class HandleBody(Body):
    prompt: Annotated[Any, AfterValidator(parse_prompt)]

    def call(self, tenant: Tenant, key: str) -> Call:
        return Call(tenant, key, [self.prompt], self, False)

    def whole(self, call: Call, model: str, choices: Sequence[Piece]) -> Json:
        return dict(result_of(choices))
