"""A request's blocks and tools, put into chat's terms."""

from itertools import count
from typing import Any

from cluster.images.files import ImagePart
from cluster.protocol.lenient import ignore, ignore_others
from cluster.protocol.messages import each_of
from cluster.validation import Json

# Claude Code begins its system prompt with this line, for Anthropic's own use. It may differ from
# one request to the next, and all that follows would then miss the cache.
_ATTRIBUTION = "x-anthropic-billing-header:"
_KEPT_SECONDS = {"5m": 300, "1h": 3600}
_BLOCK_KEYS = {
    "text": ("text", "citations"),
    "image": ("source",),
    "thinking": ("thinking", "signature"),
    "tool_use": ("id", "name", "input", "caller"),
    "tool_result": ("tool_use_id", "content", "is_error"),
}
# What only Anthropic's own servers can read, by how its type ends.
_HOSTED = "redacted_thinking", "tool_reference", "_tool_use", "_tool_result"


class Reader:
    """One request's."""

    def __init__(self) -> None:
        self.keep_seconds = 0  # the longest that a `cache_control` asks for

    def system(self, content: Any) -> list[Json]:
        blocks = self._blocks(content, "system.")
        if blocks and blocks[0].get("text", "").startswith(_ATTRIBUTION):
            blocks[0] = blocks[0] | {"text": blocks[0]["text"].partition("\n")[2].lstrip()}
        text = "\n".join(filter(None, map(self._text, blocks)))
        return [{"role": "system", "content": text}] if text else []

    def messages(self, given: object) -> list[Json]:
        """As Anthropic does, it takes consecutive turns of one role for one."""
        messages: list[Json] = []
        places = (f"messages.{at}.content" for at in count())
        turns = each_of("messages", given, lambda turn: self._turn(turn, next(places)))
        for message in (each for turn in turns for each in turn):
            if messages and messages[-1]["role"] == message["role"] != "tool":
                for key in message.keys() - {"role"}:
                    messages[-1][key] += message[key]
            else:
                messages.append(message)
        for message in messages:
            for key in message.keys() & {"content", "reasoning"}:
                if all(isinstance(part, str) for part in message[key]):
                    message[key] = "\n".join(message[key])
        return messages

    def tools(self, given: object) -> list[Json]:
        return list(filter(None, each_of("tools", given, self._tool)))

    def note_cache(self, marked: Json) -> None:
        if control := marked.get("cache_control"):
            if (ttl := control.get("ttl") or "5m") not in _KEPT_SECONDS:
                raise ValueError("cache_control.ttl should be 5m or 1h")
            self.keep_seconds = max(self.keep_seconds, _KEPT_SECONDS[ttl])

    def _turn(self, turn: Json, place: str) -> list[Json]:
        """A user's turn becomes its tools' results, and then what else it says."""
        if (role := turn["role"]) not in ("user", "assistant", "system"):
            raise ValueError("its role should be user or assistant")
        ignore_others("messages.", turn, ("role", "content"))
        results, said = [], {"role": role, "content": [], "reasoning": [], "tool_calls": []}
        for at, block in self._numbered(turn["content"], "messages.content.").items():
            if block["type"] == "tool_result":
                inner = self._numbered(block.get("content") or [], "messages.content.content.")
                parts = [self._part(each, f"{place}.{at}.content.{n}") for n, each in inner.items()]
                id = block["tool_use_id"]
                results.append({"role": "tool", "tool_call_id": id, "content": parts})
            elif block["type"] == "tool_use":
                function = {"name": block["name"], "arguments": block.get("input")}
                said["tool_calls"].append({"id": block["id"], "function": function})
            elif block["type"] == "thinking":
                said["reasoning"].append(_string(block["thinking"]))
            else:
                said["content"].append(self._part(block, f"{place}.{at}"))
        return results if results and not said["content"] else [*results, said]

    def _blocks(self, content: Any, path: str) -> list[Json]:
        return list(self._numbered(content, path).values())

    def _numbered(self, content: Any, path: str) -> dict[int, Json]:
        if isinstance(content, str):
            return {0: {"type": "text", "text": content}}
        blocks = {}
        for at, block in enumerate(content):
            self.note_cache(block)
            if (kind := block["type"]).endswith(_HOSTED):
                ignore(path + kind)
                continue
            if kind in _BLOCK_KEYS:
                ignore_others(path, block, ("type", "cache_control", *_BLOCK_KEYS[kind]))
            blocks[at] = block
        return blocks

    def _part(self, block: Json, place: str) -> str | ImagePart:
        if block["type"] != "image":
            return self._text(block)
        if (kind := (source := block["source"])["type"]) not in ("base64", "url"):
            raise ValueError(f"an image's source should be base64 or url, not {kind!r:.40}")
        if not isinstance(given := source["url" if kind == "url" else "data"], str):
            raise ValueError("an image's data or url should be a string")
        return ImagePart(given if kind == "url" else f"data:;base64,{given}", place)

    def _text(self, block: Json) -> str:
        if block["type"] == "document" and block["source"]["type"] == "text":
            return _string(block["source"]["data"])
        if block["type"] == "document" and block["source"]["type"] == "content":
            parts = self._blocks(block["source"]["content"], "messages.content.source.content.")
            return "\n".join(map(self._text, parts))
        if block["type"] == "search_result":
            return "\n".join(_string(part["text"]) for part in block["content"])
        if block["type"] != "text":
            raise ValueError(f"only text is supported here, not {block['type']!r:.40}")
        return _string(block["text"])

    def _tool(self, tool: Json) -> Json | None:
        """None for one of Anthropic's own, which comes without a schema."""
        self.note_cache(tool)
        if tool.get("type") not in (None, "custom"):
            ignore(f"tools.{tool['name']}")
            return None
        same = "description", "strict"
        ignore_others("tools.", tool, ("type", "name", "input_schema", "cache_control", *same))
        function = {"name": tool["name"], "parameters": tool["input_schema"]}
        return {"function": function | {key: tool.get(key) for key in same}}


def _string(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("its text should be a string")
    return value
