"""What a batch is given: its body, and its file's lines, with their faults and their order."""

import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal, NamedTuple

from pydantic import Field

from cluster.errors import RequestError
from cluster.jobs.files import FILE_TTL
from cluster.offload import sparing_gil
from cluster.protocol.decoding import check_size
from cluster.protocol.lenient import ClientBody, ClientModel
from cluster.protocol.responses.body import Metadata
from cluster.validation import Positive, Text

MAX_LINES = 50_000
MAX_LINE_BYTES = 16 * 2**20
_STRIDE = 64  # characters of a prompt for each hash in its sort key
# In the order in which they decide a prompt's start.
_PROMPT_FIELDS = (
    "model",
    "cache_salt",
    "tools",
    "instructions",
    "prompt",
    "messages",
    "input",
    "query",
)


class Expiry(ClientModel):
    PATH = "output_expires_after."

    anchor: Literal["created_at"] = "created_at"
    seconds: Annotated[Positive, Field(le=FILE_TTL)]


class BatchBody(ClientBody):
    input_file_id: Text
    endpoint: Literal[
        "/v1/completions",
        "/v1/chat/completions",
        "/v1/responses",
        "/v1/embeddings",
        "/v1/rerank",
        "/v2/rerank",
        "/rerank",
    ]
    completion_window: Literal["24h"] = "24h"
    metadata: Metadata | None = None
    output_expires_after: Expiry | None = None


class BatchLine(ClientBody):
    custom_id: str = Field(min_length=1, max_length=512)
    method: Literal["POST", "post"] = "POST"
    url: str | None = None
    body: dict[str, Any]


class Line(NamedTuple):
    number: int
    offset: int
    size: int
    custom_id: str | None
    problem: str | None


def index_lines(path: Path, endpoint: str, most_values: int, strict: bool = False) -> list[Line]:
    """Every line that isn't blank. Those whose prompts begin alike come together."""
    keyed, seen = list[tuple[bytes, Line]](), dict[str, int]()
    for number, offset, text in _lines(path):
        if len(keyed) == MAX_LINES:
            raise RequestError(f"a batch may have {MAX_LINES:,} lines", code="too_many_lines")
        custom_id, key, problem = None, b"", None
        try:
            data = _json(text, most_values)
            if isinstance(given := data.get("custom_id"), str):
                custom_id = given[:512]
            request = BatchLine.read(data, strict)
            if request.url not in (None, endpoint):
                raise RequestError(f"should be the batch's endpoint, {endpoint}", param="url")
            if (first := seen.setdefault(request.custom_id, number)) != number:
                raise RequestError(f"is that of line {first} too", param="custom_id")
            key = _sort_key(request.body)
        except RequestError as error:
            problem = str(error)
        keyed.append((key, Line(number, offset, len(text), custom_id, problem)))
    return [line for _, line in sorted(keyed)]


def body_of(file: BinaryIO, line: Line) -> dict[str, Any]:
    """Of a line that has no problem. It blocks."""
    file.seek(line.offset)
    return dict(
        sparing_gil(json.loads, file.readline().decode("utf-8-sig").strip().encode())["body"]
    )


def _lines(path: Path) -> Iterator[tuple[int, int, bytes]]:
    """Of a line that is too long, only enough to tell."""
    number = 0
    with path.open("rb") as file:
        while (offset := file.tell(), text := file.readline(MAX_LINE_BYTES + 1))[1]:
            number, rest = number + 1, text
            while rest and not rest.endswith(b"\n"):
                rest = file.readline(2**20)
            if text.decode("utf-8-sig", "replace").strip():
                yield number, offset, text


def _json(line: bytes, most_values: int) -> dict[str, Any]:
    if len(line) > MAX_LINE_BYTES:
        raise RequestError(f"is longer than {MAX_LINE_BYTES >> 20} MiB")
    check_size(line, most_values)
    try:
        data = json.loads(line.decode("utf-8-sig").strip())
    except UnicodeDecodeError:
        raise RequestError("isn't UTF-8; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        cause = f"{error.msg} at column {error.colno}"
        raise RequestError(f"isn't one JSON object: {cause}") from None
    except (ValueError, RecursionError):
        raise RequestError("is nested too deep, or has a number that is too long") from None
    if not isinstance(data, dict):
        raise RequestError("isn't one JSON object")
    return data


def _sort_key(body: dict[str, Any]) -> bytes:
    """Sorts as the prompt itself would group, in a sixteenth of the room."""
    text = json.dumps([body.get(name) for name in _PROMPT_FIELDS], sort_keys=True).encode()
    starts = range(0, len(text), _STRIDE)
    return b"".join(zlib.crc32(text[at : at + _STRIDE]).to_bytes(4) for at in starts)
