"""A step where a forward pass takes only parts of equal length, as with recurrent layers."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

from lookup_cli.kv.sequence import BatchPart
from lookup_cli.spec.costs.curve import CostCurve

Owner = TypeVar("Owner")


class Proposed(NamedTuple):
    num_pending: int
    num_drafted: int
    acceptance: float  # The share of its drafted tokens that was lately accepted.


def even_drafts(proposals: Sequence[Proposed], curve: CostCurve) -> list[int]:
    """Return how much of each chain to keep, for the most tokens a second.

    Each distinct length costs a pass, so chains are cut to at most two lengths.
    """
    most = sum(proposal.num_pending + proposal.num_drafted for proposal in proposals)
    seconds = curve.seconds(0, most)
    lengths = sorted({1, *(proposal.num_pending + proposal.num_drafted for proposal in proposals)})

    def cut_to(short: int, long: int) -> list[int]:
        fitting = (
            max(n for n in (0, short, long) if n <= p.num_pending + p.num_drafted)
            for p in proposals
        )
        return [
            max(0, length - p.num_pending) for length, p in zip(fitting, proposals, strict=True)
        ]

    def speed(kept: list[int]) -> float:
        pairs = list(zip(proposals, kept, strict=True))
        passes = Counter(p.num_pending + size for p, size in pairs)
        time = sum(seconds[min(len(seconds), n * count) - 1] for n, count in passes.items())
        return float(sum(1 + p.acceptance * size for p, size in pairs) / time)

    choices = itertools.combinations_with_replacement(lengths, 2)
    return max((cut_to(*pair) for pair in choices), key=speed)


def equal_passes(parts: Mapping[Owner, BatchPart], most: int) -> list[dict[Owner, BatchPart]]:
    """Group parts of one length, with up to `most` tokens in a pass.

    llama.cpp would split a batch so itself, but a later pass can move an earlier one's state away
    from its snapshots. So each pass is verified, and rolled back, before the next one runs.
    """
    passes: list[dict[Owner, BatchPart]] = []
    ordered = sorted(parts.items(), key=lambda item: (len(item[1].tokens), item[1].sequences[0]))
    for length, same in itertools.groupby(ordered, lambda item: len(item[1].tokens)):
        members, each = list(same), max(1, most // length)
        passes += [dict(members[at : at + each]) for at in range(0, len(members), each)]
    return passes
