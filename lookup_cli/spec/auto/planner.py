"""Growing the draft that gains the most tokens for its cost, and learning from real tokens."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cache_formats.support.jit import inline, kernel, subroutine
from cache_formats.tables import Tokens
from lookup_cli.base.drafts import ROOT, Source
from lookup_cli.spec.auto.draft_probs import (
    NOT_ASKED,
    DraftProbs,
    combine,
    is_from_model,
    row_after,
)
from lookup_cli.spec.auto.evidence import follow
from lookup_cli.spec.auto.features import describe, source_of
from lookup_cli.spec.auto.grammar_mask import GrammarMask, apply_mask
from lookup_cli.spec.auto.layout import (
    CONTEXT_LOG,
    MAX_GUESSES,
    TRAIL_SIZE,
    Floats,
    Integers,
    Position,
    Stores,
)
from lookup_cli.spec.auto.logs import append, append_token
from lookup_cli.spec.auto.network import correct, predict

Doubles = NDArray[np.float64]

# Columns of Tree.guesses. PLACE is the order in which a guess joined the draft, from 1. PROBS_ROW
# is the guess's row in DraftProbs, and MASK_ROW its row in the GrammarMask.
TOKEN, PARENT, SOURCE, DEPTH, ON_TRUNK, HAS_CHILD, PROBS_ROW, MASK_ROW, PLACE = range(9)
_DRAFT_MODEL, _CONSTRAINT = int(Source.DRAFT_MODEL), int(Source.CONSTRAINT)
_PRIOR_MISS_PROB = 0.7
_MIN_PROB = 0.01


class Tree(NamedTuple):
    """Every guess that was considered. Row 0 is the root."""

    guesses: Integers
    trails: Integers
    probs: Doubles  # The probability that the whole path to a guess is accepted.
    miss_probs: Doubles  # The probability that a guess is accepted and its best child is not.
    chosen: Integers
    size: Integers  # One number: the rows in use.


class Shape(NamedTuple):
    """The limits on a draft, and its costs. See Limits."""

    min_nodes: int
    max_nodes: int
    max_depth: int
    max_branches: int
    max_children: int
    refeed_cost: float
    max_undone: int
    risk_budget: float  # A draft that can lose more plain steps than this must break even ...
    min_break_even: float  # ... with this probability.


def new_tree(max_nodes: int) -> Tree:
    size = (max_nodes + 1) * MAX_GUESSES + 1
    return Tree(
        np.zeros((size, PLACE + 1), np.int64),
        np.zeros((size, TRAIL_SIZE), np.int64),
        np.zeros(size),
        np.zeros(size),
        np.zeros(max_nodes, np.int64),
        np.ones(1, np.int64),
    )


@kernel
def plan(
    stores: Stores,
    weights: Floats,
    position: Position,
    tree: Tree,
    trail: Integers,
    shape: Shape,
    cost: Doubles,
    draft_probs: DraftProbs,
    mask: GrammarMask,
) -> tuple[int, float]:
    """Add the likeliest guess repeatedly. Return the best draft size, and its expected tokens.

    The first n guesses are the best draft of n tokens. Every n that could be best is tried, since
    real cost curves jump at the first drafted token, and have dips.
    """
    guesses, probs = tree.guesses, tree.probs
    for field in range(TRAIL_SIZE):
        tree.trails[0, field] = trail[field]
    guesses[0, DEPTH], guesses[0, ON_TRUNK], guesses[0, HAS_CHILD], probs[0] = 0, True, False, 1.0
    guesses[0, PROBS_ROW], tree.miss_probs[0] = (
        0 if draft_probs.size[0] else NOT_ASKED,
        _PRIOR_MISS_PROB,
    )
    guesses[0, MASK_ROW] = 0 if mask.size[0] else NOT_ASKED
    newest, num_guesses, num_branches, best_size = 0, 1, 1, 0
    # A hit on a short side branch is worth less than a token: a plain step would have gained that
    # token too, and drafted on from it. The more a drafted token costs, the more that matters.
    side_worth = max(0.0, 0.9 - 2 * shape.refeed_cost) if shape.refeed_cost else 1.0
    # A second choice is right at most half the time. If that cannot pay off, side branches would
    # only crowd out the first branch.
    max_branches = shape.max_branches if side_worth / 2 > shape.refeed_cost else 1
    gain, side_gain, best_gain, best_rate = 1.0, 0.0, 1.0, 1.0 / cost[0]
    for size in range(shape.max_nodes):
        if not _could_win(gain, probs[newest], size, shape.max_nodes, cost, best_rate):
            break
        if guesses[newest, DEPTH] < shape.max_depth:
            num_guesses = _expand(
                stores, weights, position, tree, newest, num_guesses, shape, draft_probs, mask
            )
        newest = _likeliest(tree, num_guesses, num_branches < max_branches)
        if not newest:
            break
        parent = guesses[newest, PARENT]
        num_branches += guesses[parent, HAS_CHILD]
        guesses[newest, ON_TRUNK] = guesses[parent, ON_TRUNK] and not guesses[parent, HAS_CHILD]
        guesses[parent, HAS_CHILD] = True
        guesses[newest, PLACE] = size + 1
        tree.chosen[size] = newest

        gain += probs[newest] * (1 if guesses[newest, ON_TRUNK] else side_worth)
        side_gain += 0 if guesses[newest, ON_TRUNK] else probs[newest]
        refed = gain - (size + 2) * probs[newest] if size >= shape.max_undone else side_gain
        rate = gain / (cost[size + 1] + shape.refeed_cost * refed)
        if (
            rate > best_rate
            and size + 1 >= shape.min_nodes
            and _is_safe(tree, size + 1, cost, shape)
        ):
            best_size, best_gain, best_rate = size + 1, gain, rate
    tree.size[0] = num_guesses
    return best_size, best_gain


@inline
def _could_win(
    gain: float, prob: float, size: int, max_nodes: int, cost: Doubles, rate: float
) -> bool:
    """Whether a larger draft could beat `rate`. No later guess is likelier than `prob`."""
    could = False
    for larger in range(size + 1, max_nodes + 1):
        could |= gain + prob * (larger - size) > rate * cost[larger]
    return could


@inline
def _is_safe(tree: Tree, size: int, cost: Doubles, shape: Shape) -> bool:
    """Whether the draft's worst loss fits the risk budget, or the draft is likely to break even."""
    loss = cost[size] - cost[0]
    num_needed = math.ceil(loss)
    return loss <= shape.risk_budget or (
        0 < num_needed <= size and tree.probs[tree.chosen[num_needed - 1]] >= shape.min_break_even
    )


@inline
def _likeliest(tree: Tree, num_guesses: int, may_branch: bool) -> int:
    best, best_prob = 0, 0.0
    for guess in range(1, num_guesses):
        is_open = not tree.guesses[guess, PLACE] and tree.probs[guess] > best_prob
        if is_open and (may_branch or not tree.guesses[tree.guesses[guess, PARENT], HAS_CHILD]):
            best, best_prob = guess, tree.probs[guess]
    return best


@subroutine
def _expand(
    stores: Stores,
    weights: Floats,
    position: Position,
    tree: Tree,
    parent: int,
    num_guesses: int,
    shape: Shape,
    draft_probs: DraftProbs,
    mask: GrammarMask,
) -> int:
    """Add the children of `parent` to the tree, and return the new number of guesses."""
    guesses, context = tree.guesses, stores.logs[CONTEXT_LOG]
    above = parent
    while above:  # The path is written after the context's end, where no hash chain points.
        context.tokens[context.size[0] + guesses[above, DEPTH] - 1] = guesses[above, TOKEN]
        above = guesses[above, PARENT]
    end = context.size[0] + guesses[parent, DEPTH]
    size = describe(stores, position, tree.trails[parent], end)
    predict(weights, position, size, context.tokens[end - 1])
    row, likeliest = guesses[parent, PROBS_ROW], 0.0
    if row != NOT_ASKED:
        size = combine(draft_probs, row, position, size)
    mask_row = guesses[parent, MASK_ROW]
    if mask_row != NOT_ASKED:
        size = apply_mask(mask, mask_row, position, size)
    for candidate in range(size):
        likeliest, num_likelier = max(likeliest, position.probs[candidate]), 0
        for other in range(size):
            num_likelier += position.probs[other] > position.probs[candidate]
        prob = tree.probs[parent] * position.probs[candidate]
        if prob >= _MIN_PROB and num_likelier < shape.max_children:
            guess, token = guesses[num_guesses], position.tokens[candidate]
            guess[TOKEN], guess[PARENT], guess[DEPTH] = token, parent, guesses[parent, DEPTH] + 1
            if mask_row != NOT_ASKED and mask.entries[mask_row] == token:
                guess[SOURCE] = _CONSTRAINT
            elif row != NOT_ASKED and is_from_model(draft_probs, candidate):
                guess[SOURCE] = _DRAFT_MODEL
            else:
                guess[SOURCE] = source_of(stores, position, candidate)
            guess[PROBS_ROW] = row_after(draft_probs, row, token)
            guess[MASK_ROW] = row_after(mask, mask_row, token)
            guess[HAS_CHILD] = False
            guess[PLACE] = 0
            tree.probs[num_guesses] = prob
            tree.miss_probs[num_guesses] = (
                prob * _PRIOR_MISS_PROB * (guess[DEPTH] < shape.max_depth)
            )
            follow(
                stores,
                position,
                tree.trails[parent],
                token,
                candidate == 0,
                tree.trails[num_guesses],
            )
            num_guesses += 1
    tree.miss_probs[parent] = tree.probs[parent] * (1 - likeliest)
    return num_guesses


@kernel
def write_draft(
    tree: Tree, size: int, tokens: Tokens, parents: Tokens, sources: Tokens, probs: Doubles
) -> None:
    """Write out the first `size` guesses: the trunk (the first branch), then the side branches."""
    guesses, node = tree.guesses, 0
    guesses[0, PLACE] = ROOT
    for on_trunk in (1, 0):
        for guess in tree.chosen[:size]:
            if guesses[guess, ON_TRUNK] == on_trunk:
                tokens[node], sources[node] = guesses[guess, TOKEN], guesses[guess, SOURCE]
                parents[node], guesses[guess, PLACE] = guesses[guesses[guess, PARENT], PLACE], node
                probs[node] = tree.probs[guess]
                node += 1


@kernel
def learn(
    stores: Stores,
    weights: Floats,
    position: Position,
    trail: Integers,
    tokens: Tokens,
    rates: tuple[float, float],
) -> int:
    """Predict each real token, correct the weights, and only then append the token.

    Return the number of candidates for the last token. They are left in `position`.
    """
    context, size = stores.logs[CONTEXT_LOG], 0
    for token in tokens:
        end = context.size[0]
        size = describe(stores, position, trail, end)
        predict(weights, position, size, context.tokens[end - 1])
        correct(weights, position, size, context.tokens[end - 1], token, weights, rates)
        follow(stores, position, trail, token, size > 0 and position.tokens[0] == token, trail)
        append(context, token)
        append_token(stores.text, token)
    return size
