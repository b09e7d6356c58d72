"""vLLM's `/tokenize` and `/detokenize`."""

from collections.abc import Sequence

from fastapi import APIRouter, Response

from cluster import offload
from cluster.api.access import CallingTenant, Cluster
from cluster.api.envelope import sized_response
from cluster.api.parsing import TenantRoute
from cluster.errors import RequestError
from cluster.protocol.auxiliary import MAX_CHARACTERS, DetokenizeBody, TokenizeBody
from cluster.protocol.base import Sliced
from cluster.requests.preprocessing import check_ids, context_of, param_of, spell
from cluster.text.tokenizer import ServedModel
from cluster.text.windows import text_by_window

routes = APIRouter(route_class=TenantRoute)

_SLICE = offload.LARGE // 2  # tokens


@routes.post("/tokenize")
async def tokenize(body: TokenizeBody, tenant: CallingTenant, cluster: Cluster) -> Response:
    model = await cluster.generator.model_for(tenant, body.model)
    tokens = await offload.in_thread(
        tenant.name, _encode, model, body, large=offload.is_large(body)
    )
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


def _encode(model: ServedModel, body: TokenizeBody) -> Sequence[int]:
    prompt, special = body.parsed(), body.add_special_tokens
    if len(text := str(spell(model, prompt, body))) > MAX_CHARACTERS:
        raise RequestError(f"may have {MAX_CHARACTERS:,} characters", param=param_of(prompt))
    special = not body.messages if special is None else special
    return model.tokenizer.encode(text, special_tokens=special)
