"""Parsing JSON within our limits, with errors of one line."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from cache_formats.support.errors import InputError
from lookup_cli.base.limits import nesting

MAX_NESTING = 100
DECODER = json.JSONDecoder(strict=False)


def parse_json(text: str, where: str) -> Any:
    with within_limits(where):
        try:
            value = DECODER.decode(text)
        except json.JSONDecodeError as error:
            place = f"line {error.lineno}, column" if "\n" in text else "column"
            message = f"{where}: is not valid JSON at {place} {error.colno}: {error.msg}"
            raise InputError(message) from None
        check_nesting(text, value)
    return value


def check_nesting(text: str, value: object) -> None:
    if text.count("{") + text.count("[") > MAX_NESTING and nesting(value) > MAX_NESTING:
        raise RecursionError


@contextlib.contextmanager
def within_limits(where: str) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        message = f"{where}: is nested deeper than the limit of {MAX_NESTING} levels"
        raise InputError(message) from None
    except ValueError:
        raise InputError(f"{where}: holds a number with too many digits") from None
