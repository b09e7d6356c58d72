"""From a request to its choices, each with what an engine takes: tokenized, checked and hashed."""

from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from functools import cache, partial
from typing import Any

from actors.protocol import Adapter, EngineRequest, SamplingParams
from cache.keys import BlockHash, block_keys, root_key
from cluster.errors import RequestError
from cluster.protocol.grammars import build_grammar
from cluster.protocol.messages import Chat, Prompt
from cluster.protocol.options import Namespace, Options
from cluster.requests.choices import Choice
from cluster.requests.request import SERVICE_TIERS, GenerationRequest
from cluster.tenants.adapters import identify
from cluster.tenants.records import Tenant
from cluster.text.logprobs import Logprobs
from cluster.text.output import Output
from cluster.text.reasoning import THINK, THINK_END, Stage
from cluster.text.tokenizer import ServedModel
from cluster.text.tool_calls import HERMES, CallFormat, CallParser
from cluster.text.windows import TooManyTokensError

MAX_PROMPT_SCORES = 2**20  # choices x prompt tokens x (1 + alternatives)
_SAMPLING_FIELDS = {field.name for field in fields(SamplingParams)} - {"logprobs"}


def make_choices(request: GenerationRequest, model: ServedModel) -> list[Choice]:
    """`n` for each prompt, in order. Slow: call it on a thread."""
    options = request.options
    if options.echo and request.is_chat:
        raise RequestError("can't go with chat messages", param="echo")
    adapter = adapter_of(model, request.tenant, options)
    sampling, choices = _sampling(model, options, request.seed), list[Choice]()
    grammar_for = cache(partial(_grammar, request, model))
    for prompt in request.prompts:
        asked = _engine_request(request, model, prompt, adapter, grammar_for)
        text = ""
        if not request.is_chat and (options.echo or options.logprobs is not None):
            text = prompt if isinstance(prompt, str) else model.tokenizer.decode(asked.prompt)
        for number in range(options.n):
            id, drawing = f"{request.id}-{len(choices)}", replace(sampling, choice=number)
            own = replace(asked, id=id, sampling=drawing)
            choices.append(_choice(request, model, text, own, len(choices)))
    scored = sum(
        len(each.engine_request.prompt) for each in choices if each.engine_request.scores_prompt
    )
    if scored * (1 + (options.alternatives or 0)) > MAX_PROMPT_SCORES:
        problem = f"prompt tokens x n x (1 + logprobs) may be {MAX_PROMPT_SCORES:,} with echo"
        raise RequestError(problem, param="logprobs")
    return choices


def adapter_of(model: ServedModel, tenant: Tenant, options: Namespace) -> Adapter | None:
    source = tenant.settings.adapters.get(options.model or "")
    return identify(options.model or "", source, model.info) if source else None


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
    grammar_for: Callable[[Stage], str],
) -> EngineRequest:
    tenant, options, info = request.tenant, request.options, model.info
    context = context_of(model, tenant)
    root = tenant_root(model, tenant, options.cache_salt, adapter)
    tokens = tokenize(model, prompt, options, context, tenant, root)
    if len(tokens) > (capacity := info.settings.kv_blocks * info.settings.block_size):
        message = f"{len(tokens)} tokens don't fit a replica's KV cache of {capacity}"
        raise RequestError(message, param=param_of(prompt), code="context_length_exceeded")
    scores_prompt = options.echo and options.logprobs is not None
    reuse = info.can_shift and not scores_prompt and tenant.settings.cache_reuse
    stage = _stage(request, model, tokens)
    if stage is Stage.THINKING and options.reasoning_effort:
        raise RequestError("this chat template always thinks", param="reasoning_effort")
    if stage is Stage.UNDECIDED and not model.tokenizer.template.thinks:
        stage = Stage.ANSWERING  # Only a model that is known to think may put off its grammar.
    return EngineRequest(
        request.id,
        tenant.name,
        tokens,
        root,
        block_keys(root, tokens, info.settings.block_size),
        _max_tokens(request, len(tokens), context),
        stop_ids=frozenset() if options.ignore_eos else info.eos_ids,
        generation=tenant.generation,
        service_tier=SERVICE_TIERS.index(request.service_tier),
        queue_seconds=tenant.settings.queue_timeout,
        keep_seconds=options.keep_seconds,
        cache_reuse=max(reuse, info.settings.block_size) if reuse else 0,
        affinity=options.prompt_cache_key,
        scores_prompt=scores_prompt,
        grammar=grammar_for(stage),
        adapter=adapter,
    )


def _grammar(request: GenerationRequest, model: ServedModel, stage: Stage) -> str:
    format = _call_format(model, request.options)
    return build_grammar(request.tenant.name, request.options, format, stage, model.tokenizer.added)


def _choice(
    request: GenerationRequest, model: ServedModel, text: str, asked: EngineRequest, index: int
) -> Choice:
    options, tokenizer = request.options, model.tokenizer
    parser, marks = None, [THINK, THINK_END] if request.is_chat else []
    if names := {tool.function.name for tool in options.offered_tools}:
        format, free = _call_format(model, options), options.response_format.enforced is None
        parser = CallParser(format, names, after_text=free)
        marks += [format.opening, format.closing]
    markers = {tokenizer.added[mark]: mark for mark in marks if mark in tokenizer.added}
    stage = _stage(request, model, asked.prompt)
    output = Output(
        tokenizer.backend, asked.prompt, options.stop, asked.stop_ids, stage, parser, markers
    )
    logprobs = None if options.logprobs is None else Logprobs(tokenizer, len(text))
    return Choice(request, index, asked, output, logprobs, text if options.echo else None)


def _stage(request: GenerationRequest, model: ServedModel, prompt: list[int]) -> Stage:
    return Stage.after(model.tokenizer.decode(prompt[-16:])) if request.is_chat else Stage.ANSWERING


def _call_format(model: ServedModel, options: Options) -> CallFormat:
    format = model.tokenizer.template.call_format if options.offered_tools else HERMES
    if not format and options.tool_choice.mode != "required":
        problem = "this chat template's calls are in neither the Hermes nor the Llama 3 format"
        raise RequestError(f"{problem}, so only required and named ones work", param="tool_choice")
    return format or HERMES


def _max_tokens(request: GenerationRequest, prompt_tokens: int, context: int) -> int:
    if not request.generates:
        return 1  # The engine samples after any prefill. That token is dropped, and not billed.
    param = "max_completion_tokens" if request.options.max_completion_tokens else "max_tokens"
    asked: int | None = getattr(request.options, param)
    room = context - prompt_tokens
    if asked and asked > room:
        raise too_long(f"{prompt_tokens} prompt tokens and {asked} more", context, param)
    return asked or min(request.options.DEFAULT_MAX_TOKENS or room, room)


def _sampling(model: ServedModel, options: Options, seed: int) -> SamplingParams:
    check_ids(list(options.logit_bias or ()), model, "logit_bias")
    chosen: dict[str, Any] = {"seed": seed, **model.info.sampling_defaults}
    chosen |= options.model_dump(include=_SAMPLING_FIELDS, exclude_none=True)
    chosen["top_k"] = max(0, int(chosen.get("top_k", 0)))
    return SamplingParams(**chosen, logprobs=options.alternatives)


def tokenize(
    model: ServedModel,
    prompt: Prompt,
    options: Namespace,
    context: int,
    tenant: Tenant,
    root: BlockHash,
) -> list[int]:
    """Slow: call it on a thread. A chat is remembered under `root`, that of its keys."""
    param, spelled, tokenizer = param_of(prompt), spell(model, prompt, options), model.tokenizer
    tokens: Sequence[int]
    try:
        if not isinstance(spelled, str):
            tokens = spelled
        elif len(spelled) > context * tokenizer.longest_token:  # not worth starting
            raise TooManyTokensError
        elif isinstance(prompt, Chat) and tenant.settings.cache:
            tokens = tokenizer.turns.encode(spelled, root, context)
        else:
            raw = not isinstance(prompt, Chat)
            tokens = tokenizer.encode(spelled, special_tokens=raw, most=context)
    except TooManyTokensError:
        raise too_long(f"{len(spelled)} characters", context, param) from None
    if not tokens:
        raise RequestError("is empty", param=param)
    if len(tokens) >= context:
        raise too_long(f"{len(tokens)} tokens", context, param)
    check_ids(tokens, model, param)
    return list(tokens)


def spell(model: ServedModel, prompt: Prompt, options: Namespace) -> str | list[int]:
    """The prompt, with a chat put through its template."""
    param = param_of(prompt)
    if isinstance(prompt, Chat):
        messages = [message.for_template() for message in prompt.messages]
        tools = [tool.for_template() for tool in options.offered_tools]
        prompt = model.tokenizer.template.render(messages, tools, options.template_values)
    elif options.tools or options.chat_template_kwargs:
        field = "tools" if options.tools else "chat_template_kwargs"
        raise RequestError("can only go with chat messages", param=field)
    if isinstance(prompt, str):
        try:
            prompt.encode()
        except UnicodeEncodeError:
            raise RequestError("holds half of a surrogate pair", param=param) from None
    return prompt


def param_of(prompt: Prompt) -> str:
    return "messages" if isinstance(prompt, Chat) else "prompt"


def check_ids(tokens: Sequence[int], model: ServedModel, param: str) -> None:
    size = model.info.vocab_size
    if tokens and not 0 <= min(tokens) <= max(tokens) < size:
        raise RequestError(f"token ids should be from 0 to {size - 1}", param=param)


def too_long(size: str, context: int, param: str) -> RequestError:
    message = f"{size} leave no room in the maximum context length of {context} tokens"
    return RequestError(message, param=param, code="context_length_exceeded")
