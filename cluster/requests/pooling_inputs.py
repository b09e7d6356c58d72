"""From a body to the tokens of each input that is to be embedded or scored. Slow: use a thread."""

import asyncio
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from actors.config import Pooling
from cache.keys import BlockHash, block_keys
from cluster.errors import RequestError
from cluster.protocol.embeddings import EmbeddingsBody, PoolingBody
from cluster.protocol.rerank import RerankBody
from cluster.text.tokenizer import ServedModel, Tokenizer

MAX_TOKENS = 2**22  # of a request, in which a query counts once for each document

Tokens = tuple["array[int]", int]  # and where their second segment starts


@dataclass(slots=True)
class Input:
    """Implements admission's `Work`."""

    index: int
    tokens: "array[int]"
    second_segment: int
    keys: list[BlockHash]
    pooled: bytes = b""
    reached: int = 0
    cached: int = 0
    unbilled: int = 0
    task: asyncio.Task[None] | None = None  # Only a request's first few have one, and do the rest.


class _Limit(NamedTuple):
    context: int
    tokens: int  # that an input may have
    cuts: bool  # or refuses

    def check(self, tokens: int, param: str) -> None:
        if tokens > self.tokens and not self.cuts:
            raise self.exceeded(param, "is longer. Shorten it, or set truncate_prompt_tokens to -1")

    def room(self, fixed: int, param: str) -> int:
        """For a text, beside so many tokens that are never cut."""
        if fixed < self.tokens:
            return self.tokens - fixed
        if self.tokens < self.context:
            problem = f"should be over {fixed}, which are never cut"
            raise RequestError(problem, param="truncate_prompt_tokens")
        raise self.exceeded(param, "leaves no room in it")

    def exceeded(self, param: str, problem: str) -> RequestError:
        message = f"This model's maximum context length is {self.context} tokens, and this input"
        return RequestError(f"{message} {problem}", param=param, code="context_length_exceeded")


def make_inputs(
    body: PoolingBody, model: ServedModel, pooling: Pooling, context: int, root: BlockHash
) -> list[Input]:
    asked = body.truncate_prompt_tokens
    limit = _Limit(context, min(asked, context) if asked and asked > 0 else context, bool(asked))
    if isinstance(body, RerankBody):
        pairs = _templated if pooling.template else _pairs
        cuts = limit.cuts or bool(body.max_tokens_per_doc)
        sequences = pairs(body, model.tokenizer, pooling, limit._replace(cuts=cuts))
    else:
        assert isinstance(body, EmbeddingsBody)
        sequences = _singles(body, model, pooling, limit)
    inputs, total, size = list[Input](), 0, model.settings.block_size
    for number, (tokens, second) in enumerate(sequences):
        if not tokens:
            raise RequestError("has no tokens", param=f"{body.FIELD}.{number}")
        if (total := total + len(tokens)) > MAX_TOKENS:
            raise RequestError(f"may have {MAX_TOKENS:,} tokens in all", param=body.FIELD)
        keys = block_keys(root, tokens, size) if pooling.causal else []
        inputs.append(Input(number, tokens, second, keys))
    return inputs


def _singles(
    body: EmbeddingsBody, model: ServedModel, pooling: Pooling, limit: _Limit
) -> Iterator[Tokens]:
    name, (opening, closing) = body.prompt_name, model.tokenizer.around_text
    prompt = pooling.default_prompt if name is None else pooling.prompts[name]
    texts = (_cased(prompt + each, pooling) for each in body.input if isinstance(each, str))
    heads, fixed = model.tokenizer.heads(texts, limit.tokens), len(opening) + len(closing)
    for number, given in enumerate(body.input):
        param = f"input.{number}"
        if isinstance(given, str):
            limit.check(len(tokens := next(heads)) + fixed, param)
            yield opening + tokens[: limit.room(fixed, param)] + closing, 0
            continue
        if max(given) >= (size := model.info.vocab_size):
            problem = f"token ids should be this model's own, from 0 to {size - 1}"
            hint = "LangChain's OpenAIEmbeddings needs check_embedding_ctx_length=False"
            raise RequestError(f"{problem}. {hint}", param=param)
        limit.check(len(given), param)
        yield given[: limit.tokens], 0


def _pairs(
    body: RerankBody, tokenizer: Tokenizer, pooling: Pooling, limit: _Limit
) -> Iterator[Tokens]:
    """For a cross-encoder. The longer of the two texts is cut first, as transformers does."""
    opening, middle, closing, typed_from = tokenizer.around_pair
    fixed = len(opening) + len(middle) + len(closing)
    room, texts = limit.room(fixed, "query"), [pooling.default_prompt + body.query, *body.texts]
    heads = tokenizer.heads((_cased(text, pooling) for text in texts), limit.tokens)
    limit.check(fixed + len(query := next(heads)), "query")
    for number, whole in enumerate(heads):
        document = whole[: body.max_tokens_per_doc]
        limit.check(fixed + len(query) + len(document), f"documents.{number}")
        half = (room + (len(query) > len(document))) // 2
        first = opening + query[: max(half, room - len(document))]
        kept = document[: room + len(opening) - len(first)]
        yield first + middle + kept + closing, 0 if typed_from is None else len(first) + typed_from


def _templated(
    body: RerankBody, tokenizer: Tokenizer, pooling: Pooling, limit: _Limit
) -> Iterator[Tokens]:
    """For a decoder. Only the document is cut, so that all inputs begin alike."""
    before, between, after = pooling.template
    start = before + tokenizer.protect(body.query) + between
    # Each document is tokenized after all of that, with whose last space its first word may merge.
    shared, ending = tokenizer.heads([start, after], limit.tokens)
    limit.room(len(shared) + len(ending), "query")
    room = limit.tokens - len(ending)
    most = min(room, len(shared) + (body.max_tokens_per_doc or room))
    texts = (start + tokenizer.protect(text) for text in body.texts)
    for number, tokens in enumerate(tokenizer.heads(texts, limit.tokens)):
        limit.check(len(tokens) + len(ending), f"documents.{number}")
        yield tokens[:most] + ending, 0


def _cased(text: str, pooling: Pooling) -> str:
    return text.lower() if pooling.lowercase else text
