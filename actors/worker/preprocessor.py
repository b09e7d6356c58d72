"""Builds what a request needs beside its tokens, off the step loop: its grammar and its adapter."""

import logging
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from actors.adapters.files import AdapterError, AdapterFiles, fetch
from actors.adapters.lora import Weights, read_weights
from actors.config import ModelInfo
from actors.protocol import Adapter, EngineError, EngineRequest

if TYPE_CHECKING:
    from actors.worker.grammar import GrammarMatcher, Grammars

logger = logging.getLogger("ray.serve")


class Prepared(NamedTuple):
    matcher: "GrammarMatcher | None" = None
    digest: str = ""  # of its adapter, as are the weights
    weights: Weights = {}  # noqa: RUF012


class RequestPreprocessor:
    def __init__(self, model: ModelInfo, tokenizer: Callable[[], dict[str, bytes]]) -> None:
        self._model, self._tokenizer = model, tokenizer
        self._on_host = OrderedDict[str, Weights]()  # least recently used first
        # A thread each, so that neither can take the engine's cores or hold up the other.
        self._compiler, self._loader = ThreadPoolExecutor(1), ThreadPoolExecutor(1)

    def prepare(
        self, request: EngineRequest, keep: Callable[[Prepared], None]
    ) -> Future[EngineError | None]:
        digest, done = (
            request.adapter.digest if request.adapter else "",
            Future[EngineError | None](),
        )

        def finish(weights: Future[Weights]) -> None:
            try:
                keep(Prepared(self._matcher(request), digest, weights.result()))
                done.set_result(None)
            except BaseException as error:  # A panic in llguidance is no `Exception`.
                done.set_result(_failure(request, error, of_adapter=error is weights.exception()))

        if not (known := self._on_host.get(digest)) and request.adapter:
            weights = self._loader.submit(self._load, request.adapter)
        else:
            (weights := Future[Weights]()).set_result(known or {})
            self._loader.submit(self._keep, digest, weights.result())
        weights.add_done_callback(
            (lambda done: self._compiler.submit(finish, done)) if request.grammar else finish
        )
        return done

    @cached_property
    def _grammars(self) -> "Grammars":
        from actors.worker.grammar import Grammars  # A bare GPU machine has no llguidance.

        model = self._model
        return Grammars(self._tokenizer()["tokenizer.json"], model.vocab_size, model.eos_ids)

    def _matcher(self, request: EngineRequest) -> "GrammarMatcher | None":
        if not request.grammar:
            return None
        matcher = self._grammars.matcher(request.grammar)
        matcher.follow(request.output)
        return matcher

    def _load(self, adapter: Adapter) -> Weights:
        if not (weights := self._on_host.get(adapter.digest)):
            files = AdapterFiles(fetch(adapter.source)[0])
            files.check_fit(self._model)
            weights = read_weights(files, self._model.settings.dtype)
            # Compared after reading, so that these are certainly the weights in the cache key.
            if files.digest() != adapter.digest:
                raise AdapterError("its files changed during the request, or differ between nodes")
        self._keep(adapter.digest, weights)
        return weights

    def _keep(self, digest: str, weights: Weights) -> None:
        known, room = self._on_host.pop(digest, None), self._model.settings.adapter_cache
        if known or 0 < _size(weights) <= room:
            self._on_host[digest] = weights
        while not known and sum(map(_size, self._on_host.values())) > room:
            self._on_host.popitem(last=False)


def _failure(request: EngineRequest, error: BaseException, *, of_adapter: bool) -> EngineError:
    if isinstance(error, ValueError):
        text = str(error).encode(errors="replace").decode()  # A path needn't be valid UTF-8.
        return EngineError("request", "adapter" if of_adapter else "grammar", text)
    logger.error("Request %s can't be prepared.", request.id, exc_info=error)
    return EngineError("request", "failed", type(error).__name__)


def _size(weights: Weights) -> int:
    return sum(down.nbytes + up.nbytes for down, up in weights.values())
