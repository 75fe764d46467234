"""The routes that give answers: each one's body, and the reply to it."""

from lookup_cli.protocol.bodies import Body
from lookup_cli.protocol.completions import ChatBody, Completion, TextBody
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
