"""The handle's own way to ask, for a job."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import AfterValidator

from cluster.protocol.base import Body
from cluster.protocol.messages import parse_prompt
from cluster.protocol.results import CompletionDelta, result_of
from cluster.requests.request import GenerationRequest
from cluster.tenants.records import Tenant
from cluster.validation import Json


class HandleBody(Body):
    prompt: Annotated[Any, AfterValidator(parse_prompt)]

    def call(self, tenant: Tenant, key: str) -> GenerationRequest:
        return GenerationRequest(tenant, key, [self.prompt], self, False)

    def whole(
        self, call: GenerationRequest, model: str, choices: Sequence[CompletionDelta]
    ) -> Json:
        return dict(result_of(choices))
