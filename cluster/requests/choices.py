"""One choice of a request: what an engine is asked for, and the deltas that its tokens make."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import cast

from actors.protocol import EngineOutput, EngineRequest, TokenLogprobs
from cluster.errors import RequestError
from cluster.protocol.grammars import build_grammar
from cluster.protocol.messages import Chat
from cluster.protocol.options import Options
from cluster.protocol.results import CompletionDelta, ToolCallDelta
from cluster.requests.request import GenerationRequest
from cluster.text.formats import HERMES
from cluster.text.formats.calls import CallDelta, CallParser
from cluster.text.formats.spelling import MARK, SHORT_ID, CallFormat
from cluster.text.logprobs import Logprob, Logprobs, Packed
from cluster.text.output import Ending, Output, Written
from cluster.text.reasoning import THINK, Stage
from cluster.text.tokenizer import Tokenizer


@dataclass
class Choice:
    request: GenerationRequest
    index: int
    engine_request: EngineRequest
    output: Output
    logprobs: Logprobs | None
    echo: str | None  # the prompt's text, until it has been sent
    short_ids: set[str] | None = None  # those in use, if the model's calls have such ids
    tokens: list[int] = field(default_factory=list)  # so far, on all replicas
    reached: int = 0  # tokens of the prompt, as are the next
    cached: int = 0  # on every replica that has worked on it
    unbilled: int = 0  # tokens that were made here, and that the caller hasn't taken
    prompt_scores: Packed = field(default_factory=Packed)  # until they go with the first token
    task: asyncio.Task[None] | None = None  # that gets its tokens

    def resume(self, earlier: Sequence[CompletionDelta]) -> bool:
        """Catch up with deltas that were made elsewhere. Returns whether there is more to make."""
        own = [delta for delta in earlier if delta["index"] == self.index]
        if own and not own[-1]["finish_reason"]:
            self.tokens = tokens = [token for delta in own for token in delta["token_ids"]]
            self.echo = None
            self._calls(self.output.write(tokens, None).calls)  # for the ids that they use up
            if self.logprobs:
                self.logprobs.skip(tokens)
        return not own or not own[-1]["finish_reason"]

    def count(self, output: EngineOutput) -> None:
        if reached := output.cached_tokens + output.computed_tokens:
            self.cached = min(output.cached_tokens, self.cached if self.reached else reached)
            self.reached = max(self.reached, reached)

    def write(self, new: EngineOutput, replica: str) -> CompletionDelta | None:
        """None until there is a token. The prompt's logprobs are worded as they come."""
        split = len(new.logprobs) - len(new.token_ids)
        if self.logprobs and self.echo is not None:
            first = None if self.prompt_scores.parts else self.engine_request.prompt[0]
            self.prompt_scores += self.logprobs.of_prompt(new.logprobs[:split], self.echo, first)
        if not new.token_ids:
            return None
        written = Written(finish_reason="length")
        if self.request.generates:
            written = self.output.write(new.token_ids, new.finish_reason)
        self.tokens += written.tokens
        self.unbilled += len(written.tokens)
        delta = CompletionDelta(
            index=self.index,
            text=(self.echo or "") + written.text,
            token_ids=written.tokens,
            finish_reason=written.finish_reason,
            prompt_tokens=self.engine_request.encoder_tokens or len(self.engine_request.prompt),
            cached_tokens=self.cached,
            replica=replica,
            service_tier=self.request.service_tier,
        )
        if written.reasoning or written.reasoning_tokens:
            delta["reasoning"] = written.reasoning
            delta["reasoning_tokens"] = written.reasoning_tokens
        if written.stop:
            delta["stop_sequence"] = written.stop
        if written.calls:
            delta["tool_calls"] = self._calls(written.calls)
        if self.logprobs:
            delta["logprobs"] = self._score(new.logprobs[split:], written)
        self.echo = None
        return delta

    def _score(self, output: Sequence[TokenLogprobs], written: Written) -> list[Logprob]:
        assert self.logprobs
        entries, self.prompt_scores = self.prompt_scores, Packed()
        kept = output[: len(written.tokens)]
        if self.request.is_chat:  # whose entries are those of the message, which has no end token
            kept = [score for score in kept if score.token not in self.engine_request.stop_ids]
        if not entries.parts[1:]:
            return [*entries, *self.logprobs.of_output(kept)]
        entries += self.logprobs.of_output(kept)
        return cast(list[Logprob], entries)  # Those of a long prompt stay packed.

    def _calls(self, deltas: Sequence[CallDelta]) -> list[ToolCallDelta]:
        calls: dict[int, ToolCallDelta] = {}
        for number, name, arguments, written in deltas:
            call = calls.setdefault(number, {"index": number, "function": {"arguments": ""}})
            call["function"]["arguments"] += arguments
            if name is not None:
                call["id"], call["type"] = self._call_id(number, written), "function"
                call["function"]["name"] = name
        return list(calls.values())

    def _call_id(self, number: int, written: str) -> str:
        """The model's own, if it is new and well formed: the next prompt then matches the cache."""
        unique = sha256(f"{self.engine_request.id} {number}".encode()).hexdigest()
        if self.short_ids is None:
            return f"call_{unique[:24]}"
        id = (
            written if SHORT_ID.fullmatch(written) and written not in self.short_ids else unique[:9]
        )
        self.short_ids.add(id)
        return id


def new_choice(
    request: GenerationRequest, tokenizer: Tokenizer, text: str, asked: EngineRequest, index: int
) -> Choice:
    """`text` is the prompt's, if it will be echoed or scored."""
    options, thinking = request.options, tokenizer.template.thinking if request.is_chat else THINK
    if (opens := bool(asked.encoder_tokens)) and options.echo:
        problem = "can't go with an encoder-decoder model, whose answer doesn't continue its prompt"
        raise RequestError(problem, param="echo")
    before = [] if opens else asked.prompt
    parser, ids, marks = None, None, list[str]()
    if request.is_chat:
        marks += MARK.findall(thinking.opening + thinking.closing + thinking.restart)
        marks += thinking.others
    if tools := {tool.function.name: tool.function.parameters for tool in options.offered_tools}:
        format = _call_format(tokenizer, options)
        parser = CallParser(format, tools, after_text=not options.is_structured)
        ids = _ids_in(request) if format.short_ids else None
        marks += format.marks
    markers = tokenizer.tokens_of(marks)
    skipped = tokenizer.special_in(options.stop) if options.skip_special_tokens else {}
    skipped |= tokenizer.tokens_of(mark for pair in thinking.wrappers for mark in pair)
    output = Output(
        tokenizer.backend,
        before,
        Ending(
            options.stop, asked.stop_ids, options.min_tokens, options.include_stop_str_in_output
        ),
        _stage(request, tokenizer, before),
        parser,
        markers,
        skip_special=options.skip_special_tokens,
        unseen={id: mark for id, mark in skipped.items() if id not in markers},
        thinking=thinking,
    )
    logprobs = None
    if options.logprobs is not None:
        logprobs = Logprobs(tokenizer, 0 if opens else len(text), opens=opens)
    return Choice(request, index, asked, output, logprobs, text if options.echo else None, ids)


def grammar_for(
    request: GenerationRequest, tokenizer: Tokenizer, prompt: list[int], *, opens: bool = False
) -> str:
    """Empty if the output is free. It may block. One that `opens` a text follows no prompt."""
    options, stage = request.options, _stage(request, tokenizer, [] if opens else prompt)
    if stage is Stage.THINKING and options.reasoning_effort == "none":
        raise RequestError("this chat template always thinks", param="reasoning_effort")
    if stage is Stage.UNDECIDED and not tokenizer.template.thinks:
        stage = Stage.ANSWERING  # Only a model that is known to think may put off its grammar.
    format = _call_format(tokenizer, options)
    marks = tokenizer.template.thinking if request.is_chat else THINK
    grammar = build_grammar(request.tenant.name, options, format, stage, tokenizer.added, marks)
    return _from_the_start(grammar, tokenizer, options) if grammar and opens else grammar


def _from_the_start(grammar: str, tokenizer: Tokenizer, options: Options) -> str:
    """SentencePiece starts a text with a space, which decoding drops. T5's has no braces."""
    brace = tokenizer.encode("{", special_tokens=False)
    is_json = options.schema_of_answer is not None or options.offered_tools
    if is_json and "{" not in tokenizer.decode(brace):
        raise RequestError("this model can't write JSON, since its vocabulary has no braces")
    if tokenizer.bytes_of(brace[0]).startswith(b" ") and tokenizer.decode(brace)[:1] != " ":
        return f'start: " " answer\nanswer: %lark {{\n{grammar}\n}}'
    return grammar


def _stage(request: GenerationRequest, tokenizer: Tokenizer, prompt: list[int]) -> Stage:
    if not request.is_chat:
        return Stage.ANSWERING
    return Stage.after(tokenizer.decode(prompt[-32:]), tokenizer.template.thinking)


def _ids_in(request: GenerationRequest) -> set[str]:
    messages = (
        m for prompt in request.prompts if isinstance(prompt, Chat) for m in prompt.messages
    )
    return {call.id or "" for message in messages for call in message.tool_calls or ()}


def _call_format(tokenizer: Tokenizer, options: Options) -> CallFormat:
    format = tokenizer.template.call_format if options.offered_tools else HERMES
    if not format and options.tool_choice.mode != "required":
        problem = "this chat template's format of calls is unknown, so only required and named ones"
        raise RequestError(f"{problem} work; configure tool_format", param="tool_choice")
    return format or HERMES
