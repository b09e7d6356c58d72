"""OpenAI's embeddings, and what their body shares with a reranker's."""

from abc import ABC, abstractmethod
from array import array
from base64 import b64encode
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError, model_validator

from actors.config import Pooling
from cluster.errors import RequestError
from cluster.protocol.lenient import ClientBody
from cluster.protocol.options import AskedTier
from cluster.validation import Integer, Json, Name, Positive, Text, field_error

EMBEDDINGS = "/v1/embeddings"
MAX_INPUTS = 2048

_is_text = TypeAdapter[str](Name).validate_python


class Pooled(NamedTuple):
    """What became of a request's inputs."""

    id: str
    model: str
    pooling: Pooling
    rows: Sequence[bytes]  # each input's `EngineOutput.pooled`
    prompt_tokens: int
    cached_tokens: int
    replica: str  # that answered last


class PoolingBody(ClientBody, ABC):
    TASK: ClassVar[str]
    FIELD: ClassVar[str]  # that has the inputs
    LIST: ClassVar[str]  # the key of the answer's `items`
    HANDLE_LIST: ClassVar[str]

    model: Text | None = None
    # Keeps so many of each input's first tokens; -1 keeps as many as fit.
    truncate_prompt_tokens: Annotated[Integer, Field(ge=-1)] | None = None
    service_tier: AskedTier = "default"
    priority: Annotated[Integer, Field(ge=-(2**63), lt=2**63)] = 0
    cache_salt: Annotated[Text, Field(max_length=1024)] = ""
    user: Text | None = None

    @model_validator(mode="after")
    def _keeps_a_token(self) -> Self:
        if self.truncate_prompt_tokens == 0:
            raise field_error("truncate_prompt_tokens", "should be at least 1, or -1")
        return self

    def check(self, pooling: Pooling) -> None:
        """Refuse what this model can't do."""

    @abstractmethod
    def items(self, pooled: Pooled) -> Iterator[Json]:
        """Each is made only when it is asked for."""

    @abstractmethod
    def around_items(self, pooled: Pooled) -> Json: ...

    def whole(self, pooled: Pooled) -> Json:
        return {self.LIST: list(self.items(pooled)), **self.around_items(pooled)}

    def for_handle(self, pooled: Pooled) -> Json:
        counts = {name: getattr(pooled, name) for name in ("prompt_tokens", "cached_tokens")}
        return {self.HANDLE_LIST: self.plain_items(pooled), **counts, "replica": pooled.replica}

    def plain_items(self, pooled: Pooled) -> list[Any]:
        return list(self.items(pooled))


def usage_of(pooled: Pooled) -> Json:
    return {
        "prompt_tokens": pooled.prompt_tokens,
        "total_tokens": pooled.prompt_tokens,
        "prompt_tokens_details": {"cached_tokens": pooled.cached_tokens},
    }


def _inputs(given: object) -> "list[str | array[int]]":
    if isinstance(given, str) or (isinstance(given, list) and given and type(given[0]) is int):
        given = [given]
    if not isinstance(given, list) or not given:
        raise ValueError("should be a string, token ids, or a list of either, and not empty")
    if len(given) > MAX_INPUTS:
        raise ValueError(f"may have {MAX_INPUTS:,} inputs, and has {len(given):,}")
    return [_input(each, number) for number, each in enumerate(given)]


def _input(given: object, number: int) -> "str | array[int]":
    if given in ("", []):
        raise field_error(number, "is empty")
    try:
        if isinstance(given, list) and set(map(type, given)) == {int}:
            return array("I", given)
        if isinstance(given, str):
            return _is_text(given)
    except OverflowError:
        raise field_error(number, "has a token id that is out of range") from None
    except ValidationError:
        raise field_error(number, "holds half of a surrogate pair") from None
    raise field_error(number, "should be a string or a list of token ids")


class EmbeddingsBody(PoolingBody):
    TASK, FIELD, LIST, HANDLE_LIST = "embed", "input", "data", "embeddings"

    input: Annotated[list[Any], BeforeValidator(_inputs, json_schema_input_type=str | list[Any])]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Positive | None = None
    prompt_name: Text | None = None  # one of the model's sentence-transformers prompts

    def check(self, pooling: Pooling) -> None:
        if (self.dimensions or 0) > pooling.dimensions:
            raise RequestError(f"may be at most {pooling.dimensions}", param="dimensions")
        if self.prompt_name is not None and self.prompt_name not in pooling.prompts:
            known = ", ".join(pooling.prompts) or "none"
            raise RequestError(f"is not one of this model's prompts: {known}", param="prompt_name")

    def items(self, pooled: Pooled) -> Iterator[Json]:
        for index, embedding in enumerate(self._embeddings(pooled)):
            yield {"object": "embedding", "index": index, "embedding": embedding}

    def plain_items(self, pooled: Pooled) -> list[Any]:
        return list(self._embeddings(pooled))

    def around_items(self, pooled: Pooled) -> Json:
        usage = usage_of(pooled)
        return {"id": f"embd-{pooled.id}", "object": "list", "model": pooled.model, "usage": usage}

    def _embeddings(self, pooled: Pooled) -> Iterator[str | list[float]]:
        cut = self.dimensions not in (None, pooled.pooling.dimensions)
        for row in pooled.rows:
            vector = np.frombuffer(row, "<f4")[: self.dimensions]
            if cut and pooled.pooling.normalized:
                vector = vector / np.float32(max(float(np.linalg.norm(vector)), 1e-12))
            packed = self.encoding_format == "base64"
            yield b64encode(vector.data).decode() if packed else vector.tolist()
