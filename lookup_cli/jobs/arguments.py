"""The Python API's arguments, checked before anything is changed by them."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from cache_formats.tables import Tokens
from lookup_base.errors import InputError, UsageError
from lookup_cli.chat.messages import Message, MessageReader
from lookup_cli.constraints.structure import Grammar, Schema, Structure, Tools
from lookup_cli.corpus.omissions import Omissions
from lookup_cli.corpus.records import Record
from lookup_cli.corpus.token_files import checked_ids
from lookup_cli.engine.draft_files import DraftFiles
from lookup_cli.engine.request import Request
from lookup_cli.llama.settings import Sampling, whole_number

Kind = TypeVar("Kind")
PathLike = str | os.PathLike[str]


def of_kind(argument: str, value: object, kind: type[Kind]) -> Kind:
    if not isinstance(value, kind):
        raise UsageError(f"{argument}: {value!r:.60} is not a {kind.__name__}")
    return value


def texts(argument: str, given: object) -> list[str]:
    return [of_kind(argument, text, str) for text in _listed(given)]


def as_path(argument: str, name: object) -> Path:
    if not isinstance(name, str | os.PathLike):
        raise UsageError(f"{argument}: {name!r:.60} is not a file's name")
    return Path(name)


def as_paths(argument: str, given: object) -> list[Path]:
    return [as_path(argument, name) for name in _listed(given)]


def draft_files(static: object, dynamic: object, references: object) -> DraftFiles:
    return DraftFiles(
        as_path("static", static) if static else None,
        as_path("dynamic", dynamic) if dynamic else None,
        tuple(as_paths("references", references or ())),
    )


def token_ids(argument: str, given: Any, vocabulary_size: int | None) -> Tokens:
    try:
        ids = np.asarray(given)
    except ValueError:  # Its rows differ in length.
        ids = np.empty((1, 1))
    if ids.ndim != 1 or (len(ids) and (ids.dtype.kind not in "iuf" or np.any(ids % 1))):
        raise UsageError(
            f"{argument}: {' '.join(repr(given).split()):.60} is not one row of token ids"
        )
    return checked_ids(ids, vocabulary_size, argument)


def messages(argument: str, given: object) -> list[Message]:
    omissions = Omissions()
    try:
        read = MessageReader(f"{argument}:", omissions.parts).read(given)
    except InputError as error:
        raise UsageError(str(error)) from None
    omissions.report()
    return read


def request_from(
    max_tokens: object,
    sampling: object,
    stop: object,
    grammar: object,
    json_schema: object,
    tools: object,
    tool_choice: object,
    reasoning: object,
    reasoning_budget: object,
) -> Request:
    choice = json.dumps(tool_choice) if isinstance(tool_choice, dict) else str(tool_choice)
    structures: list[Structure] = []
    structures += [] if grammar is None else [Grammar(of_kind("grammar", grammar, str), "grammar")]
    structures += [] if json_schema is None else [Schema.parse(json_schema, "json_schema")]
    structures += [] if tools is None else [Tools.parse(tools, choice, "tools")]
    if len(structures) > 1 or (tools is None and choice != "auto"):
        raise UsageError("give one of grammar, json_schema and tools; tool_choice needs tools")
    return Request(
        max_tokens=-1 if max_tokens is None else whole_number("max_tokens", max_tokens),
        sampling=of_kind("sampling", sampling or Sampling(), Sampling),
        stop=texts("stop", stop),
        structure=next(iter(structures), None),
        reasoning=of_kind("reasoning", reasoning, str),
        reasoning_budget=whole_number("reasoning_budget", reasoning_budget),
    )


def record_from(number: int, given: object) -> Record:
    if isinstance(given, Mapping):
        return Record({str(name): value for name, value in given.items()}, f"request {number}")
    given = given.tolist() if isinstance(given, np.ndarray) else given
    return Record(
        {"prompt": list(given) if isinstance(given, tuple) else given}, f"request {number}"
    )


def _listed(given: object) -> Iterable[object]:
    """One thing counts as a list of it."""
    if isinstance(given, Iterable) and not isinstance(given, str | bytes):
        return given
    return [] if given is None else [given]
