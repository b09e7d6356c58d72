"""The bodies of the other routes that tenants call: tokens, the cache and workflows."""

from typing import Annotated

from pydantic import Field, JsonValue, StrictBool, StrictInt

from cluster.protocol.lenient import ClientBody
from cluster.protocol.messages import OnePrompt
from cluster.protocol.options import CacheOptions, Namespace
from cluster.validation import Text

MAX_CHARACTERS = 2**21  # Unlike a prompt, a text to count may be longer than the context.


class TokenizeBody(OnePrompt, Namespace):
    prompt: Text | None = None
    add_special_tokens: StrictBool | None = None  # by default, to a prompt and not to a chat
    return_token_strs: StrictBool = False


class DetokenizeBody(ClientBody):
    model: Text | None = None
    tokens: Annotated[list[StrictInt], Field(fail_fast=True, max_length=MAX_CHARACTERS)]


class PromptBody(OnePrompt, CacheOptions):
    pass


class WorkflowBody(ClientBody):
    inputs: dict[str, JsonValue] = Field(default_factory=dict)
