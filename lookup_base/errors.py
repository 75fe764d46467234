"""Failures that the user can put right. Each message is one line that names its subject."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(Exception):
    """A file, model or value cannot be used."""


class UsageError(InputError):
    """Options are missing, out of range or at odds with each other."""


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
