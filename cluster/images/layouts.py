"""The tokens that each family's processor puts in an image's place, worked out from its size."""

import json
import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

from cluster.validation import Json

# In a message, these are text even where other control tokens aren't.
IMAGE_TOKENS = "<image>", "<start_of_image>", "<image_soft_token>", "<|image_pad|>"
NameOf = Callable[[int], str]


class Spelled(NamedTuple):
    text: str  # has the image token once for each run of it
    runs: int
    run_length: int


class Layout(Protocol):
    token: int  # that takes an embedding
    placeholder: str  # that a chat template writes for an image
    written: str  # all that it writes
    bidirectional: bool  # whether an image's tokens see those after them

    def spell(self, width: int, height: int) -> Spelled:
        """What replaces the placeholder. Raises `ValueError` for a shape that can't be taken."""


class Tiles:
    """Idefics3 and SmolVLM: rows of square tiles, and then the whole image as one more."""

    bidirectional = False
    _LONGEST = 4096

    def __init__(self, config: Json, processor: Json, name_of: NameOf) -> None:
        self.token, self._settings = int(config["image_token_id"]), processor
        self.placeholder = self.written = name_of(self.token)

    def spell(self, width: int, height: int) -> Spelled:
        edge, (columns, rows) = "<fake_token_around_image>", self._grid(width, height)
        text, tiles = f"{edge}<global-img>{self.placeholder}{edge}", 0
        if rows * columns > 1:
            lines = (
                "".join(
                    f"{edge}<row_{r + 1}_col_{c + 1}>{self.placeholder}" for c in range(columns)
                )
                for r in range(rows)
            )
            text, tiles = "\n".join([*lines, "", text]), rows * columns
        return Spelled(text, tiles + 1, self._settings["image_seq_len"])

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """Each step rounds as the processor does, since a pixel more may be a row of tiles more."""
        settings, size = self._settings, self._settings["size"]
        if not settings["do_image_splitting"]:
            return 1, 1
        if settings["do_resize"] and (longest := size.get("longest_edge")):
            width, height = _scaled(width, height, longest, multiple=2)
            if longest > self._LONGEST:
                width, height = _scaled(width, height, self._LONGEST)
        elif settings["do_resize"]:
            width, height = size["width"], size["height"]
        tile = settings["max_image_size"]["longest_edge"]
        width, height = _scaled(width, height, _up(max(width, height), tile), multiple=tile)
        return -(-width // tile), -(-height // tile)


class Square:
    """Gemma 3: every image has as many tokens."""

    bidirectional = True

    def __init__(self, config: Json, processor: Json, name_of: NameOf) -> None:
        self.token = int(config.get("image_token_index") or config["image_token_id"])
        self.placeholder = self.written = name_of(config["boi_token_index"])
        text = self.placeholder + name_of(self.token) + name_of(config["eoi_token_index"])
        self._spelled = Spelled(f"\n\n{text}\n\n", 1, processor["image_seq_length"])

    def spell(self, width: int, height: int) -> Spelled:
        return self._spelled


class Patches:
    """Qwen: a token for each square of patches, at about the image's own size."""

    bidirectional = False
    _THINNEST = 200

    def __init__(self, config: Json, processor: Json, name_of: NameOf) -> None:
        self.token, self._settings = int(config["image_token_id"]), processor
        self.placeholder = name_of(self.token)
        self.written = f"<|vision_start|>{self.placeholder}<|vision_end|>"

    def spell(self, width: int, height: int) -> Spelled:
        settings, sides, area = self._settings, (width, height), width * height
        step, size = settings["patch_size"] * settings["merge_size"], settings["size"]
        if max(sides) > self._THINNEST * min(sides):
            raise ValueError(
                f"this model takes no image over {self._THINNEST} times as long as wide"
            )
        tokens = math.prod(round(side / step) for side in sides)
        if not settings["do_resize"]:
            if width % step or height % step:
                raise ValueError(f"this model takes only sides that are multiples of {step}")
        elif tokens * step**2 > size["longest_edge"]:
            shrink = math.sqrt(area / size["longest_edge"])
            tokens = math.prod(max(1, math.floor(side / shrink / step)) for side in sides)
        elif tokens * step**2 < size["shortest_edge"]:
            grow = math.sqrt(size["shortest_edge"] / area)
            tokens = math.prod(math.ceil(side * grow / step) for side in sides)
        return Spelled(self.placeholder, 1, tokens)


_LAYOUTS: dict[str, Callable[[Json, Json, NameOf], Layout]] = {
    "Idefics3": Tiles,
    "SmolVLM": Tiles,
    "Gemma3": Square,
    "Qwen2VL": Patches,
}


def layout_of(vision: str, name_of: NameOf) -> Layout | None:
    """From `ModelInfo.vision`. None if the model takes no images."""
    if not vision:
        return None
    described = json.loads(vision)
    family = described["processor"]["image_processor_type"].partition("ImageProcessor")[0]
    make = _LAYOUTS.get(family)
    return make(described["config"], described["processor"], name_of) if make else None


def _scaled(width: int, height: int, longest: int, multiple: int = 1) -> tuple[int, int]:
    """The shorter side is rounded down, and then up to a `multiple`."""
    ratio = width / height
    if width >= height:
        return longest, max(1, _up(int(longest / ratio), multiple))
    return max(1, _up(int(longest * ratio), multiple)), longest


def _up(length: int, multiple: int) -> int:
    return length + -length % multiple
