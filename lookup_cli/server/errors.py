"""Any failure as OpenAI's error object."""

import json
import logging
import traceback
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

from lookup_base.errors import EngineError, FieldError, InputError
from lookup_cli.chat.jinja import TemplateError
from lookup_cli.engine.tokenizing import ContextOverflowError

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
        """The request's faults are 400s. Ours are 500s, which are logged and name no file."""
        match error:
            case ApiError():
                return error
            case EngineError():
                logging.getLogger("lookup").error(f"A request failed: {error}.")
                return cls(f"the engine failed: {error.cause}", 500)
            case ContextOverflowError(field=field, count=count, context_size=size):
                cause = (
                    f"has {count} tokens, and this model's maximum context length is {size} tokens"
                )
                return cls(cause, param=field, code="context_length_exceeded")
            case FieldError():
                return cls(error.cause, param=error.field)
            case TemplateError():  # Its own message begins with the template's file.
                return cls(f"the model: {error.cause}")
            case InputError():
                return cls(str(error))
            case MemoryError():
                logging.getLogger("lookup").error(f"A request failed: {describe_fault(error)}.")
                return cls("the server is out of memory", 503)
        logging.getLogger("lookup").error(f"A request failed: {describe_fault(error)}.")
        return cls(f"the server failed with {type(error).__name__}; its log has the place", 500)

    def as_json(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, kind)
        error = {"message": str(self), "type": kind, "param": self._param, "code": self._code}
        return {"error": error}

    def response(self) -> Response:
        return json_response(self.as_json(), self.status, _HEADERS.get(self.status))


def describe_fault(error: BaseException) -> str:
    """Return a bug's kind and place. Its message is left out, since it may quote a request."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} in {place.name}, line {place.lineno} of {place.filename}"


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """The JSON is in ASCII, since a request's text may hold what UTF-8 cannot."""
    return Response(json.dumps(value), status, headers, "application/json")
