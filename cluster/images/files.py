"""From an image's URL to its file, of which only the header is read."""

import binascii
import io
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from PIL import ExifTags, Image

from cluster.errors import RequestError
from cluster.images.limits import ImageLimits

FORMATS = "PNG", "JPEG", "WEBP", "GIF"
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_SLICE = 1 << 18  # characters, decoded without letting go of the GIL
_SIDEWAYS = 5, 6, 7, 8  # EXIF orientations
_PNG_NOTES = b"eXIf", b"iTXt", b"tEXt", b"zTXt"  # the chunks that may have one


@dataclass
class ImagePart:
    """Of a message."""

    url: str = field(repr=False)
    param: str = ""  # where it is in the body, if that isn't where it is in the chat
    fetched: bytes | None = field(default=None, repr=False)

    @property
    def is_inline(self) -> bool:
        return self.url[:5].lower() == "data:"


class ImageFile(NamedTuple):
    param: str
    data: bytes
    width: int  # once it is turned upright
    height: int


class Allowance:
    """The bytes that a request's images may still take."""

    def __init__(self, limits: ImageLimits) -> None:
        self._limits, self._left = limits, int(limits.max_total_bytes)

    def take(self, param: str, more: int, so_far: int = 0) -> None:
        limits, self._left = self._limits, self._left - more
        if so_far + more > limits.max_bytes:
            problem = f"the image has over {limits.max_bytes:,} bytes, which is images.max_bytes"
            raise RequestError(problem, param=param)
        if self._left < 0:
            problem = f"the images have over {limits.max_total_bytes:,} bytes together"
            raise RequestError(f"{problem}, which is images.max_total_bytes", param=param)


def read_files(parts: dict[str, ImagePart], limits: ImageLimits) -> list[ImageFile]:
    """`parts` are by their place in the body. Slow: call it on a thread."""
    files, allowance = [], Allowance(limits)
    for param, part in parts.items():
        if (data := part.fetched) is None:
            data = _decoded(part, param, allowance)
        else:
            allowance.take(param, len(data))
        files.append(ImageFile(param, data, *_upright_size(data, param, limits.max_pixels)))
    return files


def _decoded(part: ImagePart, param: str, allowance: Allowance) -> bytes:
    if not part.is_inline:
        problem = "should be a data: URL, since images.allowed_hosts names no host to fetch from"
        raise RequestError(problem, param=param)
    if not (head := _DATA_URL.match(url := part.url)):
        raise RequestError("should be like data:image/png;base64,...", param=param)
    breaks = url.count("\n") + url.count("\r")  # as the base64 command writes them
    allowance.take(param, (len(url) - head.end() - breaks) * 3 // 4 - url[-4:].count("="))
    pieces, rest = [], ""
    try:
        for at in range(head.end(), len(url), _SLICE):
            text = rest + url[at : at + _SLICE].replace("\n", "").replace("\r", "")
            whole = len(text) - len(text) % 4
            pieces.append(binascii.a2b_base64(text[:whole], strict_mode=True))
            rest = text[whole:]
        pieces.append(binascii.a2b_base64(rest + "=" * (-len(rest) % 4), strict_mode=True))
    except ValueError:
        raise RequestError("the image is not valid base64", param=param) from None
    return b"".join(pieces)


def _upright_size(data: bytes, param: str, most_pixels: int) -> tuple[int, int]:
    too_many = f"over {most_pixels:,} pixels, which is images.max_pixels"
    try:
        header = _png_header(data) if data.startswith(b"\x89PNG") else data
        with Image.open(io.BytesIO(header), formats=FORMATS) as image:
            # A PNG's own `getexif` would decode it.
            orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
            width, height = image.size
    except Image.DecompressionBombError:
        raise RequestError(f"the image has {too_many}", param=param) from None
    except Exception:  # Pillow's readers may raise anything, and may quote the file.
        problem = "is not a PNG, JPEG, WebP or GIF image, or its header is damaged"
        raise RequestError(problem, param=param) from None
    if width * height > most_pixels:
        raise RequestError(f"the image is {width} x {height}: {too_many}", param=param)
    return (height, width) if orientation in _SIDEWAYS else (width, height)


def _png_header(data: bytes) -> bytes:
    """With the notes that follow the first frame's pixels moved before them."""
    at, pixels, notes = 8, 0, []
    while (kind := data[at + 4 : at + 8]) and kind != b"IEND" and not (pixels and kind == b"fcTL"):
        stop = at + 12 + int.from_bytes(data[at : at + 4], "big")
        if kind == b"IDAT":
            pixels = pixels or at
        elif pixels and kind in _PNG_NOTES:
            notes.append(data[at:stop])
        at = stop
    return b"".join([data[:pixels], *notes, data[pixels : pixels + 8]])
