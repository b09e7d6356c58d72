"""Builds what an order needs beside its tokens, off the step loop: its guide and its adapter."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from cachetools import LRUCache

from actors.adapters.files import AdapterError, AdapterFiles, fetch
from actors.config import ModelInfo
from actors.engine.plan import GrammarMatcher
from actors.engine.request import Equipment
from actors.protocol import Adapter, EngineRequest, UnfitRequestError
from actors.worker.grammar import GrammarError, Grammars

if TYPE_CHECKING:
    from actors.adapters.lora import Weights


class RequestPreprocessor:
    def __init__(self, model: ModelInfo, tokenizer: dict[str, bytes], adapter_bytes: int) -> None:
        self._model = model
        self._grammars = Grammars(tokenizer["tokenizer.json"], model.vocab_size, model.eos_ids)
        self._on_host: LRUCache[str, Weights] = LRUCache(adapter_bytes, _size)
        # A thread each, so that neither can take the engine's cores or hold up the other.
        self._compiler, self._loader = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._loading: dict[str, asyncio.Future[Weights]] = {}

    async def equip(self, order: EngineRequest) -> Equipment:
        run = asyncio.get_running_loop().run_in_executor
        try:
            return Equipment(
                await run(self._compiler, self._matcher, order) if order.grammar else None,
                await self._weights(order.adapter) if order.adapter else None,
            )
        except GrammarError as error:
            raise UnfitRequestError("grammar", str(error)) from None
        except AdapterError as error:
            raise UnfitRequestError("adapter", str(error)) from None

    def _matcher(self, order: EngineRequest) -> GrammarMatcher:
        matcher = self._grammars.matcher(order.grammar)
        matcher.follow(order.output)
        return matcher

    async def _weights(self, adapter: Adapter) -> "Weights":
        digest = adapter.digest
        if digest in self._on_host:
            return self._on_host[digest]
        if digest not in self._loading:
            run = asyncio.get_running_loop().run_in_executor
            self._loading[digest] = run(self._loader, self._load, adapter)
            self._loading[digest].add_done_callback(lambda _: self._loading.pop(digest))
        weights = await asyncio.shield(self._loading[digest])
        if _size(weights) <= self._on_host.maxsize:
            self._on_host[digest] = weights
        return weights

    def _load(self, adapter: Adapter) -> "Weights":
        from actors.adapters.lora import read_weights

        folder, _ = fetch(adapter.source)
        files = AdapterFiles(folder)
        files.check_fit(self._model)
        weights = read_weights(files, self._model.dtype)
        # Compared after reading, so that these weights are certainly the ones in the cache key.
        if files.digest() != adapter.digest:
            raise AdapterError("its files changed during the request, or differ between nodes")
        return weights


def _size(weights: "Weights") -> int:
    return sum(down.nbytes + up.nbytes for down, up in weights.values())
