"""A batch's results so far. The two files are its only memory, so a restart reads them."""

import json
from collections import Counter
from pathlib import Path

from cluster.jobs.batch_input import Line
from cluster.jobs.records import Outcome
from cluster.offload import sparing_gil
from cluster.validation import Json

LISTED_ERRORS = 100  # in the batch object; the error file has them all
_NAMES = {"prompt_tokens": "input_tokens", "completion_tokens": "output_tokens"}


class Results:
    def __init__(self, folder: Path) -> None:
        self.paths = {kind: folder / kind for kind in ("output", "error")}
        self.done: set[int] = set()
        self.errors: list[Json] = []
        self.counts: Counter[str] = Counter()
        self._batch = folder.name
        for path in self.paths.values():
            with path.open("a+b") as file:
                file.seek(whole := 0)
                for text in file:
                    if text.endswith(b"\n"):  # or a crash cut it short
                        self._count(sparing_gil(json.loads, text))
                        whole += len(text)
                file.truncate(whole)

    def add(self, line: Line, outcome: Outcome) -> None:
        id, error = f"{self._batch}_{line.number}", None
        if outcome.status != 200:
            cause = outcome.body["error"]
            message, code = (
                f"line {line.number}: {cause['message']}",
                cause["code"] or cause["type"],
            )
            error = {"code": code, "message": message, "param": cause["param"], "line": line.number}
        response = {"status_code": outcome.status, "request_id": id, "body": outcome.body}
        result = {"id": id, "custom_id": line.custom_id, "response": response, "error": error}
        with self.paths["error" if error else "output"].open("a") as file:
            file.write(sparing_gil(json.dumps, result) + "\n")
        self._count(result)

    def shown(self, total: int) -> Json:
        counts = self.counts
        errors = sorted(self.errors, key=lambda error: error["line"])
        return {
            "request_counts": {"total": total, **{k: counts[k] for k in ("completed", "failed")}},
            "errors": {"object": "list", "data": errors} if errors else None,
            "usage": {
                **{k: counts[k] for k in ("input_tokens", "output_tokens", "total_tokens")},
                "input_tokens_details": {"cached_tokens": counts["cached_tokens"]},
                "output_tokens_details": {"reasoning_tokens": counts["reasoning_tokens"]},
            },
        }

    def _count(self, result: Json) -> None:
        self.done.add(line_of(result))
        self.counts["failed" if result["error"] else "completed"] += 1
        if result["error"] and len(self.errors) < LISTED_ERRORS:
            self.errors.append(result["error"])
        for name, value in result["response"]["body"].get("usage", {}).items():
            self.counts.update(
                value if isinstance(value, dict) else {_NAMES.get(name, name): value}
            )


def line_of(result: Json) -> int:
    return int(result["id"].rpartition("_")[2])
