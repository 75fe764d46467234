"""JSON and errors as HTTP responses."""

import json
import traceback
from collections.abc import Mapping

from starlette.responses import Response

from lookup_cli.protocol.errors import ApiError

_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "5"},
}


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """The JSON is in ASCII, since a request's text may hold what UTF-8 cannot."""
    return Response(json.dumps(value), status, headers, "application/json")


def error_response(error: ApiError, path: str = "") -> Response:
    return json_response(error.as_json(path), error.status, _HEADERS.get(error.status))


def release_frames(error: BaseException | None) -> None:
    """An error's frames hold the request, and often the error too, in a cycle."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error.__traceback__, error = None, error.__context__
