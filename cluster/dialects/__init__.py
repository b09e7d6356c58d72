"""The ways to ask for a generation: each body becomes a call, and words its answer."""

from cluster.dialects.base import Body
from cluster.dialects.completions import ChatBody, CompletionBody
from cluster.dialects.handle import HandleBody
from cluster.dialects.responses import ResponsesBody

BODIES: dict[str, type[Body]] = {
    "/v1/completions": CompletionBody,
    "/v1/chat/completions": ChatBody,
    "/v1/responses": ResponsesBody,
    "handle": HandleBody,
}
