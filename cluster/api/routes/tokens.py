"""vLLM's `/tokenize` and `/detokenize`."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Response
from pydantic import Field, StrictBool, StrictInt

from cluster.api.access import CallingTenant, Cluster
from cluster.api.envelope import json_response
from cluster.errors import RequestError
from cluster.protocol.messages import Chat, OnePrompt
from cluster.protocol.options import Namespace
from cluster.requests.preprocessing import check_ids, context_of, param_of, spell
from cluster.text.tokenizer import ServedModel
from cluster.validation import Model, Text

routes = APIRouter()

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
    tokens: Annotated[list[StrictInt], Field(max_length=MAX_CHARACTERS)]


@routes.post("/tokenize")
async def tokenize(body: TokenizeBody, tenant: CallingTenant, cluster: Cluster) -> Response:
    model = await cluster.generator.model_for(tenant, body.model)
    context = context_of(model, tenant)
    return json_response({"max_model_len": context} | await asyncio.to_thread(_count, model, body))


@routes.post("/detokenize")
async def detokenize(body: DetokenizeBody, tenant: CallingTenant, cluster: Cluster) -> Response:
    model = await cluster.generator.model_for(tenant, body.model)
    check_ids(body.tokens, model, "tokens")
    return json_response({"prompt": await asyncio.to_thread(model.tokenizer.decode, body.tokens)})


def _count(model: ServedModel, body: TokenizeBody) -> dict[str, Any]:
    prompt = Chat(messages=body.messages) if body.messages else body.prompt or ""
    text, special = str(spell(model, prompt, body)), body.add_special_tokens
    if len(text) > MAX_CHARACTERS:
        raise RequestError(f"may have {MAX_CHARACTERS:,} characters", param=param_of(prompt))
    tokenizer = model.tokenizer
    tokens = tokenizer.encode(
        text, special_tokens=not body.messages if special is None else special
    )
    names = list(map(tokenizer.backend.id_to_token, tokens)) if body.return_token_strs else None
    return {"count": len(tokens), "tokens": tokens, "token_strs": names}
