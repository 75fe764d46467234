"""Any failure as the error object of each API."""

import logging
import traceback
from typing import Any

from cache_formats.support.errors import EngineError, FieldError, InputError
from lookup_cli.base.errors import ContextOverflowError, TemplateError

MESSAGES_PATH, OLLAMA_PATH = "/v1/messages", "/api/"
NATIVE_PATHS = ("/completion", "/infill", "/tokenize", "/detokenize", "/apply-template", "/props")
OVERFLOW = "context_length_exceeded"
_ANTHROPIC_TYPES = {404: "not_found_error", 503: "overloaded_error"}
_NATIVE_TYPES: dict[str | None, str] = {
    OVERFLOW: "exceed_context_size_error",
    "not_supported": "not_supported_error",
}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(InputError):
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
                return cls(cause, param=field, code=OVERFLOW)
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

    def as_json(self, path: str = "") -> dict[str, Any]:
        """Return the error object of the API that `path` belongs to."""
        if path.startswith(OLLAMA_PATH):
            return {"error": str(self)}
        if path.startswith(MESSAGES_PATH):
            kind = _ANTHROPIC_TYPES.get(self.status) or _TYPES.get(self.status)
            kind = kind or ("api_error" if self.status >= 500 else "invalid_request_error")
            # Agents look for these words, and then shorten the conversation.
            lead = "prompt is too long: " * self.is_overflow
            return {"type": "error", "error": {"type": kind, "message": lead + str(self)}}
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, kind)
        error = {"message": str(self), "type": kind, "param": self._param, "code": self._code}
        if path in NATIVE_PATHS:
            return {
                "error": error | {"type": _NATIVE_TYPES.get(self._code, kind), "code": self.status}
            }
        return {"error": error}

    @property
    def is_overflow(self) -> bool:
        return self._code == OVERFLOW


def describe_fault(error: BaseException) -> str:
    """Return a bug's kind and place. Its message is left out, since it may quote a request."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} in {place.name}, line {place.lineno} of {place.filename}"
