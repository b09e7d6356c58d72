"""What is known of a request when it has ended. It is the request's log line."""

from dataclasses import dataclass


@dataclass
class Summary:
    """Filled in along the request's path."""

    id: str = ""
    tenant: str = ""
    key: str = ""  # its id
    service_tier: str = ""
    pool: str = ""  # the last one, as is the replica
    replica: str = ""
    status: int = 200  # 499 if the caller left
    limit: str = ""  # that refused it
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    resumes: int = 0
    routing_seconds: float | None = None
    first_token_seconds: float | None = None
    seconds: float = 0

    @property
    def outcome(self) -> str:
        named = {200: "ok", 409: "cancelled", 499: "cancelled", 429: "limited"}
        return named.get(self.status, "failed" if self.status >= 500 else "invalid")
