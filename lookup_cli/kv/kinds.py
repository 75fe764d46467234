"""The kinds of memory that a model can have, and all that differs between them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from lookup_cli.kv.slot import BLOCK
from lookup_cli.llama.context import Context
from lookup_cli.llama.gguf_model import GgufModel
from lookup_cli.llama.offloading import cache_room
from lookup_cli.llama.settings import MAX_BRANCHES, Engine

DEFAULT_IDS = 64  # llama.cpp's sequence ids, for slots and branches together.
MAX_SNAPSHOTS = 7  # By so many tokens a recurrent state can go back, without feeding any again.
_SHARE_OF_MEMORY = 4  # Recurrent states take a quarter of the free memory at most.


class Attention:
    """A cell for each token. A text can be cut anywhere, and branches share its cells."""

    verifies_trees = True
    mixes_lengths = True  # Whether one forward pass takes parts of unequal length.
    has_state = False  # With a recurrent state, a text goes on only from places that were saved.

    def __init__(self, context: Context) -> None:
        self._context, self.block_size = context, BLOCK
        # Whether accepted tokens of a tree's side branch stay cached, and need not be fed again.
        self.keeps_branches = context.exactness.keeps_branches and self.verifies_trees
        # Whether a paused request can give up its last blocks, and go on from the others.
        self.parks_tails = self.keeps_branches

    @staticmethod
    def num_ids(num_requests: int, num_branches: int) -> int:
        return min(max(DEFAULT_IDS, 2 * num_requests, num_branches), MAX_BRANCHES)

    @staticmethod
    def new_context(
        model: GgufModel, engine: Engine, size: int, num_ids: int, is_draft: bool
    ) -> Context:
        return Context(model, engine, size, num_ids)

    def max_requests(self, num_ids: int) -> int:
        return self._context.num_sequences // 2  # The other half of the ids is for branches.

    def max_undone(self, num_pending: int) -> int:
        """Return the most drafted tokens that can be taken back one by one."""
        return 1 << 30

    def undoer(self, sequence: int, length: int) -> Callable[[], object]:
        """Return what takes a sequence back to where it is now, however far it has gone by then."""
        return partial(self._context.truncate, length, sequence)


class SlidingWindow(Attention):
    """llama.cpp saves only the cells within the window of a sequence's end."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.block_size, self.parks_tails = min(BLOCK, context.window), False


class Recurrent(Attention):
    """A state for each sequence id, beside any cells, which can go back only to a copy.

    llama.cpp keeps such copies, *snapshots*, for a step's last tokens. So a short chain that is
    rejected in part is rolled back to the last accepted token. A longer one is undone whole, from
    a copy that `undoer` takes before the step, and its accepted tokens are fed again.
    """

    verifies_trees = mixes_lengths = False
    has_state = True

    @staticmethod
    def num_ids(num_requests: int, num_branches: int) -> int:
        return num_requests

    @staticmethod
    def new_context(
        model: GgufModel, engine: Engine, size: int, num_ids: int, is_draft: bool
    ) -> Context:
        """Where memory is short, snapshots go first, and then slots."""
        # A draft model's guesses grow over several passes, which no snapshot undoes.
        most = 0 if is_draft else MAX_SNAPSHOTS
        trial = Context(model, replace(engine, batch_size=2, ubatch_size=2), 256, 1)
        if not trial.copies_cells:
            return Context(model, engine, size, 1, num_snapshots=most)
        trial.decode([0], [0], 0)
        num_states = cache_room() // _SHARE_OF_MEMORY // len(trial.save_state(0))
        del trial
        num_ids = max(2, min(num_ids + 1, num_states))  # The KV store needs one of its own.
        num_snapshots = max(0, min(most, num_states // num_ids - 1))
        return Context(model, engine, size, num_ids, num_snapshots=num_snapshots)

    def max_requests(self, num_ids: int) -> int:
        return num_ids

    def max_undone(self, num_pending: int) -> int:
        return self._context.num_snapshots + 1 - num_pending

    def undoer(self, sequence: int, length: int) -> Callable[[], object]:
        context = self._context
        state = context.save_state(sequence) if length else None

        def undo() -> None:
            if state is not None:
                context.restore_state(sequence, state)
            context.truncate(length, sequence)

        return undo


def kind_of(model: GgufModel, *, is_head: bool = False) -> type[Attention]:
    """A head's own layers only attend, even where they are in a hybrid model's file."""
    if model.is_recurrent and not is_head:
        return Recurrent
    return SlidingWindow if model.window else Attention
