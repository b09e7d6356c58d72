"""vLLM's `/tokenize` and `/detokenize`."""

from functools import partial

from fastapi import APIRouter, Response

from cluster import offload
from cluster.api.access import CallingTenant, Cluster
from cluster.api.envelope import sized_response
from cluster.api.parsing import TenantRoute
from cluster.protocol.auxiliary import MAX_CHARACTERS, DetokenizeBody, TokenizeBody
from cluster.protocol.base import Sliced
from cluster.requests.images import fetch_images
from cluster.requests.preprocessing import check_ids, context_of, tokens_to_count
from cluster.text.windows import text_by_window

routes = APIRouter(route_class=TenantRoute)

_SLICE = offload.LARGE // 2  # tokens


@routes.post("/tokenize")
async def tokenize(body: TokenizeBody, tenant: CallingTenant, cluster: Cluster) -> Response:
    model = await cluster.generator.model_for(tenant, body.model)
    large, special = offload.is_large(body), body.add_special_tokens
    await fetch_images(tenant.name, [prompt := body.parsed()], model)
    special = not body.messages if special is None else special
    encode = partial(tokens_to_count, model, prompt, body, special=special, most=MAX_CHARACTERS)
    tokens = await offload.in_thread(tenant.name, encode, large=large)
    starts, name_of = range(0, len(tokens), _SLICE), model.tokenizer.name_of
    names = Sliced("[]", (list(map(name_of, tokens[at : at + _SLICE])) for at in starts))
    answer = {
        "max_model_len": context_of(model, tenant),
        "count": len(tokens),
        "tokens": Sliced("[]", (list(tokens[at : at + _SLICE]) for at in starts)),
        "token_strs": names if body.return_token_strs else None,
    }
    return sized_response(tenant.name, answer)


@routes.post("/detokenize")
async def detokenize(body: DetokenizeBody, tenant: CallingTenant, cluster: Cluster) -> Response:
    model, large = await cluster.generator.model_for(tenant, body.model), offload.is_large(body)
    await offload.in_thread(tenant.name, check_ids, body.tokens, model, "tokens", large=large)
    text = Sliced('""', text_by_window(model.tokenizer.backend, body.tokens))
    return sized_response(tenant.name, {"prompt": text})
