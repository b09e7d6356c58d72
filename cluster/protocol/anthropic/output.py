"""A message's content blocks, built up from deltas, and the events that tell of each change."""

from collections.abc import Iterator

from pydantic_core import from_json

from cluster.errors import RequestError
from cluster.protocol.base import Head
from cluster.protocol.results import CompletionDelta, Tally
from cluster.validation import Json

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class MessageWriter:
    """Implements `EventWriter`."""

    def __init__(self, head: Head) -> None:
        self._head, self._tally, self._started = head, Tally(1), False
        self._blocks: list[tuple[Json, list[str]]] = []  # as each began, and its pieces
        self._ending: Json = {"stop_reason": None, "stop_sequence": None}

    def opening(self) -> Iterator[Json]:
        """Nothing, since the first event has the prompt's usage."""
        return iter(())

    def add(self, delta: CompletionDelta) -> Iterator[Json]:
        if not self._started:
            self._started = True
            self._tally.add_prompt(0, delta["prompt_tokens"], delta["cached_tokens"])
            yield {"type": "message_start", "message": self.message()}
        self._tally.add(delta)
        calls = delta.get("tool_calls", [])
        ending = [call for call in calls if "id" not in call]
        for call in ending:
            yield from self._more(call["function"]["arguments"])
        if thought := delta.get("reasoning"):
            yield from self._write({"type": "thinking", "thinking": "", "signature": ""}, thought)
        if delta["text"] or (delta["finish_reason"] and not self._blocks and not calls):
            yield from self._write({"type": "text", "text": ""}, delta["text"])
        for call in calls[len(ending) :]:
            block = {"type": "tool_use", "id": call["id"], "name": call["function"]["name"]}
            yield from self._write(block | {"input": {}}, call["function"]["arguments"])
        if reason := delta["finish_reason"]:
            stop = delta.get("stop_sequence") if reason == "stop" else None
            reason = "stop_sequence" if stop else _STOP_REASONS[reason]
            self._ending = {"stop_reason": reason, "stop_sequence": stop}
            yield from self._close()

    def closing(self, error: RequestError | None = None) -> Iterator[Json]:
        if error:
            yield error_envelope(error.status, error.event())
        else:
            yield {"type": "message_delta", "delta": self._ending, "usage": self._usage()}
            yield {"type": "message_stop"}

    def message(self) -> Json:
        return {
            "id": f"msg_{self._head.id}",
            "type": "message",
            "role": "assistant",
            "model": self._head.model,
            "content": [_whole(block, "".join(pieces)) for block, pieces in self._blocks],
            **self._ending,
            "usage": self._usage(),
        }

    def _usage(self) -> Json:
        tokens = self._tally.tokens
        return {
            "input_tokens": tokens.prompt - tokens.cached,
            "cache_read_input_tokens": tokens.cached,
            "cache_creation_input_tokens": 0,  # Caching has no price of its own.
            "output_tokens": tokens.completion,
        }

    def _write(self, block: Json, text: str) -> Iterator[Json]:
        if not self._blocks or self._blocks[-1][0] != block:
            yield from self._close()
            self._blocks.append((block, []))
            yield self._event("start", content_block=block)
        yield from self._more(text)

    def _more(self, text: str) -> Iterator[Json]:
        block, pieces = self._blocks[-1]
        if text:
            pieces.append(text)
            kind, key = _DELTAS[block["type"]]
            yield self._event("delta", delta={"type": kind, key: text})

    def _close(self) -> Iterator[Json]:
        if self._blocks:
            yield self._event("stop")

    def _event(self, change: str, **fields: object) -> Json:
        return {"type": f"content_block_{change}", "index": len(self._blocks) - 1, **fields}


def _whole(block: Json, text: str) -> Json:
    if block["type"] != "tool_use":
        return block | {block["type"]: text}
    try:  # The limit may have cut the call.
        arguments = from_json(text, allow_partial=True, allow_inf_nan=False)
    except ValueError:
        return block
    return block | {"input": arguments} if isinstance(arguments, dict) else block


def error_envelope(status: int, openais: Json) -> Json:
    error = openais["error"] | {"type": _ERROR_TYPES.get(status, "invalid_request_error")}
    if (
        error["param"] == "thread"
    ):  # On this code, Anthropic's clients send whole histories instead.
        error["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": error}
