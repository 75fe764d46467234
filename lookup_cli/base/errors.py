"""Faults of a request that an API puts in its own words. They need none of the engine."""

from cache_formats.support.errors import InputError


class TemplateError(InputError):
    """`cause` says what the chat template did, and names no file."""

    def __init__(self, where: str, cause: str) -> None:
        super().__init__(f"{where}: {cause}")
        self.cause = cause


class ContextOverflowError(InputError):
    """`count` is "9000", or "at least 8192" where tokenizing stopped early."""

    def __init__(self, field: str, count: int | None, context_size: int) -> None:
        self.field, self.context_size = field, context_size
        self.count = f"at least {context_size}" if count is None else str(count)
        super().__init__(
            f"the {'prediction' if field == 'prediction' else 'prompt'} has {self.count} tokens, "
            f"which leaves no room in a context of {context_size}; raise -c, or shorten it"
        )
