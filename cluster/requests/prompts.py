"""A prompt's checked token ids."""

from collections.abc import Sequence

from cache.keys import BlockHash
from cluster.errors import RequestError
from cluster.protocol.messages import Chat, Prompt
from cluster.protocol.options import Namespace
from cluster.tenants.records import Tenant
from cluster.text.tokenizer import ServedModel


def tokenize(
    model: ServedModel,
    prompt: Prompt,
    options: Namespace,
    context: int,
    tenant: Tenant,
    root: BlockHash,
) -> list[int]:
    """Slow: call it on a thread. A chat is remembered under `root`, that of its keys."""
    param, spelled = param_of(prompt), spell(model, prompt, options)
    if isinstance(spelled, str):
        if len(spelled) > context * model.tokenizer.longest_token:  # not worth tokenizing
            raise too_long(f"{len(spelled)} characters", context, param)
        if isinstance(prompt, Chat) and tenant.settings.cache:
            spelled = model.tokenizer.turns.encode(spelled, root)
        else:
            spelled = model.tokenizer.encode(spelled, special_tokens=not isinstance(prompt, Chat))
    if not spelled:
        raise RequestError("is empty", param=param)
    if len(spelled) >= context:
        raise too_long(f"{len(spelled)} tokens", context, param)
    check_ids(spelled, model, param)
    return spelled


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
