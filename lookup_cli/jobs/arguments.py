"""The Python API's arguments, checked before anything is changed by them."""

import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from lookup_base.errors import InputError, UsageError, one_line
from lookup_cli.chat.messages import Message
from lookup_cli.corpus.records import Record
from lookup_cli.engine.draft_files import DraftFiles
from lookup_cli.protocol.request_fields import listed, read_messages

PathLike = str | os.PathLike[str]


def as_path(argument: str, name: object) -> Path:
    if not isinstance(name, str | os.PathLike):
        raise UsageError(f"{argument}: {name!r:.60} is not a file's name")
    return Path(name)


def as_paths(argument: str, given: object) -> list[Path]:
    return [as_path(argument, name) for name in listed(given)]


def draft_files(static: object, dynamic: object, references: object) -> DraftFiles:
    return DraftFiles(
        as_path("static", static) if static else None,
        as_path("dynamic", dynamic) if dynamic else None,
        tuple(as_paths("references", references or ())),
    )


def messages(argument: str, given: object) -> list[Message]:
    read, left_out = read_messages(argument, given)
    if left_out:
        logging.getLogger("lookup").warning(f"Not read: {', '.join(left_out[:8])}.")
    return read


def record_from(number: int, given: object) -> Record | InputError:
    """A record holds only JSON's types, as it would from a file."""
    where, fields = f"request {number}", given if isinstance(given, Mapping) else {"prompt": given}
    try:
        return Record(json.loads(json.dumps(fields, default=_as_json)), where)
    except (TypeError, ValueError, RecursionError) as error:
        return InputError(f"{where}: holds what JSON cannot: {one_line(error)}")


def _as_json(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(type(value).__name__)
