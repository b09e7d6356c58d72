"""Between text and token ids."""

import math
import re
import tempfile
from array import array
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from tokenizers.models import BPE

from actors.config import EngineSettings, ModelInfo
from cluster.errors import RequestError
from cluster.images.layouts import IMAGE_TOKENS, Layout, layout_of
from cluster.images.limits import ImageLimits
from cluster.text.literal import Literals
from cluster.text.parts import unmarked
from cluster.text.reasoning import THINK
from cluster.text.template import ChatTemplate
from cluster.text.turns import Turns
from cluster.text.windows import WINDOW, encode_heads, in_groups, text_by_window
from cluster.validation import Json

# In each thread that encodes. The library's 10,000 take 3 MB a thread, and are hardly quicker.
_CACHED_WORDS = 2000


def tokenizer_class() -> Any:
    """Imported late, as it takes a second that only a gateway has to spend."""
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast


class Tokenizer:
    """Safe to use from several threads."""

    def __init__(
        self,
        files: Mapping[str, bytes],
        chat_template: str | None = None,
        *,
        tool_format: str = "auto",
        control_tokens_in_messages: bool = False,
    ) -> None:
        with tempfile.TemporaryDirectory() as folder:
            for name, content in files.items():
                Path(folder, name).parent.mkdir(exist_ok=True)
                Path(folder, name).write_bytes(content)
            loaded = tokenizer_class().from_pretrained(folder)
        loaded.chat_template = chat_template or loaded.chat_template
        self.template = ChatTemplate(loaded, tool_format)
        self.backend = loaded.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        if isinstance(self.backend.model, BPE):
            self.backend.model._resize_cache(_CACHED_WORDS)
        self.longest_token = max(map(len, self.backend.get_vocab()))  # in characters
        added = self.backend.get_added_tokens_decoder()
        self.added: dict[str, int] = {token.content: id for id, token in added.items()}
        self._special = {id: token.content for id, token in added.items() if token.special}
        control = () if control_tokens_in_messages else {*self._special, *self._role_marks()}
        self._literals = Literals(self.backend, {*control, *self.tokens_of(IMAGE_TOKENS)})
        self.turns = Turns(self.backend, self._literals.encode)
        self.protect = self._literals.protect
        self.bytes_of, self.name_of = cache(self._bytes_of), cache(self.backend.id_to_token)
        letter = self.backend.encode("a")
        own = [at for at, sequence in enumerate(letter.sequence_ids) if sequence is not None] or [0]
        self.around_text = array("I", letter.ids[: own[0]]), array("I", letter.ids[own[-1] + 1 :])
        self._letter = letter.ids[own[0] : own[-1] + 1]

    def render(self, messages: list[Json], tools: list[Json], values: Json) -> str:
        """A text for `encode`, in which only the template's control tokens count as such."""
        return self.render_images(messages, tools, values, "")[0]

    def render_images(
        self, messages: list[Json], tools: list[Json], values: Json, image: str
    ) -> tuple[str, list[int]]:
        """As `render`, and as `ChatTemplate.render_images`."""
        protect = self.protect
        own = {name: value for name, value in values.items() if name.endswith("_token")}
        chat = protect(messages), protect(tools), protect(values) | own
        try:
            return self.template.render_images(*chat, image)
        except RequestError as error:  # It may quote the chat, whose placeholders are secret.
            problem = unmarked(self._literals.restore(error.args[0]))
            raise RequestError(problem, param=error.param) from None

    def tokens_of(self, marks: Iterable[str]) -> dict[int, str]:
        """Those of `marks` that are tokens of their own, by id."""
        return {self.added[mark]: mark for mark in marks if mark in self.added}

    @cached_property
    def end_ids(self) -> Collection[int]:
        """With these the model waits for its calls' results. Its config may not list them."""
        format = self.template.call_format
        return self.tokens_of(format.ends if format else ()).keys()

    def special_in(self, texts: Sequence[str]) -> dict[int, str]:
        joined = "\n".join(texts)
        return {id: name for id, name in self._special.items() if name in joined} if texts else {}

    def encode(self, text: str, *, special_tokens: bool, most: float = math.inf) -> "array[int]":
        """May raise `TooManyTokensError` rather than go far past `most`."""
        (tokens,) = self._literals.encode([text], most)
        if special_tokens:
            tokens[:0], closing = self.around_text
            tokens.extend(closing)
        return tokens

    def heads(self, texts: Iterable[str], most: int) -> "Iterator[array[int]]":
        """Each one's tokens, without special ones. A long one's stop somewhere past `most`."""
        for group in in_groups(texts):
            yield from self._literals.encode(group, most, encode_heads)

    @cached_property
    def around_pair(self) -> "tuple[array[int], array[int], array[int], int | None]":
        """The special tokens before, between and after two texts.

        Also how far after the first text the second token type starts, if there is one.
        """
        pair = self.backend.encode("a", "a")
        ids, owners, length = array("I", pair.ids), pair.sequence_ids, len(self._letter)
        stop, second = owners.index(0) + length, owners.index(1)
        typed_from = pair.type_ids.index(1) - stop if 1 in pair.type_ids else None
        return ids[: stop - length], ids[stop:second], ids[second + length :], typed_from

    def decode(self, tokens: Sequence[int]) -> str:
        if len(tokens) > WINDOW:
            return "".join(text_by_window(self.backend, tokens))
        return str(self.backend.decode(tokens, skip_special_tokens=False))

    def _role_marks(self) -> set[int]:
        """Some tokenizers, such as DeepSeek's, don't call the tokens between turns special."""
        roles = "user", "assistant", "user"
        try:
            chat = self.template.render([{"role": role, "content": ""} for role in roles])
        except RequestError:
            return set()
        marks = (name for name in self.added if name in chat and re.fullmatch(r"[<\[]\S+", name))
        return {self.added[name] for name in marks if name not in THINK[:2]}

    def _bytes_of(self, token: int) -> bytes:
        """What a token adds in the middle of a text, which may be part of a character."""
        text = self.decode([*self._letter, token]).removeprefix(self.decode(self._letter))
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
    image_limits: ImageLimits = field(default_factory=ImageLimits)

    @cached_property
    def layout(self) -> Layout | None:
        """Of its images, if it takes any."""
        return layout_of(self.info.vision, self.tokenizer.name_of)

    @property
    def fetches_images(self) -> bool:
        return bool(self.image_limits.allowed_hosts and self.layout)

    @property
    def settings(self) -> EngineSettings:
        return self.info.settings
