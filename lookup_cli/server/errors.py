"""Any failure as OpenAI's error object."""

import json
import logging
import traceback
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

from lookup_base.errors import InputError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "5"},
}


class ApiError(Exception):
    def __init__(
        self, message: str, status: int = 400, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(f"{param}: {message}" if param else message)
        self.status, self._param, self._code = status, param, code

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, InputError):
            return cls(str(error))
        if isinstance(error, MemoryError):
            return cls("the server is out of memory", 503)
        # Not its message, which may quote the request.
        place = traceback.extract_tb(error.__traceback__)[-1]
        cause = f"{type(error).__name__} in {place.name}, line {place.lineno}"
        logging.getLogger("lookup").error(f"A request failed: {cause} of {place.filename}.")
        return cls(f"the server failed: {cause}", 500)

    def as_json(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, kind)
        error = {"message": str(self), "type": kind, "param": self._param, "code": self._code}
        return {"error": error}

    def response(self) -> Response:
        return json_response(self.as_json(), self.status, _HEADERS.get(self.status))


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """In ASCII, since a request's text may hold what UTF-8 cannot."""
    return Response(json.dumps(value), status, headers, "application/json")
