"""From a prompt and options to the orders that replicas take: tokenized, checked and hashed."""

import secrets
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from actors.plan import Sampling
from actors.request import Order
from cache.keys import Key, block_keys, root_key
from cluster.errors import RequestError
from cluster.pools.fleet import ServedModel
from cluster.requests.call import TIERS, Call
from cluster.requests.options import MAX_CHOICES, Chat, Options, Prompt
from cluster.tenants.settings import Tenant

_SAMPLING_FIELDS = {field.name for field in fields(Sampling)}


def make_orders(call: Call, model: ServedModel) -> list[Order]:
    """`n` orders for each prompt, in the order of their choices. Slow: call it on a thread."""
    if call.choices > MAX_CHOICES:
        raise RequestError(f"at most {MAX_CHOICES} prompts x n in a request", param="prompt")
    tenant, options, card = call.tenant, call.options, model.card
    sampling = _sampling(model, options)
    context = min(card.max_model_len, tenant.settings.max_context)
    root, reuse = tenant_root(model, tenant, options.cache_salt), tenant.settings.cache_reuse
    orders: list[Order] = []
    for prompt in call.prompts:
        tokens = tokenize(model, prompt, context)
        if len(tokens) > (capacity := card.kv_blocks * card.block_size):
            message = f"{len(tokens)} tokens don't fit a replica's KV cache of {capacity}"
            raise RequestError(message, param=_param(prompt), code="context_length_exceeded")
        keys = block_keys(root, tokens, card.block_size)
        orders += [
            Order(
                f"{call.id}-{len(orders) + choice}",
                tenant.name,
                tokens,
                root,
                keys,
                _max_tokens(options, call.default_max_tokens, len(tokens), context),
                replace(sampling, choice=choice),
                stop_ids=frozenset() if options.ignore_eos else card.eos_ids,
                generation=tenant.generation,
                tier=TIERS.index(call.service_tier),
                queue_seconds=tenant.settings.queue_timeout,
                keep_seconds=options.keep_seconds,
                cache_reuse=max(reuse, card.block_size) if reuse and card.can_shift else 0,
                affinity=options.prompt_cache_key,
            )
            for choice in range(options.n)
        ]
    return orders


def tenant_root(model: ServedModel, tenant: Tenant, salt: str) -> Key:
    fingerprint, generation = model.card.fingerprint, tenant.generation
    return root_key(fingerprint=fingerprint, tenant=tenant.name, generation=generation, salt=salt)


def tokenize(model: ServedModel, prompt: Prompt, context: int) -> list[int]:
    tokenizer, is_chat = model.tokenizer, isinstance(prompt, Chat)
    param = _param(prompt)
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


def _param(prompt: Prompt) -> str:
    return "messages" if isinstance(prompt, Chat) else "prompt"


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
