"""Text from tokens as they come, never splitting a character or showing part of a stop string."""

from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

_CONTEXT_TOKENS = 8
_MOST_PENDING = 64  # The stream decodes them all again at each token.
_BROKEN = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special: bool = True
    ) -> None:
        self._tokenizer, self._skip = tokenizer, skip_special
        self._pending: list[int] = []
        # The prompt's end decides whether the first word keeps its space. If it ends inside a
        # character, the stream would repeat it, so that much is left out.
        context = list(prompt[-_CONTEXT_TOKENS:])
        while tokenizer.decode(context).endswith(_BROKEN):
            context.pop()
        self._context = context
        self._stream = DecodeStream(ids=context, skip_special_tokens=self._skip)

    def push(self, token: int) -> str:
        """The text that `token` completes, which may be none."""
        self._pending.append(token)
        try:
            text = self._stream.step(self._tokenizer, token)
        except Exception:  # With byte fallback, a stray byte can spoil a character already sent.
            self._stream = DecodeStream(ids=[token], skip_special_tokens=self._skip)
            return self.flush()
        if text is not None:
            self._pending.clear()
        elif len(self._pending) >= _MOST_PENDING:
            self._stream = DecodeStream(ids=self._context, skip_special_tokens=self._skip)
            return self.flush()
        return text or ""

    def flush(self) -> str:
        """What is left: a character that was cut short becomes U+FFFD."""
        pending, self._pending = self._pending, []
        return str(self._tokenizer.decode(pending, skip_special_tokens=self._skip))


class StopStrings:
    def __init__(self, stops: Sequence[str], *, include: bool = False) -> None:
        self.stopped, self.armed = "", True  # the string that was found
        self._stops, self._include = stops, include
        self._held = ""

    def push(self, text: str) -> str:
        """The text that is certain to come before any stop string."""
        text, self._held = self._held + text, ""
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found and self.armed:
            end, start = min(found)  # the first to be completed, however text was split
            self.stopped = text[start:end]
            return text[: end if self._include else start]
        safe = next(
            (i for i in range(len(text)) if any(s[:-1].startswith(text[i:]) for s in self._stops)),
            len(text),
        )
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
