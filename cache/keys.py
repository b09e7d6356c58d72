"""Block keys. Each one commits to its namespace and to every token up to the block's end."""

from array import array
from collections.abc import Iterable, Sequence
from hashlib import sha256
from typing import Protocol

import numpy as np

BlockHash = bytes
KEY_BYTES = 16
NO_PARENT = bytes(KEY_BYTES)  # of a first block


class Placed(Protocol):
    """An image. All images have the same tokens, so its digest enters its first token's block."""

    @property
    def start(self) -> int: ...

    @property
    def digest(self) -> bytes: ...


def root_key(
    *, fingerprint: str, tenant: str, generation: str, salt: str = "", adapter: str = ""
) -> BlockHash:
    """The start of a chain. Requests share KV only if every one of these is equal."""
    digest = sha256()
    for part in fingerprint, adapter, tenant, generation, salt:
        encoded = part.encode()
        digest.update(len(encoded).to_bytes(8, "little") + encoded)
    return digest.digest()[:KEY_BYTES]


def block_keys(
    parent: BlockHash,
    tokens: Sequence[int],
    block_size: int,
    images: Iterable[Placed] = (),
    offset: int = 0,
) -> list[BlockHash]:
    """One key for each full block of `tokens`, which follow the block (or root) `parent`.

    `tokens` start at position `offset` of the prompt whose `images` these are.
    """
    data, width = np.asarray(tokens, "<u4").tobytes(), 4 * block_size
    marks: dict[int, bytes] = {}  # by where their block stops in `data`
    for image in images:
        stop = ((image.start - offset) // block_size + 1) * width
        marks[stop] = marks.get(stop, b"") + _mark(image)
    keys = []
    for stop in range(width, len(data) + 1, width):
        block = data[stop - width : stop] + marks.get(stop, b"")
        parent = sha256(parent + block).digest()[:KEY_BYTES]
        keys.append(parent)
    return keys


def key_of(
    parent: BlockHash, tokens: Sequence[int], images: Iterable[Placed] = (), offset: int = 0
) -> BlockHash:
    """For a run of any length, which can then be recognized without being kept."""
    marks = b"".join(_mark(each) for each in images if 0 <= each.start - offset < len(tokens))
    return sha256(parent + array("I", tokens).tobytes() + marks).digest()[:KEY_BYTES]


def _mark(image: Placed) -> bytes:
    return image.start.to_bytes(4, "little") + image.digest
