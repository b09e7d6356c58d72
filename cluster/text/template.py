"""A chat template, and what can be learnt about its model by trying it."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from cluster.errors import RequestError
from cluster.text.reasoning import THINK_END
from cluster.text.tool_calls import HERMES, LLAMA, CallFormat
from cluster.validation import Json

_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "-"}}}
_TOOL = {"name": "probed_tool", "description": "-", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _TOOL}]
_QUESTION = {"role": "user", "content": "?"}
_CALL = {
    "id": "123456789",
    "type": "function",
    "function": {"name": "probed_call", "arguments": {}},
}
_ANSWER = {"role": "assistant", "content": "", "tool_calls": [_CALL]}


class ChatTemplate:
    def __init__(self, tokenizer: Any, tool_format: str = "auto") -> None:
        self._tokenizer, self._tool_format = tokenizer, tool_format

    def render(
        self, messages: Sequence[Json], tools: Sequence[Json] = (), values: Mapping[str, Any] = {}
    ) -> str:
        """The chat as the model expects it. The template writes its own special tokens."""
        if not self._tokenizer.chat_template:
            problem = "this model has no chat template; send a prompt, or configure chat_template"
            raise RequestError(problem, param="messages")
        if tools and not self._shows_tools:
            problem = "the chat template leaves them out; configure a chat_template that has them"
            raise RequestError(problem, param="tools")
        try:
            return self._apply(messages, tools, **values)
        except Exception as error:  # A template is a program, and may fail in any way.
            raise RequestError(f"the chat template refused: {error}", param="messages") from None

    @cached_property
    def thinks(self) -> bool:
        return THINK_END in str(self._tokenizer.chat_template)

    @cached_property
    def call_format(self) -> CallFormat | None:
        """How the template writes calls; None if in some way that we can't parse."""
        written = self._try([_QUESTION, _ANSWER])
        if re.search(r'"probed_call",\s*"parameters"', written):
            return LLAMA
        hermes = re.search(r'<tool_call>\s*\{[^<]*"probed_call"', written)
        return HERMES if hermes or "probed_call" not in written else None

    @cached_property
    def _shows_tools(self) -> bool:
        return "probed_tool" in self._try([_QUESTION])

    def _try(self, messages: Sequence[Json]) -> str:
        with contextlib.suppress(Exception):
            return self._apply(messages, _TOOLS)
        return ""

    def _apply(self, messages: Sequence[Json], tools: Sequence[Json], **values: Any) -> str:
        values = {"add_generation_prompt": True, **values}
        apply = self._tokenizer.apply_chat_template
        return str(apply(list(messages), tools=list(tools) or None, tokenize=False, **values))
