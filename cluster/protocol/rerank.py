"""Cohere's reranking, in both its versions. Jina's and vLLM's clients send the same."""

from collections.abc import Iterator
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, PrivateAttr, StrictBool, model_validator

from cluster.protocol.embeddings import MAX_INPUTS, Pooled, PoolingBody, usage_of
from cluster.validation import Json, Name, Positive, Text, field_error

RERANK_PATHS = "/v1/rerank", "/rerank", "/v2/rerank"
MAX_RANK_FIELDS = 64


class RerankBody(PoolingBody):
    TASK, FIELD, LIST, HANDLE_LIST = "rerank", "documents", "results", "results"

    query: Name
    documents: Annotated[list[Any], Field(min_length=1, max_length=MAX_INPUTS)]
    top_n: Positive | None = None
    return_documents: StrictBool = False
    rank_fields: tuple[Text, ...] = Field(("text",), min_length=1, max_length=MAX_RANK_FIELDS)
    max_tokens_per_doc: Positive | None = None

    _texts: list[str] = PrivateAttr()

    @property
    def texts(self) -> list[str]:
        return self._texts

    @model_validator(mode="after")
    def _has_texts(self) -> Self:
        self._texts = [self._text(each, number) for number, each in enumerate(self.documents)]
        return self

    def _text(self, document: object, number: int) -> str:
        names, param = dict.fromkeys(self.rank_fields), f"documents.{number}"
        fields: Json = document if isinstance(document, dict) else {"text": document}
        if not all(isinstance(value, str) for value in fields.values()):
            raise field_error(param, "should be a string, or an object of strings")
        try:
            "".join([*fields, *fields.values()]).encode()
        except (TypeError, UnicodeEncodeError):
            raise field_error(param, "holds something that isn't text") from None
        if isinstance(document, str):
            return document
        if missing := [name for name in names if name not in fields]:
            raise field_error(param, f"has no {missing[0]!r:.100}; see rank_fields")
        return "\n".join(f"{name}: " * (len(names) > 1) + fields[name] for name in names)

    def items(self, pooled: Pooled) -> Iterator[Json]:
        scores = np.frombuffer(b"".join(pooled.rows), "<f4")
        for index in np.argsort(-scores, kind="stable")[: self.top_n].tolist():
            result: Json = {"index": index, "relevance_score": float(scores[index])}
            if self.return_documents:
                given = self.documents[index]
                result["document"] = {"text": given} if isinstance(given, str) else given
            yield result

    def around_items(self, pooled: Pooled) -> Json:
        return {
            "id": f"rerank-{pooled.id}",
            "model": pooled.model,
            "usage": usage_of(pooled),
            "meta": {"tokens": {"input_tokens": pooled.prompt_tokens}},
        }
