"""From a prompt and options to the orders that replicas take: tokenized, checked and hashed."""

import secrets
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from actors.plan import Sampling
from actors.request import Order
from cache.keys import block_keys, root_key
from cluster.errors import RequestError
from cluster.pools.fleet import ServedModel
from cluster.requests.options import MAX_CHOICES, Chat, Options, Prompt
from cluster.tenants.settings import Tenant

_SAMPLING_FIELDS = {field.name for field in fields(Sampling)}


def make_orders(
    request_id: str,
    model: ServedModel,
    tenant: Tenant,
    prompts: Sequence[Prompt],
    options: Options,
    default_max_tokens: int | None,
) -> list[Order]:
    """`n` orders for each prompt, in the order of their choices. Slow: call it on a thread."""
    if len(prompts) * options.n > MAX_CHOICES:
        raise RequestError(f"at most {MAX_CHOICES} prompts x n in a request", param="prompt")
    card, sampling = model.card, _sampling(model, options)
    root = root_key(
        fingerprint=card.fingerprint,
        tenant=tenant.name,
        generation=tenant.generation,
        salt=options.cache_salt,
    )
    stop_ids = frozenset() if options.ignore_eos else card.eos_ids
    orders: list[Order] = []
    for prompt in prompts:
        tokens = _tokenize(model, prompt)
        keys = block_keys(root, tokens, card.block_size)
        limit = _max_tokens(options, default_max_tokens, len(tokens), card.max_model_len)
        for choice in range(options.n):
            name, draws = f"{request_id}-{len(orders)}", replace(sampling, choice=choice)
            orders.append(Order(name, tenant.name, tokens, root, keys, limit, draws, stop_ids))
    return orders


def _tokenize(model: ServedModel, prompt: Prompt) -> list[int]:
    tokenizer, context = model.tokenizer, model.card.max_model_len
    is_chat = isinstance(prompt, Chat)
    param = "messages" if is_chat else "prompt"
    if isinstance(prompt, Chat):
        prompt = tokenizer.render([m.model_dump(exclude_none=True) for m in prompt.messages])
    if isinstance(prompt, str):
        if len(prompt) > context * tokenizer.longest_token:  # not worth tokenizing
            raise _too_long(f"{len(prompt)} characters", context, param)
        try:
            prompt.encode()
        except UnicodeEncodeError:
            raise RequestError("holds half of a surrogate pair", param=param) from None
        prompt = tokenizer.encode(prompt, special_tokens=not is_chat)
    if not prompt:
        raise RequestError("is empty", param=param)
    if len(prompt) >= context:
        raise _too_long(f"{len(prompt)} tokens", context, param)
    _check_ids(prompt, model, param)
    return prompt


def _max_tokens(options: Options, default: int | None, prompt_tokens: int, context: int) -> int:
    param = "max_completion_tokens" if options.max_completion_tokens else "max_tokens"
    asked: int | None = getattr(options, param)
    room = context - prompt_tokens
    if asked and asked > room:
        raise _too_long(f"{prompt_tokens} prompt tokens and {asked} more", context, param)
    return asked or min(default or room, room)


def _sampling(model: ServedModel, options: Options) -> Sampling:
    _check_ids(list(options.logit_bias or ()), model, "logit_bias")
    chosen: dict[str, Any] = {"seed": secrets.randbits(63), **model.card.sampling_defaults}
    chosen |= options.model_dump(include=_SAMPLING_FIELDS, exclude_none=True)
    chosen["top_k"] = max(0, chosen.get("top_k", 0))
    return Sampling(**chosen)


def _check_ids(tokens: Sequence[int], model: ServedModel, param: str) -> None:
    size = model.card.vocab_size
    if tokens and not 0 <= min(tokens) <= max(tokens) < size:
        raise RequestError(f"token ids should be from 0 to {size - 1}", param=param)


def _too_long(size: str, context: int, param: str) -> RequestError:
    message = f"{size} leave no room in the maximum context length of {context} tokens"
    return RequestError(message, param=param, code="context_length_exceeded")
