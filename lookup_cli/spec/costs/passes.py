"""Planning the drafts of a step together, and dividing the step into forward passes."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from lookup_cli.kv.sequence import BatchPart
from lookup_cli.spec.costs.curve import CostCurve

Owner = TypeVar("Owner")

# Among many sizes, one always seems to gain a little, by the errors of the curve.
_LEAST_GAIN = 1.05


class Proposed(NamedTuple):
    num_pending: int
    probs: list[float]  # That each drafted token is accepted, the likeliest first.
    length: int = 0  # Of the text.
    is_fixed: bool = False  # Whether the user has chosen its size.

    @property
    def size(self) -> int:
        return self.num_pending + len(self.probs)


def joint_drafts(proposals: Sequence[Proposed], curve: CostCurve, num_prefill: int) -> list[int]:
    """Return how many of each draft's likeliest tokens to keep, for the most tokens a second.

    Only a step's whole size tells its cost. If a tile of the kernels holds eight tokens, six
    requests have room for two guesses between them, and a third may double the time.
    """
    kept = [len(p.probs) if p.is_fixed else 0 for p in proposals]
    num_sent = sum(p.num_pending for p in proposals) + sum(kept)
    num_gained = len(proposals) + sum(sum(p.probs) for p in proposals if p.is_fixed)
    guesses = sorted(
        (
            (prob, number)
            for number, p in enumerate(proposals)
            if not p.is_fixed
            for prob in p.probs
        ),
        reverse=True,
    )
    sizes = range(num_sent, num_sent + len(guesses) + 1)
    seconds = curve.step_seconds([p.length for p in proposals], sizes, num_prefill)
    gains = np.cumsum([float(num_gained), *(prob for prob, _ in guesses)])
    gains[0] *= _LEAST_GAIN
    for _, number in guesses[: np.argmax(gains / seconds)]:
        kept[number] += 1
    return kept


def even_drafts(proposals: Sequence[Proposed], curve: CostCurve) -> list[int]:
    """Likewise for chains, where a pass takes only parts of one length, as with Mamba's layers.

    Each distinct length costs a pass, so chains are cut to at most two lengths.
    """
    seconds = curve.seconds(0, sum(p.size for p in proposals))
    lengths = sorted({1, *(p.size for p in proposals)})

    def cut_to(short: int, long: int) -> list[int]:
        return [
            max(0, max(n for n in (0, short, long) if n <= p.size) - p.num_pending)
            for p in proposals
        ]

    def speed(kept: list[int]) -> float:
        pairs = list(zip(proposals, kept, strict=True))
        passes = Counter(p.num_pending + size for p, size in pairs)
        time = sum(seconds[n * count - 1] for n, count in passes.items())
        return float(sum(1 + sum(p.probs[:size]) for p, size in pairs) / time)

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


def within_outputs(
    passes: Iterable[Mapping[Owner, BatchPart]], most: int
) -> Iterator[dict[Owner, BatchPart]]:
    """Divide passes further where they ask for more rows of logits than a context has room for."""
    for parts in passes:
        taken: dict[Owner, BatchPart] = {}
        room = most
        for owner, part in parts.items():
            if taken and part.num_outputs > room:
                yield taken
                taken, room = {}, most
            taken[owner], room = part, room - part.num_outputs
        yield taken
