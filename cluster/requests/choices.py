"""One choice of a request: the order that a replica gets, and the pieces that its tokens make."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from hashlib import sha256

from actors.protocol import EngineOutput, EngineRequest, TokenLogprobs
from cluster.protocol.results import CompletionDelta, ToolCallDelta
from cluster.requests.request import GenerationRequest
from cluster.text.logprobs import Logprob, Logprobs
from cluster.text.output import Output, Written
from cluster.text.tool_calls import CallDelta


@dataclass
class Choice:
    call: GenerationRequest
    index: int
    order: EngineRequest
    output: Output
    logprobs: Logprobs | None
    echo: str | None  # the prompt's text, until it has been sent

    def resume(self, earlier: Sequence[CompletionDelta]) -> bool:
        """Catch up with pieces that were made elsewhere. Returns whether there is more to make."""
        own = [delta for delta in earlier if delta["index"] == self.index]
        if own and not own[-1]["finish_reason"]:
            tokens = [token for delta in own for token in delta["token_ids"]]
            self.order, self.echo = replace(self.order, output=tuple(tokens)), None
            self.output.write(tokens, None)
            if self.logprobs:
                self.logprobs.skip(tokens)
        return not own or not own[-1]["finish_reason"]

    def write(self, message: EngineOutput) -> CompletionDelta:
        """`message` has at least one token, and the first message all the prompt's scores."""
        written = Written(finish_reason="length")
        if self.call.generates:
            written = self.output.write(message.tokens, message.finish_reason)
        delta = CompletionDelta(
            index=self.index,
            text=(self.echo or "") + written.text,
            token_ids=written.tokens,
            finish_reason=written.finish_reason,
            prompt_tokens=len(self.order.prompt),
            cached_tokens=message.cached_tokens or 0,
            replica=message.replica,
            service_tier=self.call.service_tier,
        )
        if written.reasoning or written.reasoning_tokens:
            delta["reasoning"] = written.reasoning
            delta["reasoning_tokens"] = written.reasoning_tokens
        if written.calls:
            delta["tool_calls"] = self._calls(written.calls)
        if self.logprobs:
            split = len(message.scores) - len(message.tokens)
            delta["logprobs"] = self._score(message.scores[:split], message.scores[split:], written)
        self.echo = None
        return delta

    def _score(
        self, prompt: Sequence[TokenLogprobs], output: Sequence[TokenLogprobs], written: Written
    ) -> list[Logprob]:
        assert self.logprobs
        entries = []
        if self.echo is not None:
            entries = self.logprobs.of_prompt(self.order.prompt[0], prompt, self.echo)
        kept = output[: len(written.tokens)]
        if self.call.is_chat:  # whose entries are those of the message, which has no end token
            kept = [score for score in kept if score.token not in self.order.stop_ids]
        return entries + self.logprobs.of_output(kept)

    def _calls(self, deltas: Sequence[CallDelta]) -> list[ToolCallDelta]:
        calls: dict[int, ToolCallDelta] = {}
        for number, name, arguments in deltas:
            call = calls.setdefault(number, {"index": number, "function": {"arguments": ""}})
            call["function"]["arguments"] += arguments
            if name is not None:
                unique = sha256(f"{self.order.id} {number}".encode()).hexdigest()[:24]
                call["id"], call["type"] = f"call_{unique}", "function"
                call["function"]["name"] = name
        return list(calls.values())
