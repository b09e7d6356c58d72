"""Between text and token ids."""

import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from tokenizers.models import BPE

from actors.config import EngineSettings, ModelInfo
from cluster.text.template import ChatTemplate
from cluster.text.turns import Turns

# In each thread that encodes. The library's 10,000 take 3 MB a thread, and are hardly quicker.
_CACHED_WORDS = 2000


def tokenizer_class() -> Any:
    """Imported late, as it takes a second that only a gateway has to spend."""
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast


class Tokenizer:
    """Safe to use from several threads."""

    def __init__(self, files: Mapping[str, bytes], chat_template: str | None = None) -> None:
        with tempfile.TemporaryDirectory() as folder:
            for name, content in files.items():
                Path(folder, name).parent.mkdir(exist_ok=True)
                Path(folder, name).write_bytes(content)
            loaded = tokenizer_class().from_pretrained(folder)
        loaded.chat_template = chat_template or loaded.chat_template
        self.template = ChatTemplate(loaded)
        self.backend = loaded.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        if isinstance(self.backend.model, BPE):
            self.backend.model._resize_cache(_CACHED_WORDS)
        self.turns = Turns(self.backend)
        self.longest_token = max(map(len, self.backend.get_vocab()))  # in characters
        added = self.backend.get_added_tokens_decoder()
        self.added: dict[str, int] = {token.content: id for id, token in added.items()}
        self.bytes_of = cache(self._bytes_of)

    def encode(self, text: str, *, special_tokens: bool) -> list[int]:
        # Unlike `encode`, the batch form lets go of the GIL.
        (encoding,) = self.backend.encode_batch_fast([text], add_special_tokens=special_tokens)
        return list(encoding.ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.backend.decode(tokens, skip_special_tokens=False))

    def _bytes_of(self, token: int) -> bytes:
        """What a token adds in the middle of a text, which may be part of a character."""
        first = self.encode("a", special_tokens=False)
        text = self.decode([*first, token]).removeprefix(self.decode(first))
        if "\N{REPLACEMENT CHARACTER}" not in text:
            return text.encode()
        piece = self.backend.id_to_token(token)
        if fallback := re.fullmatch("<0x(..)>", piece):
            return bytes.fromhex(fallback[1])
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
        return bytes(map(byte_of.__getitem__, piece)) if {*piece} <= {*byte_of} else text.encode()


@dataclass(frozen=True)
class ServedModel:
    info: ModelInfo
    tokenizer: Tokenizer

    @property
    def settings(self) -> EngineSettings:
        return self.info.settings
