"""`lookahead`: Jacobi iteration fills a pool of n-grams to draft from (Fu et al., 2024).

Besides the n-grams to verify, each step carries a window of W columns of N - 1 guesses. The first
row follows the context as a chain, and each column hangs from its own first guess. The model's top
token after a column completes an n-gram for the pool, and shifts the column by one.
"""

from collections import deque

from cache_formats.tables import Tokens
from lookup_cli.base.drafts import ROOT, Draft, Limits, Source, StepLogits
from lookup_cli.spec.settings import Speculation
from lookup_cli.spec.sources import DraftSources

Gram = tuple[int, ...]


class LookaheadDrafter:
    def __init__(self, speculation: Speculation, sources: DraftSources) -> None:
        self._width, self._gram_size, self._pool_size = speculation.lookahead_shape
        self._draft = Draft(speculation.max_nodes)
        self._pool: dict[int, deque[Gram]] = {}  # By first token, newest first.
        self._columns: list[list[int]] = []
        # Each column's last node, counted back from the draft's end. 0 is the root.
        self._tips: list[int] | None = None
        self._recent: deque[int] = deque(maxlen=self._gram_size)

    def sync(self, tokens: Tokens) -> None:
        context, self._pool = tokens.tolist() or [0], {}
        self._recent.clear()
        self._read(context)
        if self._gram_size == 1:
            return
        # Any tokens will do as first guesses, and the prompt's are the likeliest.
        self._columns = [
            [context[(7 * column + row) % len(context)] for row in range(self._gram_size - 1)]
            for column in range(self._width)
        ]

    def propose(self, limits: Limits) -> Draft:
        draft, self._tips = self._draft, None
        draft.size = 0
        window_size = max(0, len(self._columns) * (self._gram_size - 1) - 1)
        window_branches = self._width if self._gram_size > 2 else min(window_size, 1)
        has_window = (
            self._columns
            and window_size <= limits.max_nodes
            and window_branches < limits.max_branches
        )
        if not has_window:
            window_size = window_branches = 0
        self._add_grams(
            limits.max_nodes - window_size, limits.max_depth, limits.max_branches - window_branches
        )
        if has_window:
            self._add_window()
        return draft

    def commit(self, tokens: Tokens, logits: StepLogits | None) -> None:
        self._read(tokens.tolist())
        size = self._draft.size
        if logits is None or self._tips is None or max(self._tips) > size:
            return
        choices, _ = logits.top([size - back if back else ROOT for back in self._tips], 1)
        for column, (choice,) in zip(self._columns, choices.tolist(), strict=True):
            self._add_to_pool([*column, choice])
            column[:] = [*column[1:], choice]
        # The text moved on by more than one token, so the columns that it overtook go to the back.
        overtaken = (len(tokens) - 1) % self._width
        self._columns = self._columns[overtaken:] + self._columns[:overtaken]

    def _read(self, tokens: list[int]) -> None:
        """Add the n-grams of real text to the pool: the prompt's, and then the answer's."""
        for token in tokens:
            self._recent.append(token)
            if len(self._recent) == self._gram_size > 1:
                self._add_to_pool(list(self._recent))

    def _add_grams(self, max_nodes: int, max_depth: int, max_branches: int) -> None:
        draft, edges = self._draft, dict[tuple[int, int], int]()
        for gram in list(self._pool.get(self._recent[-1], ()))[:max_branches]:
            parent = ROOT
            for token in gram[:max_depth]:
                if (parent, token) not in edges:
                    if draft.size == max_nodes:
                        return
                    edges[parent, token] = draft.add(token, parent, Source.OWN)
                parent = edges[parent, token]

    def _add_window(self) -> None:
        draft, head, tips = self._draft, ROOT, []
        self._columns[0][0] = self._recent[-1]
        for index, (first, *rest) in enumerate(self._columns):
            node = head = draft.add(first, head, Source.PROBE) if index else ROOT
            for token in rest:
                node = draft.add(token, node, Source.PROBE)
            tips.append(node)
        # A grammar may prune the n-grams in front, but never a probe.
        self._tips = [0 if node == ROOT else draft.size - node for node in tips]

    def _add_to_pool(self, tokens: list[int]) -> None:
        grams = self._pool.setdefault(tokens[0], deque(maxlen=self._pool_size))
        gram = tuple(tokens[1:])
        if gram in grams:
            grams.remove(gram)
        grams.appendleft(gram)
