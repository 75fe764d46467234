"""The routes of one model, which runs in this process."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lookup_cli.protocol.apis import APIS, EMBEDDING_APIS, OLLAMA_APIS
from lookup_cli.protocol.bodies import Fields
from lookup_cli.protocol.completions import ChatBody
from lookup_cli.protocol.errors import ApiError
from lookup_cli.protocol.host import Host
from lookup_cli.protocol.messages import CountedBody
from lookup_cli.protocol.reply import Json, Reply
from lookup_cli.protocol.responses import ResponsesBody
from lookup_cli.server import queries
from lookup_cli.server.answering import Answering
from lookup_cli.server.door import behind_the_door
from lookup_cli.server.embedding import EmbeddingService
from lookup_cli.server.guard import Access
from lookup_cli.server.http import (
    Receiver,
    error_response,
    json_response,
    off_loop,
    parsed,
    release_frames,
)
from lookup_cli.server.listing import Listed, Listing
from lookup_cli.server.queries import Served
from lookup_cli.server.service import Service

Handler = type[Reply] | Callable[[Host, Any], Json]
_Respond = Callable[[Request, Any], Awaitable[ASGIApp]]

_OF_ANY_MODEL: dict[str, tuple[type[Fields], Callable[[Any, Any], Json]]] = {
    "/tokenize": (queries.TokenizeBody, queries.tokenize),
    "/detokenize": (queries.DetokenizeBody, queries.detokenize),
}
# Each route's body, and the reply that answers it, or the function that does so without the model.
POSTS: dict[str, tuple[type[Fields], Handler]] = {
    **APIS,
    **OLLAMA_APIS,
    **_OF_ANY_MODEL,
    "/v1/responses/input_tokens": (ResponsesBody, queries.count_tokens),
    "/responses/input_tokens": (ResponsesBody, queries.count_tokens),
    "/v1/messages/count_tokens": (CountedBody, queries.count_tokens),
    "/apply-template": (ChatBody, queries.apply_template),
}


def make_app(service: Served, access: Access) -> ASGIApp:
    posts: dict[str, tuple[type[Fields], _Respond]]
    if isinstance(service, EmbeddingService):
        posts = {path: (kind, service.respond) for path, kind in EMBEDDING_APIS.items()}
        for path, (kind, query) in _OF_ANY_MODEL.items():
            posts[path] = kind, partial(service.respond_by, query)
        lack = "is for embeddings or reranking, and writes no text"
    else:
        posts = {path: (kind, partial(_respond, service, it)) for path, (kind, it) in POSTS.items()}
        lack = "writes text; for embeddings name an embedding model, or serve it with --embeddings"
    listing = _OneModel(service)
    routes = [
        *(
            Route(path, _Post(service, listing.receiver, *entry), methods=["POST"])
            for path, entry in posts.items()
        ),
        *(
            Route(path, partial(_unable, f"{service.name} {lack}"), methods=["POST"])
            for path in (POSTS | EMBEDDING_APIS).keys() - posts
        ),
        *listing.routes(),
        Route("/props", partial(_props, service)),
        Route("/metrics", partial(_metrics, service)),
        Route("/health", partial(_health, service)),
    ]
    return behind_the_door(routes, access)


class _OneModel(Listing):
    def __init__(self, service: Served) -> None:
        super().__init__()
        self._model = Listed(service.name, service.model.gguf.path, "loaded", queries.meta(service))

    def models(self) -> list[Listed]:
        return [self._model]

    def named(self, name: str, *, may_fall_back: bool) -> Listed:
        if name != self._model.name and not may_fall_back:
            raise ApiError(f"the model here is {self._model.name}", 404, code="model_not_found")
        return self._model


class _Post:
    def __init__(
        self, service: Served, receiver: Receiver, kind: type[Fields], respond: _Respond
    ) -> None:
        self._service, self._receiver, self._kind, self._respond = service, receiver, kind, respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counting(message: Message) -> None:
            if "status" in message:
                self._service.metrics.count_response(message["status"])
            await send(message)

        try:
            async with self._receiver.body_of(request := Request(scope, receive)) as content:
                body = await off_loop(partial(self._read, content))
                respond = await self._respond(request, body)
        except ClientDisconnect:
            return
        except Exception as error:
            respond = error_response(ApiError.of(error), scope["path"])
            release_frames(error)
        await respond(scope, receive, counting)

    def _read(self, content: bytearray) -> Fields:
        fields = parsed(content)
        content.clear()
        return self._kind.read(fields)


async def _respond(service: Service, handler: Handler, request: Request, body: Any) -> ASGIApp:
    host = service.hosts[request.scope["tenant"]]
    if isinstance(handler, type):
        return await Answering(service, handler(host, body)).start()
    with service.places_for(1):  # The queue bounds this work as it does a prompt's.
        return await off_loop(lambda: json_response(handler(host, body) | body.caveats))


async def _unable(cause: str, _: Request) -> Response:
    raise ApiError(cause, code="not_supported")


async def _props(service: Served, _: Request) -> Response:
    return json_response(await off_loop(lambda: queries.props(service)))


async def _metrics(service: Served, _: Request) -> Response:
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)


async def _health(service: Served, _: Request) -> Response:
    if isinstance(service, Service) and not service.model.core.is_healthy:
        raise ApiError("the engine has stopped", 503)
    return json_response({"status": "ok"})
