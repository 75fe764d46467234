"""The kinds of memory that a model can have, and all that differs between them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from lookup_cli.kv.slot import BLOCK, Slot
from lookup_cli.llama.context import Context
from lookup_cli.llama.gguf_model import GgufModel
from lookup_cli.llama.gpus.footprint import SERVERS_TEXTS
from lookup_cli.llama.machine import free_memory
from lookup_cli.llama.relabeled_context import HybridContext, WindowContext
from lookup_cli.llama.settings import DEFAULT_CONTEXT, MAX_BRANCHES, Engine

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
        self.parks_tails = self.keeps_branches and not self.has_state

    @staticmethod
    def num_ids(num_requests: int, num_branches: int) -> int:
        return min(max(DEFAULT_IDS, 2 * num_requests, num_branches), MAX_BRANCHES)

    @staticmethod
    def new_context(
        model: GgufModel, engine: Engine, size: int, num_ids: int, is_draft: bool
    ) -> Context:
        return Context(model, engine, size, num_ids)

    def max_requests(self, num_ids: int) -> int:
        """Half of the ids are for branches."""
        return min(self._context.num_sequences // 2, self._context.max_texts)

    def max_undone(self, num_pending: int) -> int:
        """Return the most drafted tokens that can be taken back one by one."""
        return 1 << 30

    def undoer(self, sequence: int, length: int) -> Callable[[], object]:
        """Return what takes a sequence back to where it is now, however far it has gone by then."""
        return partial(self._context.truncate, length, sequence)

    def drop_later_state(self, sequence: int) -> None:
        """A sequence is about to be cut short. Forget a state that cannot go back with it."""
        self._context.drop_state(sequence)

    def make_room(self, slots: Sequence[Slot], num_cells: int) -> None:
        """Free what, besides the cells that the slots count, so many more tokens need."""


class WholeWindows(Attention):
    """Sliding layers that keep every cell. llama.cpp saves only those near a sequence's end."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.block_size, self.parks_tails = min(BLOCK, context.window), False


class SlidingWindow(Attention):
    """Sliding layers keep a window for each slot, which is saved in checkpoints as a state is."""

    has_state = True
    _context: WindowContext

    @staticmethod
    def new_context(
        model: GgufModel, engine: Engine, size: int, num_ids: int, is_draft: bool
    ) -> Context:
        return WindowContext(model, engine, size, num_ids, _num_windows(model, engine, size))

    def drop_later_state(self, sequence: int) -> None:
        """A window goes back for as far as its earlier cells are still there."""

    def make_room(self, slots: Sequence[Slot], num_cells: int) -> None:
        self._context.make_room({slot.id: slot.length for slot in slots}, num_cells)


def _num_windows(model: GgufModel, engine: Engine, size: int) -> int:
    """Without -np: llama-server's four, or more while they are small beside the context."""
    most = SERVERS_TEXTS if model.backend.placement.uses_gpu else 16
    return engine.parallel or min(max(SERVERS_TEXTS, size // (16 * model.window)), most)


def _num_states(model: GgufModel, engine: Engine, state_bytes: int) -> int:
    """A GPU has room for llama-server's states, and further ones take half of what it has left."""
    if (placement := model.backend.placement).context:
        return (engine.parallel or SERVERS_TEXTS) + max(0, placement.spare) // 2 // state_bytes
    return free_memory() // _SHARE_OF_MEMORY // state_bytes


class Hybrid(Attention):
    """Cells, and a recurrent state of our own. A step's tokens are held aside from the state.

    So drafts are trees, and rejected tokens are only forgotten. kernels/recurrent/states.py has it.
    """

    has_state = True
    _context: HybridContext

    @staticmethod
    def new_context(
        model: GgufModel, engine: Engine, size: int, num_ids: int, is_draft: bool
    ) -> Context:
        context = HybridContext(model, engine, size, num_ids)
        num_states = _num_states(model, engine, context.states.state_bytes)
        context.max_texts = max(1, min(engine.max_parallel, num_states))
        return context

    def undoer(self, sequence: int, length: int) -> Callable[[], object]:
        """While it exists, the state takes in no later token."""
        context, text = self._context, self._context.text_of(sequence)

        def undo() -> None:
            context.put_text(sequence, text.prefix(length))
            context.truncate(length, sequence)

        return undo


class Recurrent(Attention):
    """llama.cpp's state for each sequence id, beside any cells. It can go back only to a copy.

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
        trial = _trial(model, engine)
        if not trial.copies_cells:
            return Context(model, engine, size, 1, num_snapshots=most)
        trial.decode([0], [0], 0)
        num_states = _num_states(model, engine, len(trial.save_state(0)))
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


def kind_of(model: GgufModel, engine: Engine, *, is_draft: bool, is_head: bool) -> type[Attention]:
    """A head's own layers only attend, even where they are in a hybrid model's file."""
    if model.is_recurrent and not is_head:
        return Hybrid if HybridContext.fits(_trial(model, engine)) else Recurrent
    if not model.window:
        return Attention
    if engine.swa_full:
        return WholeWindows
    # A draft model's guesses grow over several passes, so its cells must last.
    size = (
        engine.ctx_size
        or model.backend.placement.context
        or min(model.trained_context or DEFAULT_CONTEXT, DEFAULT_CONTEXT)
    )
    num_cells = _num_windows(model, engine, size) * model.window + engine.ubatch_size
    saves = not is_draft and num_cells < size and WindowContext.fits(_trial(model, engine))
    return SlidingWindow if saves else WholeWindows


def may_need_chains(model: GgufModel) -> bool:
    """For a model without its weights, whose graph alone would tell whether it verifies trees."""
    return model.is_recurrent


def _trial(model: GgufModel, engine: Engine) -> Context:
    return Context(model, replace(engine, batch_size=2, ubatch_size=2), 256, 1)
