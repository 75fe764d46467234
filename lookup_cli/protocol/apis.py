"""The routes that run a model: each one's body, and for an answer the reply to it."""

from lookup_cli.protocol import ollama
from lookup_cli.protocol.bodies import Body
from lookup_cli.protocol.completions import ChatBody, Completion, TextBody
from lookup_cli.protocol.embeddings import EncodedBody, NativeVectorsBody, OpenAiBody, RerankBody
from lookup_cli.protocol.messages import MessagesBody, MessagesReply
from lookup_cli.protocol.native import CompletionBody, InfillBody, NativeReply
from lookup_cli.protocol.reply import Reply
from lookup_cli.protocol.responses import ResponsesBody, ResponsesReply

Api = tuple[type[Body], type[Reply]]

_OPENAI: dict[str, Api] = {
    "/chat/completions": (ChatBody, Completion),
    "/completions": (TextBody, Completion),
    "/responses": (ResponsesBody, ResponsesReply),
}
APIS: dict[str, Api] = {
    **{prefix + path: api for prefix in ("/v1", "") for path, api in _OPENAI.items()},
    "/v1/messages": (MessagesBody, MessagesReply),
    "/completion": (CompletionBody, NativeReply),
    "/infill": (InfillBody, NativeReply),
}
# A batch's records are never in these.
OLLAMA_APIS: dict[str, Api] = {
    "/api/chat": (ollama.OllamaChatBody, ollama.OllamaReply),
    "/api/generate": (ollama.OllamaGenerateBody, ollama.OllamaReply),
}
EMBEDDING_APIS: dict[str, type[EncodedBody]] = {
    "/v1/embeddings": OpenAiBody,
    **dict.fromkeys(("/embeddings", "/embedding"), NativeVectorsBody),
    **dict.fromkeys(("/v1/rerank", "/v1/reranking", "/rerank", "/reranking"), RerankBody),
    "/api/embed": ollama.OllamaEmbedBody,
    "/api/embeddings": ollama.OllamaEmbeddingBody,
}
