"""A chat template, which is given each chat in the form that it expects."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import Any

from cluster.errors import RequestError
from cluster.text import history, parts, probing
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
        return self.render_images(messages, tools, values, "")[0]

    def render_images(
        self, messages: Sequence[Json], tools: Sequence[Json], values: Mapping[str, Any], image: str
    ) -> tuple[str, list[int]]:
        """With its images' numbers, in the order that the template got them.

        `image` is written for each, if the template has no way of its own. It is empty if the chat
        has none.
        """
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
            order = parts.image_numbers(messages) if image else []
            if image and self._takes_images:
                messages = [parts.as_lists(message, always=False) for message in messages]
            elif image:
                messages = [parts.as_text(message, image) for message in messages]
            return self._apply(messages, list(map(self._completed, tools)), **values), order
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
    def _takes_images(self) -> bool:
        text = parts.as_lists(probing.USER, always=True)
        shown = self._try([text | {"content": [{"type": "image"}, *text["content"]]}], ())
        return "probed_user" in shown and "'type'" not in shown and shown != self._try([text], ())

    @cached_property
    def _takes_only_lists(self) -> bool:
        """As some multimodal models' do, which drop a message that is a string."""

        def shows(message: Json) -> bool:
            with contextlib.suppress(Exception):
                return "probed_user" in self._tokenizer.apply_chat_template(
                    [message], tokenize=False
                )
            return False

        return not shows(probing.USER) and shows(parts.as_lists(probing.USER, always=True))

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
        if self._takes_only_lists:
            messages = [parts.as_lists(message, always=True) for message in messages]
        apply = self._tokenizer.apply_chat_template
        return str(apply(list(messages), tools=list(tools) or None, tokenize=False, **values))
