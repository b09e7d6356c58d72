"""What a gateway has learned of one model of the catalog from its replicas."""

import asyncio
from collections.abc import Mapping
from typing import Protocol

from actors.config import ModelInfo, ModelSource
from actors.protocol import EngineClient
from cluster.config.models import ModelSpec
from cluster.images.limits import ImageLimits
from cluster.text.tokenizer import ServedModel, Tokenizer


class ReadTokenizer(Protocol):
    def __call__(
        self, files: Mapping[str, bytes], chat_template: str | None, *, tool_format: str
    ) -> Tokenizer: ...


class KnownModel:
    """It outlasts the replicas, so that a model at zero keeps its tokenizer and what that knows."""

    def __init__(self, spec: ModelSpec, read: ReadTokenizer, image_limits: ImageLimits) -> None:
        self.source, self._template, self._format = _basis(spec)
        self._read, self._image_limits = read, image_limits
        self._engine = spec.engine
        self.latest: ServedModel | None = None
        self._tokenizers: dict[str, Tokenizer] = {}  # by fingerprint
        self._loading = asyncio.Lock()

    def is_of(self, spec: ModelSpec) -> bool:
        return (self.source, self._template, self._format) == _basis(spec)

    def follow_engine(self, spec: ModelSpec) -> None:
        """Other settings may give it another task or length, which only a new replica can tell."""
        if spec.engine is not self._engine and spec.engine.settings != self._engine.settings:
            self.latest = None
        self._engine = spec.engine

    async def served_by(self, client: EngineClient, info: ModelInfo) -> ServedModel:
        async with self._loading:
            if info.fingerprint not in self._tokenizers:
                files = await client.rpc("tokenizer")
                self._tokenizers[info.fingerprint] = await asyncio.to_thread(
                    self._read, files, self._template, tool_format=self._format
                )
        self.latest = ServedModel(info, self._tokenizers[info.fingerprint], self._image_limits)
        return self.latest


def _basis(spec: ModelSpec) -> tuple[ModelSource, str | None, str]:
    return spec.source, spec.chat_template, spec.tool_format
