"""The bodies of the other routes that tenants call: tokens, the cache and workflows."""

from typing import Annotated, Any

from pydantic import Field, JsonValue, StrictBool, StrictInt

from cluster.protocol.messages import OnePrompt
from cluster.protocol.options import CacheOptions, Namespace
from cluster.validation import Model, Text

MAX_CHARACTERS = 2**21  # Unlike a prompt, a text to count may be longer than the context.


class TokenizeBody(OnePrompt, Namespace):
    prompt: Text | None = None
    add_special_tokens: StrictBool | None = None  # by default, to a prompt and not to a chat
    add_generation_prompt: StrictBool = True
    continue_final_message: StrictBool = False
    return_token_strs: StrictBool = False

    @property
    def template_values(self) -> dict[str, Any]:
        flags = {"add_generation_prompt", "continue_final_message"}
        return self.model_dump(include=flags) | super().template_values


class DetokenizeBody(Model):
    model: Text | None = None
    tokens: Annotated[list[StrictInt], Field(fail_fast=True, max_length=MAX_CHARACTERS)]


class PromptBody(OnePrompt, CacheOptions):
    pass


class WorkflowBody(Model):
    inputs: dict[str, JsonValue] = Field(default_factory=dict)
