"""What a step of a mixture of experts should cost, before any has been timed.

Each drafted token reads some experts that the step has not read yet, and a sibling reads about as
many as a successor does. So a draft is priced by its number of nodes, whatever its shape.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from lookup_cli.llama.header import Header
from lookup_cli.llama.shards import shards_of
from lookup_cli.spec.costs.curve import Doubles

# Neighbouring tokens favour the same experts: n of them read as many as n ** _VARIETY unrelated
# ones. Published traces give 0.66 for Qwen3-30B-A3B, and 0.79 for gpt-oss-120b.
_VARIETY = 0.75


class Experts(NamedTuple):
    chosen: float  # The share of the experts that a token uses.
    weight: float  # Their share of the bytes that a token reads.
    active: float  # The share of the file that a token reads.

    @classmethod
    def of(cls, path: Path) -> "Experts | None":
        headers = [header for header in map(Header.read, shards_of(path)) if header]
        count = headers[0].number("{}.expert_count") if headers else 0
        sizes = {name: size for it in headers for name, size in it.tensor_sizes.items()}
        experts = sum(size for name, size in sizes.items() if "_exps." in name)
        if not (count and experts):
            return None
        chosen = min(1, max(1, headers[0].number("{}.expert_used_count")) / count)
        # Of the embeddings a token reads one row, unless they are the output layer too.
        unread = sizes.get("token_embd.weight", 0) if "output.weight" in sizes else 0
        read = sum(sizes.values()) - unread - (1 - chosen) * experts
        return cls(chosen, chosen * experts / read, read / sum(sizes.values()))

    def costs(self, dense: Doubles) -> Doubles:
        """Return the cost of 1, 2, ... tokens in plain steps, from that in a dense model."""
        unrelated = np.arange(1, len(dense) + 1) ** _VARIETY
        num_read = (1 - (1 - self.chosen) ** unrelated) / self.chosen
        return (1 - self.weight) * dense + self.weight * np.maximum(dense, num_read)
