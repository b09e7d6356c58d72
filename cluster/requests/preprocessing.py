"""From a request to its choices, each with what an engine takes: tokenized, checked and hashed."""

import math
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple

from actors.protocol import Adapter, EngineRequest, Image, SamplingParams
from cache.keys import BlockHash, block_keys, root_key
from cluster.errors import RequestError
from cluster.protocol.messages import Chat, Prompt
from cluster.protocol.options import Namespace, Options
from cluster.requests.choices import Choice, grammar_for, new_choice
from cluster.requests.encoder_input import for_encoder
from cluster.requests.images import ChatImages
from cluster.requests.request import SERVICE_TIERS, GenerationRequest
from cluster.tenants.adapters import identify
from cluster.tenants.records import Tenant
from cluster.text.tokenizer import ServedModel
from cluster.text.windows import TooManyTokensError

COUNTED_CONTEXTS = 2  # A refusal has a prompt's exact length up to so many times the context.
MAX_PROMPT_SCORES = 2**20  # choices x prompt tokens x (1 + alternatives)
_SAMPLING_FIELDS = {field.name for field in fields(SamplingParams)} - {"logprobs"}


class Tokenized(NamedTuple):
    tokens: list[int]
    images: tuple[Image, ...]


def make_choices(
    request: GenerationRequest, model: ServedModel, cache_reuse: int | None = None
) -> list[Choice]:
    """`n` for each prompt, in order. Slow: call it on a thread.

    `cache_reuse` is in place of the tenant's.
    """
    reuse = request.tenant.settings.cache_reuse if cache_reuse is None else cache_reuse
    options = request.options
    if options.echo and request.is_chat:
        raise RequestError("can't go with chat messages", param="echo")
    adapter = adapter_of(model, request.tenant, options)
    sampling, choices = _sampling(model, options, request.seed), list[Choice]()
    grammar = None  # Only a chat's depends on the prompt, and a request has one chat at most.
    for prompt in request.prompts:
        asked = _engine_request(request, model, prompt, adapter, reuse)
        if grammar is None:
            opens = bool(asked.encoder_tokens)
            grammar = grammar_for(request, model.tokenizer, asked.prompt, opens=opens)
        text = ""
        if not request.is_chat and (options.echo or options.logprobs is not None):
            whole = isinstance(prompt, str) and not options.truncate_prompt_tokens
            text = str(prompt) if whole else model.tokenizer.decode(asked.prompt)
        for number in range(options.n):
            id, drawing = f"{request.id}-{len(choices)}", replace(sampling, choice=number)
            own = replace(asked, id=id, sampling=drawing, grammar=grammar)
            choices.append(new_choice(request, model.tokenizer, text, own, len(choices)))
    scored = sum(
        len(each.engine_request.prompt) for each in choices if each.engine_request.scores_prompt
    )
    if scored * (1 + (options.alternatives or 0)) > MAX_PROMPT_SCORES:
        problem = f"prompt tokens x n x (1 + logprobs) may be {MAX_PROMPT_SCORES:,} with echo"
        raise RequestError(problem, param="logprobs")
    return choices


def adapter_of(model: ServedModel, tenant: Tenant, options: Namespace) -> Adapter | None:
    name, terms = options.model or "", tenant.settings
    if (key := terms.model_of_adapter(name)) is None:
        return None
    return identify(name, terms.of_model(key).adapters[name], model.info)


def context_of(model: ServedModel, tenant: Tenant) -> int:
    return min(model.settings.max_model_len, tenant.settings.max_context)


def tenant_root(
    model: ServedModel, tenant: Tenant, salt: str, adapter: Adapter | None
) -> BlockHash:
    return root_key(
        fingerprint=model.info.fingerprint,
        tenant=tenant.name,
        generation=tenant.generation,
        salt=salt,
        adapter=adapter.digest if adapter else "",
    )


def _engine_request(
    request: GenerationRequest,
    model: ServedModel,
    prompt: Prompt,
    adapter: Adapter | None,
    cache_reuse: int,
) -> EngineRequest:
    tenant, options, info = request.tenant, request.options, model.info
    context = context_of(model, tenant)
    root = tenant_root(model, tenant, options.cache_salt, adapter)
    tokens, images = tokenize(model, prompt, options, context, tenant, root)
    scores_prompt = options.echo and options.logprobs is not None
    # Chunk reuse finds its runs by their tokens alone, which don't tell images apart.
    reuse = info.can_shift and not (scores_prompt or images) and cache_reuse
    unsplit = images if model.layout and model.layout.bidirectional else ()
    asked = EngineRequest(
        request.id,
        tenant.name,
        tokens,
        root,
        block_keys(root, tokens, info.settings.block_size, images),
        _max_tokens(request, len(info.decoder_prefix) or len(tokens), context),
        stop_ids=_stop_ids(model, options),
        generation=tenant.generation,
        service_tier=SERVICE_TIERS.index(request.service_tier),
        queue_seconds=tenant.settings.queue_timeout,
        keep_seconds=options.keep_seconds,
        cache_reuse=max(reuse, info.settings.block_size) if reuse else 0,
        affinity=options.prompt_cache_key,
        scores_prompt=scores_prompt,
        priority=options.priority,
        adapter=adapter,
        images=images,
        unsplit=tuple((image.start, image.stop) for image in unsplit),
    )
    if (length := len((asked := for_encoder(asked, info)).prompt)) > info.capacity:
        raise too_long(
            length, info.capacity, param_of(prompt), ", which a replica's KV cache holds"
        )
    return asked


def _max_tokens(request: GenerationRequest, prompt_tokens: int, context: int) -> int:
    if not request.generates:
        return 1  # The engine samples after any prefill. That token is dropped, and not billed.
    param = "max_completion_tokens" if request.options.max_completion_tokens else "max_tokens"
    asked: int | None = getattr(request.options, param)
    room = context - prompt_tokens
    if asked and room < asked < context:  # A larger cap is cut, since no prompt would fit with it.
        problem = f"input length and `max_tokens` exceed context limit: {prompt_tokens} + {asked}"
        raise _over_context(f"{problem} > {context}", context, param)
    if (least := request.options.min_tokens) > room:
        raise _over_context(f"{least} don't fit after {prompt_tokens}", context, "min_tokens")
    return min(asked or max(least, request.options.DEFAULT_MAX_TOKENS or room), room)


def _stop_ids(model: ServedModel, options: Options) -> frozenset[int]:
    check_ids(options.stop_token_ids, model, "stop_token_ids")
    ends = () if options.ignore_eos else (*model.info.eos_ids, *model.tokenizer.end_ids)
    return frozenset([*options.stop_token_ids, *ends])


def _sampling(model: ServedModel, options: Options, seed: int) -> SamplingParams:
    check_ids(list(options.logit_bias or ()), model, "logit_bias")
    chosen: dict[str, Any] = {"seed": seed, **model.info.sampling_defaults}
    chosen |= options.model_dump(include=_SAMPLING_FIELDS, exclude_none=True)
    chosen["top_k"] = max(0, int(chosen.get("top_k", 0)))
    chosen["early_bans"] = tuple(_stop_ids(model, options)) if options.min_tokens else ()
    return SamplingParams(**chosen, logprobs=options.alternatives)


def tokenize(
    model: ServedModel,
    prompt: Prompt,
    options: Namespace,
    context: int,
    tenant: Tenant,
    root: BlockHash,
) -> Tokenized:
    """Slow: call it on a thread. A chat is remembered under `root`, that of its keys."""
    param, tokenizer = param_of(prompt), model.tokenizer
    spelled, chat_images = _spell(model, prompt, options)
    tokens: Sequence[int]
    if encodes := bool(model.info.decoder_prefix):  # Its input needs no room for the answer.
        context = min(context, model.settings.max_model_len)
    fills = encodes and options.truncate_prompt_tokens == -1
    keep = context if fills else _kept_tokens(options, context)
    most = math.inf if keep else COUNTED_CONTEXTS * context
    try:
        if not isinstance(spelled, str):
            tokens = spelled
        elif len(spelled) > most * tokenizer.longest_token:  # not worth starting
            raise TooManyTokensError
        elif isinstance(prompt, Chat) and tenant.settings.cache and not keep:
            tokens = tokenizer.turns.encode(spelled, root, most)
        else:
            raw = not isinstance(prompt, Chat)
            tokens = tokenizer.encode(spelled, special_tokens=raw, most=most)
    except TooManyTokensError:
        raise too_long(int(most), context, param, ", at least") from None
    if chat_images:
        tokens, images = chat_images.place(tokens, keep)
    else:
        tokens, images = tokens[-keep:] if keep else tokens, []
    if not tokens:
        raise RequestError("is empty", param=param)
    if len(tokens) >= context + encodes:
        raise too_long(len(tokens), context, param)
    check_ids(tokens, model, param)
    return Tokenized(list(tokens), tuple(images))


def tokens_to_count(
    model: ServedModel, prompt: Prompt, options: Namespace, *, special: bool, most: float = math.inf
) -> Sequence[int]:
    """However many the context holds, if its text has no more than `most` characters."""
    spelled, images = _spell(model, prompt, options)
    if len(text := str(spelled)) > most:
        raise RequestError(f"may have {most:,} characters", param=param_of(prompt))
    tokens = model.tokenizer.encode(text, special_tokens=special)
    return images.place(tokens, None)[0] if images else tokens


def _kept_tokens(options: Namespace, context: int) -> int | None:
    if options.truncate_prompt_tokens != -1:
        return options.truncate_prompt_tokens
    cap = isinstance(options, Options) and (options.max_completion_tokens or options.max_tokens)
    return context - (cap if cap and cap < context else 1)


def _spell(
    model: ServedModel, prompt: Prompt, options: Namespace
) -> tuple[str | list[int], ChatImages | None]:
    """The prompt, with a chat put through its template."""
    param, images = param_of(prompt), None
    if isinstance(prompt, Chat):
        tools = [tool.for_template() for tool in options.offered_tools]
        chat = prompt.for_template(), tools, options.template_values
        if parts := prompt.images():
            images = ChatImages(parts, model)
            prompt = images.spell(*model.tokenizer.render_images(*chat, images.layout.written))
        else:
            prompt = model.tokenizer.render(*chat)
    else:
        for field in "tools", "chat_template_kwargs", "continue_final_message":
            if getattr(options, field):
                raise RequestError("can only go with chat messages", param=field)
    if isinstance(prompt, str):
        try:
            prompt.encode()
        except UnicodeEncodeError:
            raise RequestError("holds half of a surrogate pair", param=param) from None
    return prompt, images


def param_of(prompt: Prompt) -> str:
    return "messages" if isinstance(prompt, Chat) else "prompt"


def check_ids(tokens: Sequence[int], model: ServedModel, param: str) -> None:
    size = model.info.vocab_size
    if tokens and not 0 <= min(tokens) <= max(tokens) < size:
        raise RequestError(f"token ids should be from 0 to {size - 1}", param=param)


def too_long(tokens: int, context: int, param: str, more: str = "") -> RequestError:
    sign = ">" if tokens > context else "and one to answer >"
    problem = f"the prompt is too long: {tokens} tokens {sign} {context} maximum{more}"
    return _over_context(problem, context, param)


def _over_context(problem: str, context: int, param: str) -> RequestError:
    """It has both OpenAI's and Anthropic's words, on which clients compact their history."""
    message = f"This model's maximum context length is {context} tokens, and {problem}"
    return RequestError(message, param=param, code="context_length_exceeded")
