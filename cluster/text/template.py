"""A chat template, which is given each chat in the form that it expects."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import Any

from cluster.errors import RequestError
from cluster.text import history, probing
from cluster.text.formats import FORMATS, HERMES
from cluster.text.formats.harmony import CHANNELS, HARMONY
from cluster.text.formats.spelling import CallFormat
from cluster.text.reasoning import THINK, THINKING, Thinking
from cluster.validation import Json

_TOOLS = [{"type": "function", "function": probing.FUNCTION}]
_EFFORTS = "minimal", "low", "medium", "high", "xhigh", "max"


class ChatTemplate:
    def __init__(self, tokenizer: Any, tool_format: str = "auto") -> None:
        self._tokenizer, self._tool_format = tokenizer, tool_format
        self._source = str(tokenizer.chat_template)
        self._rewrites, self._effort = cache(self._find_rewrites), cache(self._nearest_effort)

    def render(
        self, messages: Sequence[Json], tools: Sequence[Json] = (), values: Mapping[str, Any] = {}
    ) -> str:
        """The chat as the model expects it. The template writes its own special tokens."""
        if not self._tokenizer.chat_template:
            problem = "this model has no chat template; send a prompt, or configure chat_template"
            raise RequestError(problem, param="messages")
        messages, values = list(messages), dict(values)
        if tools and not self._shows_tools:
            if not self.call_format:
                problem = "the chat template leaves them out; configure a chat_template that has"
                raise RequestError(f"{problem} them, or a tool_format", param="tools")
            messages, tools = history.with_tools(messages, list(tools), self.call_format), ()
        if values.get("reasoning_effort") in _EFFORTS:
            values |= self._effort(values.pop("reasoning_effort"))
        try:
            messages = probing.rewritten(messages, self._rewrites(bool(tools)))
            return self._apply(messages, list(map(self._completed, tools)), **values)
        except Exception as error:  # A template is a program, and may fail in any way.
            raise RequestError(f"the chat template refused: {error}", param="messages") from None

    @cached_property
    def thinking(self) -> Thinking:
        if self.call_format is HARMONY:
            return CHANNELS
        return next((marks for marks in THINKING if marks.closing in self._source), THINK)

    @cached_property
    def thinks(self) -> bool:
        return self.thinking is CHANNELS or self.thinking.closing in self._source

    @cached_property
    def call_format(self) -> CallFormat | None:
        """How the model writes calls; None if we can't tell, or can't parse them."""
        return FORMATS.get(self._tool_format) or probing.call_format_of(self._try, self._source)

    @cached_property
    def _shows_tools(self) -> bool:
        return "probed_tool" in self._try([probing.USER])

    @cached_property
    def _completions(self) -> list[Callable[[Json], Json]]:
        return probing.completions_for(
            lambda function: self._try([probing.USER], [_TOOLS[0] | {"function": function}])
        )

    def _completed(self, tool: Json) -> Json:
        for complete in self._completions:
            tool = tool | {"function": complete(tool["function"])}
        return tool

    def _find_rewrites(self, has_tools: bool) -> list[history.Rewrite]:
        """A model may have one template for chats with tools, and another for those without."""
        render = partial(self._try, tools=_TOOLS * has_tools)
        return probing.rewrites_for(render, self.call_format or HERMES)

    def _nearest_effort(self, asked: str) -> Json:
        """The variable, with the nearest value that the template takes, if it takes any."""
        place = _EFFORTS.index(asked) + 0.1  # Of two as near, the greater.
        for effort in sorted(_EFFORTS, key=lambda each: abs(_EFFORTS.index(each) - place)):
            if self._try([probing.USER], (), reasoning_effort=effort):
                return {"reasoning_effort": effort}
        return {}

    def _try(self, messages: Sequence[Json], tools: Sequence[Json] = _TOOLS, **values: Any) -> str:
        with contextlib.suppress(Exception):
            return self._apply(messages, tools, **values)
        return ""

    def _apply(self, messages: Sequence[Json], tools: Sequence[Json], **values: Any) -> str:
        values = {"add_generation_prompt": True, **values}
        apply = self._tokenizer.apply_chat_template
        return str(apply(list(messages), tools=list(tools) or None, tokenize=False, **values))
