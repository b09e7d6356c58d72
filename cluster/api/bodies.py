"""Limits on a request's body, applied as it arrives and before anything parses it."""

import asyncio

import numpy as np
from ray.exceptions import TaskCancelledError
from starlette.types import Message, Receive

from cluster.errors import RequestError, TooLargeError
from cluster.jobs.files import MAX_FILE_BYTES

UPLOADS = "/v1/files"
MAX_BODY_BYTES = 16 * 2**20
MAX_NESTING = 256
_FORM_BYTES = 2**16  # around an uploaded file
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


def limited(receive: Receive, path: str, declared: int) -> Receive:
    """`receive`, which now raises once the body is past a limit. `declared` is its length."""
    is_upload, size, parts = path == UPLOADS, 0, list[bytes]()
    limit, slack = (MAX_FILE_BYTES, _FORM_BYTES) if is_upload else (MAX_BODY_BYTES, 0)

    def check(length: int) -> None:
        if length > limit + slack:
            raise TooLargeError(f"is larger than {limit >> 20} MiB", param="body")

    async def checking() -> Message:
        nonlocal size
        try:
            message = await receive()
        except TaskCancelledError:  # how Serve sometimes says that the client has left
            return {"type": "http.disconnect"}
        check(size := size + len(part := message.get("body", b"")))
        if not is_upload:
            parts.append(part)
            if not message.get("more_body"):
                body = b"".join(parts)
                parts.clear()
                if body.count(b"[") + body.count(b"{") > MAX_NESTING:
                    await asyncio.to_thread(_check_nesting, body)
        return message

    check(declared)
    return checking


def _check_nesting(body: bytes) -> None:
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    marks = marks[~np.logical_xor.accumulate(marks == ord('"'))]  # those outside strings
    steps = np.isin(marks, list(b"[{")).astype(np.int8) - np.isin(marks, list(b"]}"))
    if steps.cumsum(dtype=np.int32).max(initial=0) > MAX_NESTING:
        raise RequestError(f"is nested more than {MAX_NESTING} levels deep", param="body")
