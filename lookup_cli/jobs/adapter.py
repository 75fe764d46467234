"""Our drafters behind llama-cpp-python's `Llama(draft_model=...)`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cache_formats.tables import NO_TOKENS
from lookup_base.errors import UsageError
from lookup_cli.decoding.cost_curve import linear_cost
from lookup_cli.decoding.replay import replay_limits
from lookup_cli.drafting.settings import Speculation, make_drafter
from lookup_cli.engine.draft_files import open_knowledge
from lookup_cli.jobs.arguments import PathLike, draft_files
from lookup_cli.llama.opening import open_tokenizer
from lookup_cli.llama.settings import check_range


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
        self._drafter = make_drafter(speculation, open_knowledge(files, tokenizer))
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
