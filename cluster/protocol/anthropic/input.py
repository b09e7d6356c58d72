"""A request's blocks and tools, put into chat's terms."""

from typing import Any

from cluster.protocol.lenient import ignore, ignore_others
from cluster.protocol.messages import each_of
from cluster.validation import Json

# Claude Code begins its system prompt with this line, for Anthropic's own use. It may differ from
# one request to the next, and all that follows would then miss the cache.
_ATTRIBUTION = "x-anthropic-billing-header:"
_KEPT_SECONDS = {"5m": 300, "1h": 3600}
_BLOCK_KEYS = {
    "text": ("text", "citations"),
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
        for message in (each for turn in each_of("messages", given, self._turn) for each in turn):
            if messages and messages[-1]["role"] == message["role"] != "tool":
                for key in message.keys() - {"role"}:
                    messages[-1][key] += message[key]
            else:
                messages.append(message)
        for message in messages:
            for key in message.keys() & {"content", "reasoning"}:
                message[key] = "\n".join(message[key])
        return messages

    def tools(self, given: object) -> list[Json]:
        return list(filter(None, each_of("tools", given, self._tool)))

    def note_cache(self, marked: Json) -> None:
        if control := marked.get("cache_control"):
            if (ttl := control.get("ttl") or "5m") not in _KEPT_SECONDS:
                raise ValueError("cache_control.ttl should be 5m or 1h")
            self.keep_seconds = max(self.keep_seconds, _KEPT_SECONDS[ttl])

    def _turn(self, turn: Json) -> list[Json]:
        """A user's turn becomes its tools' results, and then what else it says."""
        if (role := turn["role"]) not in ("user", "assistant", "system"):
            raise ValueError("its role should be user or assistant")
        ignore_others("messages.", turn, ("role", "content"))
        results, said = [], {"role": role, "content": [], "reasoning": [], "tool_calls": []}
        for block in self._blocks(turn["content"], "messages.content."):
            if block["type"] == "tool_result":
                parts = self._blocks(block.get("content") or [], "messages.content.content.")
                texts, id = list(map(self._text, parts)), block["tool_use_id"]
                results.append({"role": "tool", "tool_call_id": id, "content": texts})
            elif block["type"] == "tool_use":
                function = {"name": block["name"], "arguments": block.get("input")}
                said["tool_calls"].append({"id": block["id"], "function": function})
            elif block["type"] == "thinking":
                said["reasoning"].append(_string(block["thinking"]))
            else:
                said["content"].append(self._text(block))
        return results if results and not said["content"] else [*results, said]

    def _blocks(self, content: Any, path: str) -> list[Json]:
        if isinstance(content, str):
            return [{"type": "text", "text": content}]
        blocks = []
        for block in content:
            self.note_cache(block)
            if (kind := block["type"]).endswith(_HOSTED):
                ignore(path + kind)
                continue
            if kind in _BLOCK_KEYS:
                ignore_others(path, block, ("type", "cache_control", *_BLOCK_KEYS[kind]))
            blocks.append(block)
        return blocks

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
