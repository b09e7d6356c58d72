"""A request's items and tools, put into chat's terms."""

from collections import Counter
from collections.abc import Mapping
from itertools import count
from typing import Any

from cluster.protocol.formats import nested
from cluster.protocol.lenient import ignore, ignore_others
from cluster.protocol.messages import each_of, image_part
from cluster.validation import Json

# From the name that the model knows a function by, to its namespace and its own name.
Namespaced = Mapping[str, tuple[str, str]]

_ITEM_KEYS = {
    "message": ("role", "content", "phase"),
    "function_call": ("call_id", "name", "namespace", "arguments"),
    "function_call_output": ("call_id", "output", "name", "namespace"),
    "reasoning": ("content", "summary", "encrypted_content"),
    "item_reference": (),
}
# Tools that OpenAI's own servers run, by how their types and their items' types begin.
_HOSTED = (
    "web_search",
    "file_search",
    "code_interpreter",
    "image_generation",
    "mcp",
    "tool_search",
)


def tools_of(given: object) -> tuple[list[object], Namespaced]:
    """A function in a namespace keeps its name, unless another has it too."""
    functions = [each for group in each_of("tools", given, _functions) for each in group]
    names, tools, namespaced = Counter(str(each.get("name")) for _, each in functions), [], {}
    for namespace, function in functions:
        if namespace:
            own = str(function.get("name"))
            name = own if names[own] == 1 else f"{namespace}.{own}"
            function, namespaced[name] = function | {"name": name}, (namespace, own)
        tools.append(nested(function, "function"))
    return tools, namespaced


def _functions(tool: Json) -> list[tuple[str, Json]]:
    if (kind := tool.get("type") or "function").startswith(_HOSTED):
        ignore(f"tools.{kind}")
        return []
    if kind == "namespace":
        return [(str(tool["name"]), {**each}) for each in tool["tools"]]
    return [("", tool)]


def is_reference(item: object) -> bool:
    if not isinstance(item, dict):
        return False
    bare = not item.get("type") and "id" in item and "role" not in item
    return bare or item.get("type") == "item_reference"


def messages_of(items: object, namespaced: Namespaced) -> list[Json]:
    """An assistant's turn may be several items: reasoning, text and calls."""
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    names, places = {both: name for name, both in namespaced.items()}, count()
    read = each_of("input", items, lambda item: _message(names, item, f"input.{next(places)}"))
    messages: list[Json] = []
    for message in filter(None, read):
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or not _continues(last, message):
            messages.append(message)
        else:
            (calls := last.get("tool_calls", [])).extend(message.get("tool_calls", []))
            last |= message | {"tool_calls": calls}
    return messages


def _continues(turn: Json, message: Json) -> bool:
    repeats = turn.keys() & message.keys() & {"content", "reasoning"}
    return message["role"] == "assistant" and not repeats


def _message(names: Mapping[tuple[str, str], str], item: Json, place: str) -> Json | None:
    kind = "item_reference" if is_reference(item) else item.get("type") or "message"
    if kind.startswith(_HOSTED):
        ignore(f"input.{kind}")
        return None
    if kind not in _ITEM_KEYS:
        raise ValueError(f"items of the type {kind!r:.40} are not supported")
    ignore_others("input.", item, ("type", "id", "status", *_ITEM_KEYS[kind]))
    match kind:
        case "message":
            return {"role": item["role"], "content": _content(item["content"], f"{place}.content")}
        case "function_call":
            name = names.get((item.get("namespace", ""), item["name"]), item["name"])
            function = {"name": name, "arguments": item["arguments"]}
            return {
                "role": "assistant",
                "tool_calls": [{"id": item["call_id"], "function": function}],
            }
        case "function_call_output":
            if _has_images(output := item["output"]):
                output = _content(output, f"{place}.output")
            return {"role": "tool", "tool_call_id": item["call_id"], "content": output}
        case "reasoning":
            thought = _text(item.get("content") or "")  # OpenAI's own is encrypted.
            return {"role": "assistant", "reasoning": thought} if thought else None
    return {"role": "assistant"}  # for now: the body is read again once it has the stored item


def _has_images(content: object) -> bool:
    parts = content if isinstance(content, list) else ()
    return any(isinstance(part, dict) and part.get("type") == "input_image" for part in parts)


def _content(content: Any, place: str) -> Any:
    if not _has_images(content):
        return _text(content)
    return [
        image_part(part, "input.content.", f"{place}.{at}")
        if part.get("type") == "input_image"
        else _text([part])
        for at, part in enumerate(content)
    ]


def _text(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        if part.get("type") not in _TEXT_PARTS:
            raise ValueError(f"parts of the type {part.get('type')!r:.40} are not supported here")
        ignore_others("input.content.", part, _PART_KEYS)
    return "\n".join(part.get("refusal") or part["text"] for part in content)


_TEXT_PARTS = "input_text", "output_text", "reasoning_text", "text", "refusal"
_PART_KEYS = "type", "text", "refusal", "annotations", "logprobs", "parsed"
