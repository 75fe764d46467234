"""The routes."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lookup_cli.corpus.json_records import parse_json
from lookup_cli.server import queries
from lookup_cli.server.answering import Answering, Json, Reply
from lookup_cli.server.blocking import off_loop
from lookup_cli.server.bodies import ChatBody, Fields, TextBody
from lookup_cli.server.completions import Completion
from lookup_cli.server.errors import ApiError, json_response
from lookup_cli.server.guard import Access, Guard
from lookup_cli.server.limits import BODY_SECONDS, MAX_BODY_BYTES, MAX_BODY_VALUES
from lookup_cli.server.messages import MessagesReply
from lookup_cli.server.messages_body import CountedBody, MessagesBody
from lookup_cli.server.native import CompletionBody, InfillBody, NativeReply
from lookup_cli.server.responses import ResponsesReply
from lookup_cli.server.responses_body import ResponsesBody
from lookup_cli.server.service import Service

Handler = type[Reply] | Callable[[Service, Any], Json]

# Each route's body, and the reply that answers it, or the function that does so without the model.
_OPENAI: dict[str, tuple[type[Fields], Handler]] = {
    "/chat/completions": (ChatBody, Completion),
    "/completions": (TextBody, Completion),
    "/responses": (ResponsesBody, ResponsesReply),
    "/responses/input_tokens": (ResponsesBody, queries.count_tokens),
}
POSTS: dict[str, tuple[type[Fields], Handler]] = {
    **{prefix + path: entry for prefix in ("/v1", "") for path, entry in _OPENAI.items()},
    "/v1/messages": (MessagesBody, MessagesReply),
    "/v1/messages/count_tokens": (CountedBody, queries.count_tokens),
    "/completion": (CompletionBody, NativeReply),
    "/infill": (InfillBody, NativeReply),
    "/tokenize": (queries.TokenizeBody, queries.tokenize),
    "/detokenize": (queries.DetokenizeBody, queries.detokenize),
    "/apply-template": (ChatBody, queries.apply_template),
}


def make_app(service: Service, access: Access) -> ASGIApp:
    routes = [
        Route(path, _Post(service, *entry), methods=["POST"]) for path, entry in POSTS.items()
    ]
    for prefix in ("/v1", ""):
        routes.append(Route(f"{prefix}/models", partial(_models, service)))
        routes.append(Route(f"{prefix}/models/{{name:path}}", partial(_model, service)))
    routes += [
        Route("/props", partial(_props, service)),
        Route("/metrics", partial(_metrics, service)),
        Route("/health", partial(_health, service)),
    ]
    app = Guard(Starlette(routes=routes, exception_handlers={HTTPException: _no_route}), access)
    if not access.origins:
        return app
    return CORSMiddleware(app, access.origins, allow_methods=["GET", "POST"], allow_headers=["*"])


class _Post:
    def __init__(self, service: Service, kind: type[Fields], handler: Handler) -> None:
        self._service, self._kind, self._handler = service, kind, handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counting(message: Message) -> None:
            if "status" in message:
                self._service.metrics.count_response(message["status"])
            await send(message)

        try:
            content = await _content(Request(scope, receive))
            respond = await self._response(*await off_loop(lambda: self._parsed(content)))
        except ClientDisconnect:
            return
        except Exception as error:
            respond = ApiError.of(error).response(scope["path"])
        await respond(scope, receive, counting)

    async def _response(self, body: Any, ignored_fields: list[str]) -> ASGIApp:
        service, handler = self._service, self._handler
        if isinstance(handler, type):
            await (answering := Answering(handler(service, body, ignored_fields))).start()
            return answering
        caveats = {"ignored_fields": ignored_fields} if ignored_fields else {}
        with service.places_for(1):  # The queue bounds this work as it does a prompt's.
            return await off_loop(lambda: json_response(handler(service, body) | caveats))

    def _parsed(self, content: bytearray) -> tuple[Fields, list[str]]:
        # No other thread runs while JSON is parsed, and each value takes about 100 bytes.
        if sum(map(content.count, b",[{")) > MAX_BODY_VALUES:
            raise ApiError(f"the body is past the limit of {MAX_BODY_VALUES:,} commas and brackets")
        try:
            text = content.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise ApiError("the body is not UTF-8") from None
        content.clear()
        return self._kind.read(parse_json(text, "the body"))


async def _content(request: Request) -> bytearray:
    too_large = ApiError(f"the body is past the limit of {MAX_BODY_BYTES:,} bytes", 413)
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    content = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for part in request.stream():
                content += part
                if len(content) > MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise ApiError(f"the body took over {BODY_SECONDS} seconds to come", 408) from None
    return content


async def _models(service: Service, _: Request) -> Response:
    page = {"has_more": False, "first_id": service.name, "last_id": service.name}
    return json_response({"object": "list", "data": [queries.model_card(service)], **page})


async def _model(service: Service, request: Request) -> Response:
    if request.path_params["name"] != service.name:
        return ApiError(f"the model here is {service.name}", 404, code="model_not_found").response()
    return json_response(queries.model_card(service))


async def _props(service: Service, _: Request) -> Response:
    return json_response(await off_loop(lambda: queries.props(service)))


async def _metrics(service: Service, _: Request) -> Response:
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)


async def _health(service: Service, _: Request) -> Response:
    if not service.model.core.is_healthy:
        return ApiError("the engine has stopped", 503).response()
    return json_response({"status": "ok"})


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path = request.scope["path"]
    cause = "wrong method" if error.status_code == 405 else "no such route"
    routes = "/v1/chat/completions, /v1/responses and /v1/messages"
    message = f"{request.method} {path[:100]}: {cause}; answers come from POST {routes}"
    refusal = ApiError(message, error.status_code)
    return json_response(refusal.as_json(path), error.status_code, error.headers)
