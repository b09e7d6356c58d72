"""A response's output items, built up from deltas, and the events that tell of each change."""

from collections.abc import Iterator
from copy import deepcopy

from cluster.protocol.completions import chat_logprobs
from cluster.protocol.responses.input import Namespaced
from cluster.protocol.results import CompletionDelta
from cluster.validation import Json

_PARTS = {"message": "output_text", "reasoning": "reasoning_text"}
_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc"}


class Items:
    def __init__(self, id: str, namespaced: Namespaced) -> None:
        self.output: list[Json] = []
        self._id, self._namespaced = id, namespaced
        self._open: Json | None = None
        self._logprobs: list[Json] = []  # of tokens whose text is still held back

    def add(self, delta: CompletionDelta) -> Iterator[Json]:
        self._logprobs += chat_logprobs(delta)
        calls = delta.get("tool_calls", [])
        ending = [call for call in calls if "id" not in call]
        for call in ending:
            yield self._arguments(call["function"]["arguments"])
        if thought := delta.get("reasoning"):
            yield from self._write("reasoning", thought, {})
        if delta["text"] or (delta["finish_reason"] and not self.output and not calls):
            yield from self._write("message", delta["text"], {"logprobs": self._logprobs})
            self._logprobs = []
        for call in calls[len(ending) :]:
            fields = {"call_id": call["id"], "name": call["function"]["name"], "arguments": ""}
            if fields["name"] in self._namespaced:
                fields["namespace"], fields["name"] = self._namespaced[fields["name"]]
            yield from self._begin("function_call", fields)
            yield self._arguments(call["function"]["arguments"])
        if delta["finish_reason"]:
            yield from self._close(
                "incomplete" if delta["finish_reason"] == "length" else "completed"
            )

    def _write(self, kind: str, text: str, more: Json) -> Iterator[Json]:
        if not self._open or self._open["type"] != kind:
            fields: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
            yield from self._begin(kind, fields | {"content": []})
            part: Json = {"type": _PARTS[kind], "text": ""}
            part |= {"annotations": [], "logprobs": []} if kind == "message" else {}
            self.output[-1]["content"].append(part)
            yield self._event("content_part.added", content_index=0, part=deepcopy(part))
        (part,) = self.output[-1]["content"]
        part["text"] += text
        part.get("logprobs", []).extend(more.get("logprobs", []))
        yield self._event(f"{_PARTS[kind]}.delta", content_index=0, delta=text, **more)

    def _arguments(self, text: str) -> Json:
        self.output[-1]["arguments"] += text
        return self._event("function_call_arguments.delta", delta=text)

    def _begin(self, kind: str, fields: Json) -> Iterator[Json]:
        yield from self._close("completed")
        id = f"{_ID_PREFIXES[kind]}_{self._id}{len(self.output)}"
        self._open = {"id": id, "type": kind, "status": "in_progress", **fields}
        self.output.append(self._open)
        yield self._item_event("added")

    def _close(self, status: str) -> Iterator[Json]:
        if not (item := self._open):
            return
        if item["type"] == "function_call":
            fields = {"name": item["name"], "arguments": item["arguments"]}
            yield self._event("function_call_arguments.done", **fields)
        else:
            (part,) = item["content"]
            fields = {key: part[key] for key in ("text", "logprobs") if key in part}
            yield self._event(f"{part['type']}.done", content_index=0, **fields)
            yield self._event("content_part.done", content_index=0, part=part)
        item["status"], self._open = status, None
        yield self._item_event("done")

    def _item_event(self, change: str) -> Json:
        place = {"output_index": len(self.output) - 1, "item": deepcopy(self.output[-1])}
        return {"type": f"response.output_item.{change}", **place}

    def _event(self, name: str, /, **fields: object) -> Json:
        place = {"item_id": self.output[-1]["id"], "output_index": len(self.output) - 1}
        return {"type": f"response.{name}", **place, **fields}
