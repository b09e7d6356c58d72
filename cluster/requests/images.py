"""Puts a chat's images into its prompt."""

from array import array
from collections.abc import Iterable, Sequence
from hashlib import sha256

import numpy as np

from actors.protocol import Image
from cluster import offload
from cluster.errors import RequestError
from cluster.images.fetching import fetch_all
from cluster.images.files import ImageFile, ImagePart, read_files
from cluster.images.layouts import Layout, Spelled
from cluster.protocol.messages import Chat, Prompt
from cluster.text.tokenizer import ServedModel


async def fetch_images(tenant: str, prompts: Sequence[Prompt], model: ServedModel) -> None:
    """Those that aren't in the request itself. It comes before `ChatImages`."""

    def remote() -> list[tuple[str, ImagePart]]:
        parts = (e for p in prompts if isinstance(p, Chat) for e in p.images().items())
        found = [(at, part) for at, part in parts if not part.is_inline and part.fetched is None]
        _check_count([param for param, _ in found], model)
        return found

    if model.fetches_images:
        large = offload.is_large(prompts)
        if parts := await offload.in_thread(tenant, remote, large=large):
            await fetch_all(parts, model.image_limits)


class ChatImages:
    """A chat is tokenized with one token for each run of image tokens, which is then repeated.

    So its text, and what is remembered of its turns, is short and says nothing of any image.
    """

    def __init__(self, parts: dict[str, ImagePart], model: ServedModel) -> None:
        """Slow: call it on a thread."""
        if not model.layout:
            raise RequestError("is an image, and this model takes none", param=next(iter(parts)))
        _check_count(list(parts), model)
        self.layout: Layout = model.layout
        files = read_files(parts, model.image_limits)
        self._images = [(file, self._spelled(file)) for file in files]

    def spell(self, rendered: str, order: Iterable[int]) -> str:
        """The template was given the images in that `order`."""
        count, self._images = len(self._images), [self._images[number] for number in order]
        first, *rest = rendered.split(self.layout.placeholder)
        if not len(rest) == len(self._images) == count:
            problem = f"the chat template has places for {len(rest)} of the {count} images"
            raise RequestError(problem, param="messages")
        texts = (spelled.text for _, spelled in self._images)
        return first + "".join(map(str.__add__, texts, rest))

    def place(self, tokens: Sequence[int], keep: int | None) -> tuple["array[int]", list[Image]]:
        """The last `keep` tokens of the whole prompt, and the images among them."""
        short = np.asarray(tokens, np.uint32)
        lengths = [spelled.run_length for _, spelled in self._images for _ in range(spelled.runs)]
        if len(places := np.flatnonzero(short == self.layout.token)) != len(lengths):
            raise RequestError("have image tokens that belong to no image", param="messages")
        repeats = np.ones(len(short), np.int64)
        repeats[places] = lengths
        whole = np.repeat(short, repeats)
        cut = max(0, len(whole) - keep) if keep else 0
        stops, images = (repeats.cumsum()[places] - cut).tolist(), []
        for file, spelled in self._images:
            own, stops = stops[: spelled.runs], stops[spelled.runs :]
            start, stop = own[0] - spelled.run_length, own[-1]
            if cut and start <= 0 < stop:  # At 0, it would lose the token that opens it.
                problem = f"would cut the image at {file.param}"
                raise RequestError(problem, param="truncate_prompt_tokens")
            if stop > 0:
                images.append(Image(start, stop, sha256(file.data).digest(), file.data))
        return array("I", whole[cut:].tobytes()), images

    def _spelled(self, file: ImageFile) -> Spelled:
        try:
            return self.layout.spell(file.width, file.height)
        except ValueError as error:
            raise RequestError(str(error), param=file.param) from None


def _check_count(params: Sequence[str], model: ServedModel) -> None:
    if len(params) > (most := model.image_limits.max_count):
        problem = f"a request may have {most} images, which is images.max_count"
        raise RequestError(problem, param=params[most])
