"""The handle's own way to ask, for a job."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import AfterValidator

from cluster.protocol.base import Body, Head
from cluster.protocol.messages import Prompt, parse_prompt
from cluster.protocol.results import CompletionDelta, result_of
from cluster.validation import Json


class HandleBody(Body):
    prompt: Annotated[Any, AfterValidator(parse_prompt)]

    def prompts(self) -> Sequence[Prompt]:
        return [self.prompt]

    def whole(self, head: Head, choices: Sequence[CompletionDelta]) -> Json:
        return dict(result_of(choices))
