"""Block keys. Each one commits to its namespace and to every token up to the block's end."""

from array import array
from collections.abc import Sequence
from hashlib import sha256

import numpy as np

BlockHash = bytes
KEY_BYTES = 16
NO_PARENT = bytes(KEY_BYTES)  # of a first block


def root_key(
    *, fingerprint: str, tenant: str, generation: str, salt: str = "", adapter: str = ""
) -> BlockHash:
    """The start of a chain. Requests share KV only if every one of these is equal."""
    digest = sha256()
    for part in fingerprint, adapter, tenant, generation, salt:
        encoded = part.encode()
        digest.update(len(encoded).to_bytes(8, "little") + encoded)
    return digest.digest()[:KEY_BYTES]


def block_keys(parent: BlockHash, tokens: Sequence[int], block_size: int) -> list[BlockHash]:
    """One key for each full block of `tokens`, which follow the block (or root) `parent`."""
    data, width = np.asarray(tokens, "<u4").tobytes(), 4 * block_size
    keys = []
    for stop in range(width, len(data) + 1, width):
        parent = sha256(parent + data[stop - width : stop]).digest()[:KEY_BYTES]
        keys.append(parent)
    return keys


def key_of(parent: BlockHash, tokens: Sequence[int]) -> BlockHash:
    """For a run of any length, which can then be recognized without being kept."""
    return sha256(parent + array("I", tokens).tobytes()).digest()[:KEY_BYTES]
