"""API keys. Only their hashes are ever stored."""

import re
from hashlib import sha256

KEY_ID_PREFIX = "key-"


def hash_key(key: str) -> str:
    return "sha256:" + sha256(key.encode()).hexdigest()


def hash_configured_key(value: str) -> str:
    """The hash of a key that an operator gave, as it is or already hashed."""
    if value.startswith("sha256:"):
        if not re.fullmatch("sha256:[0-9a-fA-F]{64}", value):
            raise ValueError("sha256: should be followed by 64 hex digits")
        return value.lower()
    if value.startswith("env:"):
        raise ValueError("env:NAME works only in the config")
    if not re.fullmatch("[!-~]{1,1024}", value):
        raise ValueError("a key should be 1 to 1024 ASCII characters, with no spaces")
    return hash_key(value)


def key_id(key_hash: str) -> str:
    """A key's public name, in listings and usage."""
    return KEY_ID_PREFIX + sha256(key_hash.encode()).hexdigest()[:12]
