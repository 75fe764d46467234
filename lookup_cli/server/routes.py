"""The routes."""

import asyncio
from functools import partial

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lookup_cli.corpus.json_records import parse_json
from lookup_cli.server.blocking import off_loop
from lookup_cli.server.bodies import Body, ChatBody, TextBody
from lookup_cli.server.choices import Json
from lookup_cli.server.completions import Completion
from lookup_cli.server.errors import ApiError, json_response
from lookup_cli.server.guard import Access, Guard
from lookup_cli.server.limits import BODY_SECONDS, MAX_BODY_BYTES, MAX_BODY_VALUES
from lookup_cli.server.service import Service


def make_app(service: Service, access: Access) -> ASGIApp:
    routes = [
        Route("/v1/chat/completions", _Completions(service, ChatBody), methods=["POST"]),
        Route("/v1/completions", _Completions(service, TextBody), methods=["POST"]),
        Route("/v1/models", partial(_models, service)),
        Route("/v1/models/{name:path}", partial(_model, service)),
        Route("/metrics", partial(_metrics, service)),
        Route("/health", partial(_health, service)),
    ]
    app = Guard(Starlette(routes=routes, exception_handlers={HTTPException: _no_route}), access)
    if not access.origins:
        return app
    return CORSMiddleware(app, access.origins, allow_methods=["GET", "POST"], allow_headers=["*"])


class _Completions:
    def __init__(self, service: Service, kind: type[Body]) -> None:
        self._service, self._kind = service, kind

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counting(message: Message) -> None:
            if "status" in message:
                self._service.metrics.count_response(message["status"])
            await send(message)

        try:
            content = await _content(Request(scope, receive))
            completion = Completion(self._service, *await off_loop(lambda: self._parsed(content)))
            await completion.start()
        except ClientDisconnect:
            return
        except Exception as error:
            await ApiError.of(error).response()(scope, receive, counting)
        else:
            await completion(scope, receive, counting)

    def _parsed(self, content: bytearray) -> tuple[Body, list[str]]:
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


def _card(service: Service) -> Json:
    card = {"id": service.name, "object": "model", "created": service.started, "owned_by": "lookup"}
    return card | {"max_model_len": service.model.largest_context}


async def _models(service: Service, _: Request) -> Response:
    return json_response({"object": "list", "data": [_card(service)]})


async def _model(service: Service, request: Request) -> Response:
    if request.path_params["name"] != service.name:
        return ApiError(f"the model here is {service.name}", 404, code="model_not_found").response()
    return json_response(_card(service))


async def _metrics(service: Service, _: Request) -> Response:
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)


async def _health(service: Service, _: Request) -> Response:
    if not service.model.core.is_healthy:
        return ApiError("the engine has stopped", 503).response()
    return json_response({"status": "ok"})


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    asked = f"{request.method} {request.scope['path'][:100]}"
    cause = "wrong method" if error.status_code == 405 else "no such route"
    message = f"{asked}: {cause}; answers come from POST /v1/chat/completions"
    return json_response(ApiError(message).as_json(), error.status_code, error.headers)
