"""The routes."""

from collections.abc import Callable
from functools import partial
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lookup_cli.corpus.logs.json_records import parse_json
from lookup_cli.protocol.apis import APIS
from lookup_cli.protocol.bodies import Fields
from lookup_cli.protocol.completions import ChatBody
from lookup_cli.protocol.errors import ApiError
from lookup_cli.protocol.host import Host
from lookup_cli.protocol.messages import CountedBody
from lookup_cli.protocol.reply import Json, Reply
from lookup_cli.protocol.responses import ResponsesBody
from lookup_cli.server import queries
from lookup_cli.server.answering import Answering
from lookup_cli.server.guard import Access, Guard
from lookup_cli.server.http import Receiver, error_response, json_response, off_loop, release_frames
from lookup_cli.server.listening import MAX_BODY_VALUES
from lookup_cli.server.service import Service

Handler = type[Reply] | Callable[[Host, Any], Json]

# Each route's body, and the reply that answers it, or the function that does so without the model.
POSTS: dict[str, tuple[type[Fields], Handler]] = {
    **APIS,
    "/v1/responses/input_tokens": (ResponsesBody, queries.count_tokens),
    "/responses/input_tokens": (ResponsesBody, queries.count_tokens),
    "/v1/messages/count_tokens": (CountedBody, queries.count_tokens),
    "/tokenize": (queries.TokenizeBody, queries.tokenize),
    "/detokenize": (queries.DetokenizeBody, queries.detokenize),
    "/apply-template": (ChatBody, queries.apply_template),
}


def make_app(service: Service, access: Access) -> ASGIApp:
    receiver = Receiver()
    routes = [
        Route(path, _Post(service, receiver, *entry), methods=["POST"])
        for path, entry in POSTS.items()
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
    return _Cors(app, access) if access.origins else app


class _Cors(CORSMiddleware):
    def __init__(self, guard: Guard, access: Access) -> None:
        super().__init__(guard, access.origins, allow_methods=["GET", "POST"], allow_headers=["*"])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A preflight from another page goes to the guard, whose refusal has the remedy."""
        origin = Headers(scope=scope).get("origin")
        is_other = origin is not None and not self.is_allowed_origin(origin)
        await (self.app if is_other else super().__call__)(scope, receive, send)


class _Post:
    def __init__(
        self, service: Service, receiver: Receiver, kind: type[Fields], handler: Handler
    ) -> None:
        self._service, self._receiver, self._kind, self._handler = service, receiver, kind, handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counting(message: Message) -> None:
            if "status" in message:
                self._service.metrics.count_response(message["status"])
            await send(message)

        try:
            async with self._receiver.body_of(Request(scope, receive)) as content:
                body = await off_loop(partial(self._parsed, content))
                respond = await self._response(self._service.hosts[scope["tenant"]], body)
        except ClientDisconnect:
            return
        except Exception as error:
            respond = error_response(ApiError.of(error), scope["path"])
            release_frames(error)
        await respond(scope, receive, counting)

    async def _response(self, host: Host, body: Any) -> ASGIApp:
        service, handler = self._service, self._handler
        if isinstance(handler, type):
            return await Answering(service, handler(host, body)).start()
        with service.places_for(1):  # The queue bounds this work as it does a prompt's.
            return await off_loop(lambda: json_response(handler(host, body) | body.caveats))

    def _parsed(self, content: bytearray) -> Fields:
        # No other thread runs while JSON is parsed, and each value takes about 100 bytes.
        if sum(map(content.count, b",[{")) > MAX_BODY_VALUES:
            raise ApiError(f"the body is past the limit of {MAX_BODY_VALUES:,} commas and brackets")
        try:
            text = content.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise ApiError("the body is not UTF-8") from None
        content.clear()
        return self._kind.read(parse_json(text, "the body"))


async def _models(service: Service, _: Request) -> Response:
    page = {"has_more": False, "first_id": service.name, "last_id": service.name}
    return json_response({"object": "list", "data": [queries.model_card(service)], **page})


async def _model(service: Service, request: Request) -> Response:
    if request.path_params["name"] != service.name:
        unknown = ApiError(f"the model here is {service.name}", 404, code="model_not_found")
        return error_response(unknown)
    return json_response(queries.model_card(service))


async def _props(service: Service, _: Request) -> Response:
    return json_response(await off_loop(lambda: queries.props(service)))


async def _metrics(service: Service, _: Request) -> Response:
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)


async def _health(service: Service, _: Request) -> Response:
    if not service.model.core.is_healthy:
        return error_response(ApiError("the engine has stopped", 503))
    return json_response({"status": "ok"})


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path = request.scope["path"]
    cause = "wrong method" if error.status_code == 405 else "no such route"
    routes = "/v1/chat/completions, /v1/responses and /v1/messages"
    message = f"{request.method} {path[:100]}: {cause}; answers come from POST {routes}"
    refusal = ApiError(message, error.status_code)
    return json_response(refusal.as_json(path), error.status_code, error.headers)
