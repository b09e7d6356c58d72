"""A block outside the process: a versioned header with its key and a checksum, then its KV."""

import struct
import zlib
from typing import NamedTuple

from cache.keys import BlockHash

_MAGIC, _VERSION = b"WFKV", 1
_FIELDS = struct.Struct("<4sI16s16sIQ")  # magic, version, key, parent, depth, payload's length
_CHECKSUM = struct.Struct("<I")  # CRC-32 of the fields and the payload
HEADER_BYTES = _FIELDS.size + _CHECKSUM.size
BATCH_BYTES = 64 << 20  # of blocks, in one copy or one message


class BadBlockError(ValueError):
    pass


class Header(NamedTuple):
    key: BlockHash
    parent: BlockHash
    depth: int
    length: int


def header_for(key: BlockHash, parent: BlockHash, depth: int, payload: memoryview) -> bytes:
    fields = _FIELDS.pack(_MAGIC, _VERSION, key, parent, depth, payload.nbytes)
    return fields + _CHECKSUM.pack(zlib.crc32(payload, zlib.crc32(fields)))


def seal(key: BlockHash, parent: BlockHash, depth: int, payload: memoryview) -> bytes:
    return b"".join([header_for(key, parent, depth, payload), payload])


def read_header(sealed: bytes | memoryview) -> Header:
    """Checks the format, but not the payload, which needn't be there."""
    if len(sealed) < HEADER_BYTES or sealed[: len(_MAGIC)] != _MAGIC:
        raise BadBlockError("is not a block")
    _, version, *fields = _FIELDS.unpack_from(sealed)
    if version != _VERSION:
        raise BadBlockError(f"has format version {version}, and this release reads {_VERSION}")
    return Header(*fields)


def unseal(sealed: bytes | memoryview, key: BlockHash, length: int) -> memoryview:
    """The payload, if it is whole, `length` bytes long, and the block `key`."""
    header, payload = read_header(sealed), memoryview(sealed)[HEADER_BYTES:]
    if header.key != key:
        raise BadBlockError("is for other tokens, or for another model, dtype or block size")
    (checksum,) = _CHECKSUM.unpack_from(sealed, _FIELDS.size)
    if len(payload) != length or checksum != zlib.crc32(
        payload, zlib.crc32(sealed[: _FIELDS.size])
    ):
        raise BadBlockError("is damaged: its length or checksum is wrong")
    return payload
