"""What callers send and get: OpenAI's and Anthropic's bodies and answers, and their parts."""

from cluster.protocol.anthropic.body import MESSAGES, MessagesBody
from cluster.protocol.base import Body
from cluster.protocol.completions import ChatBody, CompletionBody, HandleBody
from cluster.protocol.embeddings import EMBEDDINGS, EmbeddingsBody, PoolingBody
from cluster.protocol.rerank import RERANK_PATHS, RerankBody
from cluster.protocol.responses.body import ResponsesBody

BODIES: dict[str, type[Body]] = {
    "/v1/completions": CompletionBody,
    "/v1/chat/completions": ChatBody,
    "/v1/responses": ResponsesBody,
    MESSAGES: MessagesBody,
    "handle": HandleBody,
}
POOLING_BODIES: dict[str, type[PoolingBody]] = {
    EMBEDDINGS: EmbeddingsBody,
    **dict.fromkeys(RERANK_PATHS, RerankBody),
}
