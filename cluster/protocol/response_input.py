"""The Responses API's input, put into chat's terms."""

from typing import Any

from cluster.protocol.messages import MAX_MESSAGES
from cluster.validation import Json, field_error


def messages_of(items: object) -> list[Json]:
    """An assistant's turn may be several items: reasoning, text and calls."""
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise ValueError("should be a string or a list of items")
    if len(items) > MAX_MESSAGES:
        raise ValueError(f"may have {MAX_MESSAGES:,} items")
    messages: list[Json] = []
    for index, item in enumerate(items):
        try:
            message = _message(item)
        except KeyError as error:
            raise field_error(f"{index}.{error.args[0]}", "is required") from None
        except (ValueError, TypeError, AttributeError) as error:
            problem = str(error) if isinstance(error, ValueError) else "is malformed"
            raise field_error(index, problem) from None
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


def _message(item: Json) -> Json:
    match item.get("type") or "message":
        case "message":
            return {"role": item["role"], "content": _text(item["content"])}
        case "function_call":
            function = {"name": item["name"], "arguments": item["arguments"]}
            return {
                "role": "assistant",
                "tool_calls": [{"id": item["call_id"], "function": function}],
            }
        case "function_call_output":
            return {
                "role": "tool",
                "tool_call_id": item["call_id"],
                "content": _text(item["output"]),
            }
        case "reasoning":
            return {"role": "assistant", "reasoning": _text(item.get("content") or "")}
        case other:
            raise ValueError(f"items of the type {other!r:.40} are not supported")


def _text(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        if part.get("type") not in ("input_text", "output_text", "reasoning_text", "refusal"):
            raise ValueError(f"only text parts are supported, not {part.get('type')!r:.40}")
    return "\n".join(part.get("refusal") or part["text"] for part in content)


def nested(flat: object, kind: str) -> object:
    """`{type: kind, ...}` as chat has it: `{type: kind, kind: {...}}`."""
    if not isinstance(flat, dict) or flat.get("type") != kind:
        return flat
    unset = ("allowed_callers", "async", "defer_loading", "output_schema")  # as clients echo them
    fields = {k: v for k, v in flat.items() if k != "type" and (v or k not in unset)}
    return {"type": kind, kind: fields}
