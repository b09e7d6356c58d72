"""Limits on a request's body, applied as it arrives and before anything parses it."""

from ray.exceptions import TaskCancelledError
from starlette.types import Message, Receive

from cluster.errors import TooLargeError
from cluster.jobs.files import MAX_FILE_BYTES

UPLOADS, RESTORE = "/v1/files", "/admin/restore"
MAX_BODY_BYTES = 16 * 2**20
_FORM_BYTES = 2**16  # around an uploaded file


def limited(receive: Receive, path: str, declared: int) -> Receive:
    """`receive`, which now raises once the body is past a limit. `declared` is its length."""
    is_upload, size = path == UPLOADS, 0
    limit, slack = (MAX_FILE_BYTES, _FORM_BYTES) if is_upload else (MAX_BODY_BYTES, 0)

    def check(length: int) -> None:
        if length > limit + slack and path != RESTORE:  # which is as large as its backup
            raise TooLargeError(f"is larger than {limit >> 20} MiB", param="body")

    async def checking() -> Message:
        nonlocal size
        try:
            message = await receive()
        except TaskCancelledError:  # how Serve sometimes says that the client has left
            return {"type": "http.disconnect"}
        check(size := size + len(message.get("body", b"")))
        return message

    check(declared)
    return checking
