"""Failures that the user can put right. Each message is one line that names its subject."""

import errno
import resource
from collections.abc import Iterator
from contextlib import contextmanager


class InputError(Exception):
    """A file, model or value cannot be used."""


class UsageError(InputError):
    """Options are missing, out of range or at odds with each other."""


class FieldError(UsageError):
    """One setting of a request is wrong. Each front end has its own name for `field`."""

    def __init__(self, field: str, cause: str, name: str | None = None) -> None:
        super().__init__(f"{name or field}: {cause}")
        self.field, self.cause = field, cause


class EngineError(InputError):
    """The engine failed, through no fault of the request.

    It is an InputError because programs catch that for a failed step. `cause` names no file, so a
    server may show it to a client. After a fatal error the model can run no further step.
    """

    def __init__(self, subject: object, cause: str, *, is_fatal: bool = False) -> None:
        super().__init__(f"{subject}: {cause}")
        self.cause, self.is_fatal = cause, is_fatal


class OutOfMemoryError(MemoryError):
    """The message names what needed the memory."""


@contextmanager
def needing_memory(subject: str) -> Iterator[None]:
    """Name `subject` if the system refuses memory in the block, unless an inner block has."""
    try:
        yield
    except OutOfMemoryError:
        raise
    except (MemoryError, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.ENOMEM:
            raise
        raise OutOfMemoryError(subject) from error


def one_line(error: BaseException, most: int = 300) -> str:
    return " ".join(str(error).split())[:most] or type(error).__name__


@contextmanager
def blaming(subject: object, action: str) -> Iterator[None]:
    """Turn an OSError into "subject: cannot action: cause"."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"{subject}: cannot {action}: {error.strerror or error}") from error


COMPILER_BYTES = 192 << 20


def address_space_limit() -> int | None:
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return None if limit == resource.RLIM_INFINITY else limit


def check_address_space(subject: str, num_bytes: int) -> None:
    if (limit := address_space_limit()) is not None:
        import psutil

        if psutil.Process().memory_info().vms + num_bytes > limit:
            raise OutOfMemoryError(f"{subject} ({num_bytes / 1e6:,.0f} MB)")
