"""Decodes a request's images off the step loop, unless their KV or their features are at hand."""

import threading
import weakref
from collections import Counter, OrderedDict
from functools import partial

import numpy as np
import torch

from actors.config import ModelInfo
from actors.models.images import Features, PromptImage
from actors.models.pixels import ImageProcessor, Pixels
from actors.protocol import EngineRequest, Image

FEATURE_BYTES = 256 << 20  # kept on the host for images that no request has any more
WAITING_BYTES = 128 << 20  # of pixels that a tenant's waiting requests hold before the next waits

_Key = tuple[bytes, bytes]  # The chain's root, so that what shares no KV shares nothing here.


class ImageError(ValueError):
    pass


class ImagePreparer:
    """Call it on a thread of the request's tenant, which it may keep waiting."""

    def __init__(self, model: ModelInfo) -> None:
        self._processor, self._block_size = ImageProcessor(model.vision), model.settings.block_size
        self._token_bytes = (
            self._processor.width * getattr(torch, model.settings.activation_dtype).itemsize
        )
        self._features = weakref.WeakValueDictionary[_Key, Features]()
        self._pixels = weakref.WeakValueDictionary[_Key, Pixels]()
        self._recent, self._recent_tokens = OrderedDict[_Key, Features](), 0
        self._waiting, self._changed = Counter[str](), threading.Condition()

    def prepare(self, request: EngineRequest, cached: int) -> list[PromptImage]:
        """`cached` is how many of the prompt's tokens will probably not be computed."""
        if request.peer and request.peer.prefilled:
            cached = max(cached, request.peer.blocks * self._block_size)
        with self._changed:
            self._changed.wait_for(lambda: self._waiting[request.tenant] < WAITING_BYTES)
        images = []
        for number, image in enumerate(request.images):
            try:
                images.append(self._image(request, image, cached))
            except MemoryError:
                raise
            except Exception as error:  # Pillow's decoders share no narrower base.
                for each in images:
                    if each.started:
                        each.started()
                raise ImageError(f"image {number}: {error}") from None
        return images

    def _image(self, request: EngineRequest, image: Image, cached: int) -> PromptImage:
        processor, key, picture = self._processor, (request.root, image.digest), None
        span = np.array(request.prompt[image.start : image.stop], np.int64)
        places = image.start + np.flatnonzero(span == processor.token)
        if not len(places):
            raise ValueError("the prompt has no tokens for it")
        if not (features := self._features.get(key)):
            grid = processor.grid(picture := processor.open(image.data))
            features = Features(grid, len(places), processor.tile_tokens(grid))
        placed = PromptImage(places, features, decode=partial(self._decode, image.data))
        tokens, needed = features.tokens, placed.among(cached, image.stop)
        if features.missing(needed) and (pixels := self._pixels.get(key)) is not None:
            placed.pixels = pixels
        elif features.missing(needed):
            placed.pixels = pixels = processor.pixels(picture or processor.open(image.data))
            tokens = len(pixels) * features.tile_tokens
        if tokens != len(places):
            raise ValueError(f"it has {tokens} tokens, and the prompt has {len(places)} for it")
        with self._changed:
            self._features[key] = features
            if needed or features.tiles:
                self._keep(key, features)
            if placed.pixels is not None:
                self._pixels[key] = placed.pixels
                self._hold(request.tenant, size := placed.pixels.nbytes)
                # It runs once: at the request's first step, or else when the request is dropped.
                placed.started = weakref.finalize(placed, self._hold, request.tenant, -size)
        return placed

    def _decode(self, data: bytes) -> Pixels:
        return self._processor.pixels(self._processor.open(data))

    def _keep(self, key: _Key, features: Features) -> None:
        room = FEATURE_BYTES // self._token_bytes
        if key in self._recent:
            self._recent.move_to_end(key)
        elif features.tokens <= room:
            self._recent[key] = features
            self._recent_tokens += features.tokens
            while self._recent_tokens > room:
                self._recent_tokens -= self._recent.popitem(last=False)[1].tokens

    def _hold(self, tenant: str, size: int) -> None:
        with self._changed:
            self._waiting[tenant] += size
            if not self._waiting[tenant]:
                del self._waiting[tenant]
            self._changed.notify_all()
