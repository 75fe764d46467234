"""The Python API's arguments, and our drafters behind llama-cpp-python's `draft_model=`."""

import json
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cache_formats.support.errors import InputError, UsageError, one_line
from cache_formats.tables import NO_TOKENS
from lookup_cli.base.settings import check_range
from lookup_cli.chat.messages import Message
from lookup_cli.corpus.logs.records import Record
from lookup_cli.engine.request_fields import listed, read_messages
from lookup_cli.llama.opening import open_tokenizer
from lookup_cli.spec.costs.curve import linear_cost
from lookup_cli.spec.draft_files import open_sources
from lookup_cli.spec.replay import replay_limits
from lookup_cli.spec.settings import DraftFiles, Speculation
from lookup_cli.spec.sources import make_drafter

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


class LlamaDrafter:
    """A drafter for `Llama(path, draft_model=LlamaDrafter(), logits_all=True)`. It writes no file.

    `model` is the GGUF's path. Caches are checked against its tokenizer, which also tokenizes the
    references. `verify_cost` is a drafted token's cost in plain steps.
    """

    def __init__(
        self,
        speculation: Speculation | None = None,
        *,
        model: PathLike | None = None,
        static: PathLike | None = None,
        dynamic: PathLike | None = None,
        references: Sequence[PathLike] = (),
        verify_cost: float = 0.25,
    ) -> None:
        check_range("verify_cost", verify_cost, 0, 100)
        files, speculation = (
            draft_files(static, dynamic, references),
            speculation or Speculation(),
        )
        if speculation.needs_live_model:
            raise UsageError("LlamaDrafter: takes only the n-gram drafters")
        if files.has_caches and model is None:
            raise UsageError(
                "LlamaDrafter: a cache needs model=, so that its tokenizer can be checked"
            )
        tokenizer = open_tokenizer(Path(model)) if model else None
        self._drafter = make_drafter(speculation, open_sources(files, tokenizer))
        self._limits = replace(replay_limits(linear_cost(verify_cost)), max_branches=1)
        self._min_size = speculation.draft_n_min or 0
        self._context = NO_TOKENS
        self._last_size = 0

    def __call__(self, input_ids: NDArray[np.intc], /, **_: Any) -> NDArray[np.intc]:
        tokens, known = np.array(input_ids, np.int32), len(self._context)
        is_next_step = 0 < len(tokens) - known <= self._last_size + 1
        if is_next_step and np.array_equal(tokens[:known], self._context):
            self._drafter.commit(tokens[known:], None)
        else:
            self._drafter.sync(tokens)
        draft = self._drafter.propose(self._limits)
        self._context, self._last_size = tokens, draft.size if draft.size >= self._min_size else 0
        return draft.tokens[: self._last_size].astype(np.intc)
