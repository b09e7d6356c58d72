"""A prompt's token ids, from text or from chat messages."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerFast

from cluster.errors import RequestError


class Tokenizer:
    """Safe to use from several threads."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            for name, content in files.items():
                Path(folder, name).write_bytes(content)
            self._templates = PreTrainedTokenizerFast.from_pretrained(folder)
        self.backend = self._templates.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        self.longest_token = max(map(len, self.backend.get_vocab()))  # in characters

    def encode(self, text: str, *, special_tokens: bool) -> list[int]:
        # Unlike `encode`, the batch form lets go of the GIL.
        (encoding,) = self.backend.encode_batch_fast([text], add_special_tokens=special_tokens)
        return list(encoding.ids)

    def render(self, messages: Sequence[dict[str, Any]]) -> str:
        """The chat as the model expects it. The template writes its own special tokens."""
        if not self._templates.chat_template:
            raise RequestError("this model has no chat template; send a prompt", param="messages")
        try:
            return str(
                self._templates.apply_chat_template(
                    list(messages), tokenize=False, add_generation_prompt=True
                )
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            raise RequestError(f"the chat template refused: {error}", param="messages") from None
