"""What callers send and get: OpenAI's bodies and answers, and their options, messages and tools."""

from cluster.protocol.base import Body
from cluster.protocol.completions import ChatBody, CompletionBody, HandleBody
from cluster.protocol.responses import ResponsesBody

BODIES: dict[str, type[Body]] = {
    "/v1/completions": CompletionBody,
    "/v1/chat/completions": ChatBody,
    "/v1/responses": ResponsesBody,
    "handle": HandleBody,
}
