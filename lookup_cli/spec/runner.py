"""Forward passes: one for the parts of all sequences, and those that are only timed."""

import itertools
import logging
from collections.abc import Callable, Generator, Iterable, Sequence

import numpy as np

from cache_formats.tables import Tokens
from lookup_cli.kv.manager import KVManager
from lookup_cli.kv.sequence import BatchPart
from lookup_cli.llama.logits import NodeLogits
from lookup_cli.spec.costs.model import CostModel

MEASURING_SECONDS = 3.0
# Small sizes decide most drafts, and a slow model gets only through the first few of these.
_SIZES = (2, 4, 3, 16, 5, 8, 6, 2, 12, 7, 32, 4, 9, 3, 24, 10, 2, 20, 14, 48)
_MAX_STEPS = 400


class Runner:
    def __init__(
        self, kv: KVManager, costs: CostModel, sample: Callable[[], Tokens] | None = None
    ) -> None:
        """Steps are timed on the `sample` text, or else on random tokens."""
        self.kv, self.costs, self._sample = kv, costs, sample

    def run(self, parts: Sequence[BatchPart]) -> list[NodeLogits]:
        """The logits last until the next run."""
        self.kv.make_room(sum(part.num_cells for part in parts))
        context, tokens = self.kv.context, list[int]()
        positions, sequences, is_wanted, tapped = [], [], [], []
        for part in parts:
            if (kv := part.tapped) and (tap := kv.tap):
                tap.prepare(context)
                tapped.append((kv, tap, slice(len(tokens), len(tokens) + len(part.tokens))))
            tokens += part.tokens
            positions += part.positions
            sequences += part.sequences
            is_wanted += [False] * (len(part.tokens) - part.num_outputs) + [True] * part.num_outputs
        decoded = [(len(part.tokens), part.length) for part in parts if part.num_outputs]
        prefilled = [(len(part.tokens), part.length) for part in parts if not part.num_outputs]
        with self.costs.timing(decoded, prefilled):
            rows = context.decode(tokens, positions, is_wanted, sequences)
        for kv, tap, place in tapped:
            kv.latest_states = tap.states(context, place)
        found = []
        for part in parts:
            found.append(NodeLogits(rows[: part.num_outputs], part.first_node))
            rows = rows[part.num_outputs :]
        return found

    def time_steps(self, sizes: Iterable[int], depth: int = 0) -> Generator[float, None, None]:
        """Prefill `depth` tokens and yield those seconds, and then those of a step of each size."""
        context = self.kv.context
        random = np.random.default_rng(0).integers(context.vocabulary_size, size=1 << 14)
        text = itertools.cycle((self._sample() if self._sample else random).tolist())

        def seconds(start: int, size: int, num_outputs: int) -> float:
            tokens = list(itertools.islice(text, size))
            places = list(range(start, start + size))
            self.run(
                [BatchPart(tokens, places, [[sequence]] * size, start, start + size, num_outputs)]
            )
            return self.costs.last_seconds

        with self.kv.scratch() as sequence:
            starts = range(0, depth, context.prompt_batch)
            yield sum(seconds(at, min(context.prompt_batch, depth - at), 0) for at in starts)
            undo = self.kv.memory.undoer(sequence, depth)
            for size in sizes:
                yield seconds(depth, size, size)
                undo()

    def measure(self) -> None:
        """Time steps of many sizes, each beside a plain one. That empties the KV cache."""
        logging.getLogger("lookup").info(
            f"Measuring what a step of {self.kv.context.model.name} costs here, which takes a few "
            "seconds. The result is kept, unless other programs are busy."
        )
        self.kv.clear()
        sizes = (
            n for size in itertools.cycle(_SIZES) for n in (1, min(size, self.kv.context.max_batch))
        )
        for total in itertools.accumulate(self.time_steps(itertools.islice(sizes, 2 * _MAX_STEPS))):
            if total > MEASURING_SECONDS:
                break
        self.costs.note_measured()
