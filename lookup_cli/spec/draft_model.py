"""The `draft-` methods: a smaller model or a head guesses, as a chain or as a tree."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from cache_formats.tables import Tokens
from lookup_cli.base.drafts import ROOT, Draft, Limits, Source, StepLogits
from lookup_cli.spec.models.byte_tree import ByteTree
from lookup_cli.spec.models.views import view_of
from lookup_cli.spec.settings import Speculation
from lookup_cli.spec.sources import DraftSources

if TYPE_CHECKING:
    from lookup_cli.spec.models.runner import DraftPass

_DEFAULT_P_MIN = 0.75


class Guess(NamedTuple):
    prob: float  # The draft model's probability for the whole path.
    token: int
    parent: int  # The parent's index among the guesses, or ROOT.


class DraftModelDrafter:
    """Grows a tree S levels deep. At each level, the K likeliest nodes get K children each."""

    def __init__(self, speculation: Speculation, sources: DraftSources) -> None:
        assert sources.draft_model is not None, "the session loads it"
        self.model = sources.draft_model
        self._max_depth, self._max_nodes = speculation.max_length, speculation.max_nodes
        self._top_k = speculation.draft_top_k or 1
        default = 0.0 if speculation.has_tree_shape or self.model.tap else _DEFAULT_P_MIN
        self._p_min = default if speculation.draft_p_min is None else speculation.draft_p_min
        # The nodes that the model has evaluated.
        self._grown = Draft(self._max_depth * self._top_k)
        self._draft = Draft(self._max_nodes)
        self._view = view_of(self.model, reads_all=True)
        self._own_prompt: Tokens | None = None

    def set_own_prompt(self, tokens: Tokens | None) -> None:
        self._own_prompt = tokens

    def sync(self, tokens: Tokens) -> None:
        self._view.sync(tokens, self._own_prompt)

    def propose(self, limits: Limits) -> Draft:
        self._draft.size = 0
        depth = min(self._max_depth, limits.max_depth)
        if limits.max_nodes and depth and self._view.can_explore(limits.states):
            with self._view.explore(len(self._grown.tokens), limits, self._max_depth) as passes:
                if passes is None:
                    return self._draft
                guesses = self._grow(passes, depth, min(self._top_k, limits.max_branches))
            self._choose(guesses, min(self._max_nodes, limits.max_nodes), limits.max_branches)
        return self._draft

    def commit(self, tokens: Tokens, logits: StepLogits | None) -> None:
        self._view.extend(tokens)

    def _grow(self, passes: DraftPass | ByteTree, depth: int, top_k: int) -> list[Guess]:
        grown, room = self._grown, passes.limits
        top_k, grown.size = min(top_k, max(1, room.max_branches // depth)), 0
        guesses: list[Guess] = []
        node_of = {ROOT: ROOT}
        frontier = [ROOT]
        for level in range(1, depth + 1):
            logits = passes.evaluate(grown)
            first = len(guesses)
            tokens, probs = logits.top([node_of[parent] for parent in frontier], top_k)
            for parent, children, own in zip(
                frontier, tokens.tolist(), probs.tolist(), strict=True
            ):
                above = 1.0 if parent == ROOT else guesses[parent].prob
                guesses += [
                    Guess(above * prob, token, parent)
                    for token, prob in zip(children, own, strict=True)
                    if prob > 0 and prob >= self._p_min and token < self.model.shared_size
                ]
            frontier = sorted(range(first, len(guesses)), key=lambda n: -guesses[n].prob)[:top_k]
            if not frontier or level == depth or grown.size + len(frontier) > room.max_nodes:
                break
            for number in frontier:
                guess = guesses[number]
                node_of[number] = grown.add(guess.token, node_of[guess.parent], Source.DRAFT_MODEL)
        return guesses

    def _choose(self, guesses: list[Guess], max_nodes: int, max_branches: int) -> None:
        """Draft the likeliest guesses, the trunk first. No child is likelier than its parent."""
        children: dict[int, list[int]] = {ROOT: []}
        num_branches = 1
        for number in sorted(range(len(guesses)), key=lambda n: -guesses[n].prob):
            siblings = children.get(guesses[number].parent)
            if (
                siblings is not None
                and len(children) <= max_nodes
                and num_branches + bool(siblings) <= max_branches
            ):
                num_branches += bool(siblings)
                siblings.append(number)
                children[number] = []
        waiting = [(number, ROOT) for number in reversed(children[ROOT])]
        while waiting:
            number, parent = waiting.pop()
            node = self._draft.add(guesses[number].token, parent, Source.DRAFT_MODEL)
            waiting += [(child, node) for child in reversed(children[number])]
