"""From a body's bytes to its values, which are counted before any is built."""

import json
from typing import Any

import numpy as np

from cluster.errors import RequestError
from cluster.protocol.lenient import ClientBody

MAX_NESTING = 256
NOT_AN_OBJECT = "should be a JSON object, sent as application/json"
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1


def decode(
    body: bytes, most_values: int, model: type[ClientBody] | None = None, strict: bool = False
) -> Any:
    """An object, or an instance of `model`, or None for a null."""
    check_size(body, most_values, "body")
    try:
        value = json.loads(body.decode("utf-8-sig"))
    except json.JSONDecodeError as error:
        problem = f"not JSON: {error.msg} at character {error.pos}"
        raise RequestError(problem, param="body") from None
    except (ValueError, RecursionError):
        problem = "should be JSON in UTF-8, and not nested without end"
        raise RequestError(problem, param="body") from None
    if not isinstance(value, dict | None):
        raise RequestError(NOT_AN_OBJECT, param="body")
    return model.read(value, strict) if model and value is not None else value


def check_size(text: bytes, most_values: int, param: str | None = None) -> None:
    opened = text.count(b"[") + text.count(b"{")
    if opened <= MAX_NESTING and opened + text.count(b'"') // 2 <= most_values:
        return
    marks = text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    codes = np.frombuffer(marks, np.uint8)
    steps = _STEPS[codes[~np.logical_xor.accumulate(codes == ord('"'))]]  # those outside strings
    steps = steps[steps != 0]
    if steps[: 2 * most_values].cumsum(dtype=np.int32).max(initial=0) > MAX_NESTING:
        raise RequestError(f"is nested more than {MAX_NESTING} levels deep", param=param)
    if (len(steps) + marks.count(b'"')) // 2 > most_values:
        problem = f"has more than {most_values:,} strings, arrays and objects"
        raise RequestError(f"{problem}, which is gateway.max_json_values", param=param)
