"""What the steps of a run add up to."""

from collections import Counter
from dataclasses import dataclass, field

from lookup_cli.decoding.loop import Step
from lookup_cli.drafting.interfaces import Source


@dataclass
class Figures:
    num_predicted: int = 0
    num_refed: int = 0
    draft_seconds: float = 0.0
    drafted_by_source: Counter[int] = field(default_factory=Counter)
    accepted_by_source: Counter[int] = field(default_factory=Counter)
    steps_by_accepted: Counter[int] = field(default_factory=Counter)
    steps_by_sent: Counter[int] = field(default_factory=Counter)

    def add(self, step: Step) -> None:
        self.num_predicted += len(step.tokens)
        self.num_refed += step.num_refed
        self.draft_seconds += step.draft_seconds
        self.steps_by_accepted[len(step.accepted_sources)] += 1
        self.steps_by_sent[len(step.drafted_sources) + step.num_refed] += 1
        if step.drafted_sources:
            self.drafted_by_source.update(step.drafted_sources)
            self.accepted_by_source.update(step.accepted_sources)

    @property
    def num_steps(self) -> int:
        return self.steps_by_accepted.total()

    @property
    def num_drafted(self) -> int:
        """Tokens sent beyond a plain step's single token: all branches, and tokens fed again."""
        return self.drafted_by_source.total() + self.num_refed

    @property
    def num_accepted(self) -> int:
        return self.accepted_by_source.total()

    @property
    def accept_percent(self) -> float:
        return ratio(100 * self.num_accepted, self.num_drafted)

    @property
    def tokens_per_step(self) -> float:
        return ratio(self.num_predicted, self.num_steps)

    def by_source(self, own_name: str) -> dict[str, dict[str, int]]:
        return {
            Source(source).label(own_name): {
                "n_drafted": num_drafted,
                "n_accept": self.accepted_by_source[source],
            }
            for source, num_drafted in sorted(self.drafted_by_source.items())
            if num_drafted
        }

    def accepted_lengths(self) -> list[int]:
        """Return how many steps accepted 0, 1, 2, ... tokens."""
        longest = max(+self.steps_by_accepted, default=0)
        return [self.steps_by_accepted[length] for length in range(longest + 1)]


def ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else 0.0
