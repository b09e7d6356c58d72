"""Builds what a request needs beside its tokens, off the step loop: grammar, adapter, images."""

import contextlib
import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

from actors.adapters.files import AdapterError, AdapterFiles, fetch
from actors.adapters.lora import Weights, read_weights
from actors.config import ModelInfo
from actors.models.images import PromptImage
from actors.protocol import Adapter, EngineError, EngineRequest
from actors.worker.images import ImageError, ImagePreparer
from actors.worker.lanes import Lanes
from actors.worker.masks import Masks

if TYPE_CHECKING:
    from actors.worker.grammar import Grammars

logger = logging.getLogger("ray.serve")

NICENESS = 4  # beyond the step loop's, which on a CPU leaves just that much


class Prepared(NamedTuple):
    masks: Masks | None = None
    digest: str = ""  # of its adapter, as are the weights
    weights: Weights = {}  # noqa: RUF012
    images: Sequence[PromptImage] = ()


class RequestPreprocessor:
    def __init__(self, model: ModelInfo, tokenizer: Callable[[], dict[str, bytes]]) -> None:
        self._model, self._tokenizer = model, tokenizer
        self._on_host = OrderedDict[str, Weights]()  # least recently used first
        self._lock = threading.Lock()  # for changing that
        self._preparing, self._masking = Lanes(NICENESS), Lanes()
        self._images = ImagePreparer(model) if model.vision else None
        self._decoding = Lanes(NICENESS)  # which wait while too many pixels do

    def prepare(
        self, request: EngineRequest, keep: Callable[[Prepared], None], cached: int = 0
    ) -> Future[EngineError | None]:
        """Images among the first `cached` tokens are decoded only if a step comes to need them."""
        known = self._on_host.get(request.adapter.digest) if request.adapter else None
        work = partial(self._prepare, request, known, keep, cached)
        if request.images:
            return self._decoding.submit(request.tenant, work)
        if request.grammar or not known:
            return self._preparing.submit(request.tenant, work)
        (done := Future[EngineError | None]()).set_result(work())
        return done

    def warm_up(self) -> None:
        """Spare the first grammar the reading of the tokenizer, which stops every thread."""
        with contextlib.suppress(BaseException):  # Only requests with a grammar should fail.
            _ = self._grammars

    @cached_property
    def _grammars(self) -> "Grammars":
        from actors.worker.grammar import Grammars  # A bare GPU machine has no llguidance.

        model = self._model
        return Grammars(self._tokenizer()["tokenizer.json"], model.vocab_size, model.eos_ids)

    def _prepare(
        self,
        request: EngineRequest,
        known: Weights | None,
        keep: Callable[[Prepared], None],
        cached: int,
    ) -> EngineError | None:
        adapter, digest, weights, masks = request.adapter, "", known or {}, None
        try:
            if adapter:
                digest, weights = adapter.digest, known or self._load(adapter)
                self._keep(digest, weights)
            if request.grammar:
                matcher = self._grammars.matcher(request.grammar, request.tenant)
                drafts = bool(self._model.settings.speculation)
                masks = Masks(matcher, request.tenant, self._masking, drafts)
            if request.images and not self._images:
                raise ImageError("this model takes no images")
            images = (
                self._images.prepare(request, cached) if self._images and request.images else ()
            )
        except BaseException as error:  # A panic in llguidance is no `Exception`.
            return _failure(request, error, of_adapter=bool(adapter and not digest))
        keep(Prepared(masks, digest, weights, images))
        return None

    def _load(self, adapter: Adapter) -> Weights:
        if not (weights := self._on_host.get(adapter.digest)):
            files = AdapterFiles(fetch(adapter.source)[0])
            files.check_fit(self._model)
            weights = read_weights(files, self._model.settings.activation_dtype)
            # Compared after reading, so that these are certainly the weights in the cache key.
            if files.digest() != adapter.digest:
                raise AdapterError("its files changed during the request, or differ between nodes")
        return weights

    def _keep(self, digest: str, weights: Weights) -> None:
        room = self._model.settings.adapter_cache
        with self._lock:
            if digest in self._on_host:
                self._on_host.move_to_end(digest)
            elif 0 < _size(weights) <= room:
                self._on_host[digest] = weights
                while sum(map(_size, self._on_host.values())) > room:
                    self._on_host.popitem(last=False)


def _failure(request: EngineRequest, error: BaseException, *, of_adapter: bool) -> EngineError:
    if isinstance(error, ValueError):
        text = str(error).encode(errors="replace").decode()  # A path needn't be valid UTF-8.
        if isinstance(error, ImageError):
            return EngineError("request", "image", text)
        return EngineError("request", "adapter" if of_adapter else "grammar", text)
    logger.error("Request %s can't be prepared.", request.id, exc_info=error)
    return EngineError("request", "failed", type(error).__name__)


def _size(weights: Weights) -> int:
    return sum(down.nbytes + up.nbytes for down, up in weights.values())
