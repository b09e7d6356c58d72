"""Which checkpoints' images are served, and how a file becomes what their towers read."""

import io
import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import transformers
from numpy.typing import NDArray

from actors.config import UnsupportedModelError
from actors.models.checkpoint import read_json

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_ORIENTATION, _SIDEWAYS = 0x0112, (5, 6, 7, 8)  # in EXIF

Grid = tuple[int, int]  # the rows and columns of an image's tokens
Pixels = NDArray[np.float32]  # with a first axis of *tiles*, each of which is encoded alone


class Family(NamedTuple):
    processor: str  # transformers' class
    tiled: bool = False
    bidirectional: bool = False  # An image's tokens see each other.
    gridded: bool = False  # Its tokens have positions in time, height and width (M-RoPE).


_QWENS = "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"
FAMILIES = {
    "idefics3": Family("Idefics3ImageProcessorPil", tiled=True),
    "smolvlm": Family("SmolVLMImageProcessorPil", tiled=True),
    "gemma3": Family("Gemma3ImageProcessorPil", bidirectional=True),
    **dict.fromkeys(_QWENS, Family("Qwen2VLImageProcessorPil", gridded=True)),
}


def describe_vision(folder: Path, config: Any) -> str:
    """`ModelInfo.vision`, from the checkpoint's whole config. Empty if its images aren't served."""
    own, shared = (
        read_json(path) if (path := folder / name).exists() else {}
        for name in ("preprocessor_config.json", "processor_config.json")
    )
    own = shared.get("image_processor", own)
    if not (own and (family := FAMILIES.get(config.model_type)) and find_spec("PIL")):
        return ""
    try:
        processor = getattr(transformers, family.processor).from_dict(own)
    except (TypeError, ValueError) as error:
        raise UnsupportedModelError(f"the image processor's config is invalid: {error}") from error
    settings = {name: value for name, value in shared.items() if not isinstance(value, dict)}
    settings |= json.loads(processor.to_json_string())
    if family.tiled:
        side = settings["max_image_size"]["longest_edge"] // config.vision_config.patch_size
        settings.setdefault("image_seq_len", side**2 // config.scale_factor**2)
    elif not family.gridded:
        settings.setdefault("image_seq_length", config.mm_tokens_per_image)
        settings["do_pan_and_scan"] = False  # as Gemma's processor has it, unless a call asks
    whole = json.loads(config.to_json_string(use_diff=False))
    whole["image_token_id"] = config.image_token_id
    return json.dumps({"config": _portable(whole), "processor": settings}, sort_keys=True)


def _portable(config: dict[str, Any]) -> dict[str, Any]:
    """Without what differs between nodes, since it enters the fingerprint."""
    return {
        name: _portable(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if not name.startswith("_") and name != "transformers_version"
    }


class ImageProcessor:
    """Any thread may use it."""

    def __init__(self, vision: str) -> None:
        config, self._settings = map(json.loads(vision).get, ("config", "processor"))
        self.family, self.token = FAMILIES[config["model_type"]], int(config["image_token_id"])
        self.deepstack = len(config["vision_config"].get("deepstack_visual_indexes") or ())
        self.width: int = config["text_config"]["hidden_size"] * (1 + self.deepstack)  # of features
        self._processor = getattr(transformers, self.family.processor).from_dict(self._settings)

    def open(self, data: bytes) -> Any:
        """Reads only the header."""
        from PIL import Image, UnidentifiedImageError  # A bare GPU machine has no Pillow.

        try:
            return Image.open(io.BytesIO(data), formats=FORMATS)
        except UnidentifiedImageError:
            raise ValueError(f"it is none of {', '.join(FORMATS)}") from None

    def grid(self, picture: Any) -> Grid | None:
        if not self.family.gridded:
            return None
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        settings, sideways = self._settings, picture.getexif().get(_ORIENTATION) in _SIDEWAYS
        height, width = picture.size if sideways else picture.size[::-1]
        side, size = settings["patch_size"] * settings["merge_size"], settings["size"]
        if settings["do_resize"]:
            least, most = size["shortest_edge"], size["longest_edge"]
            height, width = smart_resize(height, width, side, least, most)
        return height // side, width // side

    def pixels(self, picture: Any) -> Pixels:
        upright = transformers.image_utils.load_image(picture)
        pixels = self._processor(upright, return_tensors="np")["pixel_values"]
        pixels = pixels[0] if self.family.tiled else pixels[None] if self.family.gridded else pixels
        return np.asarray(pixels, np.float32)

    def tile_tokens(self, grid: Grid | None) -> int:
        if grid:
            return grid[0] * grid[1]
        return int(self._settings["image_seq_len" if self.family.tiled else "image_seq_length"])
