"""From a call to its choices, with the orders that replicas take: tokenized, checked and hashed."""

from dataclasses import fields, replace
from typing import Any

from actors.protocol import Adapter, EngineRequest, SamplingParams
from cache.keys import BlockHash, block_keys, root_key
from cluster.errors import RequestError
from cluster.protocol.messages import Prompt
from cluster.protocol.options import Namespace, Options
from cluster.requests.choices import Choice
from cluster.requests.grammars import build_grammar
from cluster.requests.prompts import check_ids, param_of, tokenize, too_long
from cluster.requests.request import SERVICE_TIERS, GenerationRequest
from cluster.tenants.adapters import identify
from cluster.tenants.records import Tenant
from cluster.text.logprobs import Logprobs
from cluster.text.output import Output
from cluster.text.reasoning import THINK, THINK_END, Stage
from cluster.text.tokenizer import ServedModel
from cluster.text.tool_calls import HERMES, CallFormat, CallParser

MAX_PROMPT_SCORES = 2**20  # choices x prompt tokens x (1 + alternatives)
_SAMPLING_FIELDS = {field.name for field in fields(SamplingParams)} - {"logprobs"}


def make_choices(call: GenerationRequest, model: ServedModel) -> list[Choice]:
    """`n` for each prompt, in order. Slow: call it on a thread."""
    options = call.options
    if options.echo and call.is_chat:
        raise RequestError("can't go with chat messages", param="echo")
    adapter = adapter_of(model, call.tenant, options)
    sampling, choices = _sampling(model, options, call.seed), list[Choice]()
    for prompt in call.prompts:
        order = _order(call, model, prompt, adapter)
        for number in range(options.n):
            id, drawing = f"{call.id}-{len(choices)}", replace(sampling, choice=number)
            own = replace(order, id=id, sampling=drawing)
            choices.append(_choice(call, model, prompt, own, len(choices)))
    scored = sum(len(each.order.prompt) for each in choices if each.order.scores_prompt)
    if scored * (1 + (options.alternatives or 0)) > MAX_PROMPT_SCORES:
        problem = f"prompt tokens x n x (1 + logprobs) may be {MAX_PROMPT_SCORES:,} with echo"
        raise RequestError(problem, param="logprobs")
    return choices


def adapter_of(model: ServedModel, tenant: Tenant, options: Namespace) -> Adapter | None:
    source = tenant.settings.adapters.get(options.model or "")
    return identify(options.model or "", source, model.info) if source else None


def context_of(model: ServedModel, tenant: Tenant) -> int:
    return min(model.info.max_model_len, tenant.settings.max_context)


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


def _order(
    call: GenerationRequest, model: ServedModel, prompt: Prompt, adapter: Adapter | None
) -> EngineRequest:
    tenant, options, info = call.tenant, call.options, model.info
    context = context_of(model, tenant)
    root = tenant_root(model, tenant, options.cache_salt, adapter)
    tokens = tokenize(model, prompt, options, context, tenant, root)
    if len(tokens) > (capacity := info.kv_blocks * info.block_size):
        message = f"{len(tokens)} tokens don't fit a replica's KV cache of {capacity}"
        raise RequestError(message, param=param_of(prompt), code="context_length_exceeded")
    scores_prompt = options.echo and options.logprobs is not None
    reuse = info.can_shift and not scores_prompt and tenant.settings.cache_reuse
    stage = _stage(call, model, tokens)
    if stage is Stage.THINKING and options.reasoning_effort:
        raise RequestError("this chat template always thinks", param="reasoning_effort")
    if stage is Stage.UNDECIDED and not model.tokenizer.template.thinks:
        stage = Stage.ANSWERING  # Only a model that is known to think may put off its grammar.
    return EngineRequest(
        call.id,
        tenant.name,
        tokens,
        root,
        block_keys(root, tokens, info.block_size),
        _max_tokens(call, len(tokens), context),
        stop_ids=frozenset() if options.ignore_eos else info.eos_ids,
        generation=tenant.generation,
        service_tier=SERVICE_TIERS.index(call.service_tier),
        queue_seconds=tenant.settings.queue_timeout,
        keep_seconds=options.keep_seconds,
        cache_reuse=max(reuse, info.block_size) if reuse else 0,
        affinity=options.prompt_cache_key,
        scores_prompt=scores_prompt,
        grammar=build_grammar(options, _call_format(model, options), stage, model.tokenizer.added),
        adapter=adapter,
    )


def _choice(
    call: GenerationRequest, model: ServedModel, prompt: Prompt, order: EngineRequest, index: int
) -> Choice:
    options, tokenizer = call.options, model.tokenizer
    parser, marks = None, [THINK, THINK_END] if call.is_chat else []
    if names := {tool.function.name for tool in options.offered_tools}:
        format, free = _call_format(model, options), options.response_format.enforced is None
        parser = CallParser(format, names, after_text=free)
        marks += [format.opening, format.closing]
    markers = {tokenizer.added[mark]: mark for mark in marks if mark in tokenizer.added}
    stage = _stage(call, model, order.prompt)
    output = Output(
        tokenizer.backend, order.prompt, options.stop, order.stop_ids, stage, parser, markers
    )
    text = ""
    if not call.is_chat and (options.echo or options.logprobs is not None):
        text = prompt if isinstance(prompt, str) else tokenizer.decode(order.prompt)
    logprobs = None if options.logprobs is None else Logprobs(tokenizer, len(text))
    return Choice(call, index, order, output, logprobs, text if options.echo else None)


def _stage(call: GenerationRequest, model: ServedModel, prompt: list[int]) -> Stage:
    return Stage.after(model.tokenizer.decode(prompt[-16:])) if call.is_chat else Stage.ANSWERING


def _call_format(model: ServedModel, options: Options) -> CallFormat:
    format = model.tokenizer.template.call_format if options.offered_tools else HERMES
    if not format and options.tool_choice.mode != "required":
        problem = "this chat template's calls are in neither the Hermes nor the Llama 3 format"
        raise RequestError(f"{problem}, so only required and named ones work", param="tool_choice")
    return format or HERMES


def _max_tokens(call: GenerationRequest, prompt_tokens: int, context: int) -> int:
    if not call.generates:
        return 1  # The engine samples after any prefill. That token is dropped, and not billed.
    param = "max_completion_tokens" if call.options.max_completion_tokens else "max_tokens"
    asked: int | None = getattr(call.options, param)
    room = context - prompt_tokens
    if asked and asked > room:
        raise too_long(f"{prompt_tokens} prompt tokens and {asked} more", context, param)
    return asked or min(call.default_max_tokens or room, room)


def _sampling(model: ServedModel, options: Options, seed: int) -> SamplingParams:
    check_ids(list(options.logit_bias or ()), model, "logit_bias")
    chosen: dict[str, Any] = {"seed": seed, **model.info.sampling_defaults}
    chosen |= options.model_dump(include=_SAMPLING_FIELDS, exclude_none=True)
    chosen["top_k"] = max(0, chosen.get("top_k", 0))
    return SamplingParams(**chosen, logprobs=options.alternatives)
