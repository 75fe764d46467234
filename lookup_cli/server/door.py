"""What stands before any server's routes: CORS, the guard, the page, and the form of errors."""

from collections.abc import Sequence

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from cache_formats.support.errors import InputError
from lookup_cli.protocol.errors import ApiError
from lookup_cli.server.guard import Access, Guard
from lookup_cli.server.http import error_response, json_response, release_frames
from lookup_cli.server.page import page_routes


def behind_the_door(routes: Sequence[Route], access: Access) -> ASGIApp:
    handlers = {HTTPException: _no_route, InputError: _refusal, ClientDisconnect: _nobody}
    routes = [*routes, *(page_routes() if access.has_page else ())]
    app = Guard(Starlette(routes=routes, exception_handlers=handlers), access)
    return _Cors(app, access) if access.origins else app


class _Cors(CORSMiddleware):
    def __init__(self, guard: Guard, access: Access) -> None:
        super().__init__(guard, access.origins, allow_methods=["GET", "POST"], allow_headers=["*"])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A preflight from another page goes to the guard, whose refusal has the remedy."""
        origin = Headers(scope=scope).get("origin")
        is_other = origin is not None and not self.is_allowed_origin(origin)
        await (self.app if is_other else super().__call__)(scope, receive, send)


async def _refusal(request: Request, error: Exception) -> Response:
    response = error_response(ApiError.of(error), request.scope["path"])
    release_frames(error)
    return response


async def _nobody(_request: Request, error: Exception) -> Response:
    release_frames(error)
    return Response(status_code=499)  # This is nginx's status for a client that has left.


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path = request.scope["path"]
    cause = "wrong method" if error.status_code == 405 else "no such route"
    routes = "/v1/chat/completions, /v1/responses and /v1/messages"
    message = f"{request.method} {path[:100]}: {cause}; answers come from POST {routes}"
    refusal = ApiError(message, error.status_code)
    return json_response(refusal.as_json(path), error.status_code, error.headers)
