"""A llama.cpp context: its KV cache, and batches decoded into it."""

import ctypes
import itertools
from collections.abc import Sequence
from ctypes import c_bool, c_int32, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cache_formats.support.errors import EngineError
from lookup_cli.llama.exactness import EXACT
from lookup_cli.llama.gguf_model import GgufModel
from lookup_cli.llama.lifetimes import free_with
from lookup_cli.llama.native import first_error, llama
from lookup_cli.llama.native_context import (
    HAS_OPENMP,
    Role,
    check_elementwise_weights,
    ggml,
    has_plain_memory,
    ignores_outputs,
    new_context,
    small_graph,
)
from lookup_cli.llama.settings import Engine


class _Params(ctypes.Structure):
    _fields_ = (
        ("cores", c_bool * 512),
        ("num_threads", c_int32),
        ("priority", c_int32),
        ("poll", c_int32),
        ("is_strict", c_bool),
        ("is_paused", c_bool),
    )


class ThreadPool:
    """One for a context. Without OpenMP, ggml would start new threads for every step."""

    def __init__(self, context: int, num_threads: int) -> None:
        # Idle threads sleep at once, since a draft model's pool wants the same cores.
        params = _Params(num_threads=num_threads, poll=0)
        self._pool = ggml.function("ggml_threadpool_new", c_void_p, c_void_p)(ctypes.byref(params))
        attach = ggml.function("llama_attach_threadpool", None, c_void_p, c_void_p, c_void_p)
        attach(context, self._pool, self._pool)

    def free(self) -> None:
        """Call this only after the pool's context has been freed."""
        ggml.function("ggml_threadpool_free", None, c_void_p)(self._pool)


State = NDArray[np.uint8]
SPARE_ID = 0  # Saved cells pass through it, since llama.cpp saves and loads only whole sequences.
_GPU_OUTPUTS = 128  # The most tokens with logits in a step, since their room comes out of the card.
_TRIAL_TOKENS = 70  # llama.cpp changes some of its methods at 64.

_STATE_ONLY = llama.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY


class Context:
    def __init__(
        self,
        model: GgufModel,
        engine: Engine,
        size: int,
        num_sequences: int,
        role: Role | None = None,
        *,
        num_snapshots: int = 0,
    ) -> None:
        self.model, self.is_recurrent = model, model.is_recurrent and not role
        self._kept: list[object] = [model]  # What must outlive the context.
        self.num_sequences = self.max_texts = num_sequences
        # A GPU's memory is dear, and a row of logits takes up to a megabyte.
        is_bounded = model.backend.placement.uses_gpu and not role
        self._bound_on_outputs = max(_GPU_OUTPUTS, num_sequences) if is_bounded else 0
        self.handle = self._open(engine, size, role, num_snapshots)
        most = max(engine.num_threads, engine.num_batch_threads)
        self._pool = None if HAS_OPENMP else ThreadPool(self.handle, most)
        free_with(self, free_context, self.handle, self._kept, self._pool)
        nodes = [] if role else small_graph(self.handle)
        check_elementwise_weights(nodes, model.path)
        self._ignores_outputs = ignores_outputs(nodes)
        self._claims = model.backend.take_cache(self.handle, self._bound_on_outputs)
        self.exactness = model.backend.exactness_of(self.handle)
        self.threads = self._most_threads = (engine.num_threads, engine.num_batch_threads)
        self._yields_cores = False
        self.copies_cells = has_plain_memory(self.handle)
        self.window: int = 0 if self.is_recurrent else model.window

        self.size = size
        self.num_snapshots: int = llama.llama_n_rs_seq(self.handle)
        self.max_batch: int = llama.llama_n_batch(self.handle)
        self.max_outputs = min(self.max_batch, self._bound_on_outputs or self.max_batch)
        self.prompt_batch: int = llama.llama_n_ubatch(self.handle)
        self.vocabulary_size = model.vocabulary_size
        self.num_decoded = 0
        self._exposed: set[int | None] = set()
        self._allocate_batch()
        self._no_state = self.save_state(0) if self.is_recurrent and self.copies_cells else None
        # Sparse attention changes only in long contexts, where no short trial would see it.
        if self.exactness.is_in_doubt and self.copies_cells and not role and self.max_batch > 8:
            self.exactness = EXACT if _passes_trial(self) else self.exactness
        # Only where no result depends on the number of threads.
        self._yields_cores = self.exactness.keeps_branches and not engine.has_chosen_threads

    def _open(self, engine: Engine, size: int, role: Role | None, num_snapshots: int) -> int:
        sizes = size, self.num_sequences
        handle = new_context(
            self.model.weights,
            engine,
            *sizes,
            role,
            num_snapshots,
            max_outputs=self._bound_on_outputs,
        )
        self._memory = llama.llama_get_memory(handle)
        self.num_sequences = self.max_texts = llama.llama_n_seq_max(handle)
        return handle

    def decode(
        self,
        tokens: Sequence[int],
        positions: Sequence[int],
        outputs: int | Sequence[bool],
        sequences: Sequence[Sequence[int]] | None = None,
    ) -> NDArray[np.float32]:
        """Evaluate tokens, in sequence 0 by default. Return the logits after some of them.

        `outputs` marks those, or counts them from the end. The logits are a view, which lasts until
        the next call.
        """
        size = len(tokens)
        if size > self.max_batch:
            raise EngineError(self.model.path, f"{size} tokens do not fit -b {self.max_batch}")
        self._tokens[:size], self._positions[:size] = tokens, positions
        if isinstance(outputs, int):
            outputs = [False] * (size - outputs) + [True] * outputs
        self._wants_logits[:size], num_outputs = outputs, sum(outputs)
        if picks_rows := self._ignores_outputs and 0 < num_outputs < size:
            self._wants_logits[:size], num_outputs = True, size
        if num_outputs > self.max_outputs:
            raise EngineError(self.model.path, f"a step has room for {self.max_outputs} outputs")
        self._num_sequences[:size] = 1
        self._sequences[:size, 0] = [ids[0] for ids in sequences] if sequences else 0
        for row, ids in enumerate(sequences or ()):
            if len(ids) > 1:
                self._num_sequences[row], self._sequences[row, : len(ids)] = len(ids), ids
        self._batch.n_tokens = size
        if self._yields_cores:
            self._fit_threads()
        with self.model.reading_weights():
            status = self._run_batch(size)
        if status:
            cause = "its context is full" if status == 1 else first_error()
            raise EngineError(self.model.path, f"a step failed: {cause}")
        self.num_decoded += size
        if not num_outputs:
            llama.llama_synchronize(self.handle)
            return np.empty((0, self.vocabulary_size), np.float32)
        rows = float_rows(llama.llama_get_logits(self.handle), num_outputs, self.vocabulary_size)
        return rows[np.flatnonzero(outputs)] if picks_rows else rows

    def _run_batch(self, size: int) -> int:
        return int(llama.llama_decode(self.handle, self._batch))

    def expose(self, layer: int | None) -> None:
        """From now on keep a layer's input for each token. None is the state after the last."""
        if layer not in self._exposed:
            self._exposed.add(layer)
            if self._is_past_the_last(layer):
                llama.llama_set_embeddings_nextn(self.handle, True, False)
            else:
                llama.llama_set_embeddings_layer_inp(self.handle, layer, True)

    def exposed(self, layer: int | None, num_tokens: int) -> NDArray[np.float32]:
        """A view of those states for the last decode's first tokens."""
        if self._is_past_the_last(layer):
            width = llama.llama_model_n_embd_out(self.model.handle)
            return float_rows(llama.llama_get_embeddings_nextn(self.handle), num_tokens, width)
        start = llama.llama_get_embeddings_layer_inp(self.handle, layer)
        return float_rows(start, num_tokens, llama.llama_model_n_embd(self.model.handle))

    def _is_past_the_last(self, layer: int | None) -> bool:
        return layer in (None, llama.llama_model_n_layer(self.model.handle))

    def truncate(self, length: int, sequence: int = 0) -> bool:
        """Cut a sequence short. A recurrent state refuses, unless it has a snapshot from there."""
        return bool(llama.llama_memory_seq_rm(self._memory, sequence, length, -1))

    def rewind(self, sequence: int, length: int) -> bool:
        """Cut a sequence short, and say whether it has all that the next token attends to."""
        if not self.truncate(length, sequence):
            return False
        if self.length_of(sequence) != length:
            return False
        return self.has_cells_from(sequence, max(0, length - self.window + 1))

    def length_of(self, sequence: int) -> int:
        return int(llama.llama_memory_seq_pos_max(self._memory, sequence)) + 1

    def has_cells_from(self, sequence: int, position: int) -> bool:
        """Cells that have left a sliding window may have been written over, the earliest first."""
        return not self.window or llama.llama_memory_seq_pos_min(self._memory, sequence) <= position

    def clear(self) -> None:
        llama.llama_memory_clear(self._memory, False)

    def adopt(self, source: int, target: int, length: int) -> None:
        """Replace `target`'s cells from position `length` on with those of `source`."""
        if source != target:
            self.truncate(length, target)
            llama.llama_memory_seq_cp(self._memory, source, target, length, -1)

    def fork(self, source: int, target: int, length: int) -> None:
        llama.llama_memory_seq_cp(self._memory, source, target, 0, length)

    def save_state(self, sequence: int) -> State:
        """Copy a sequence's recurrent state, without its cells."""
        return self._save(sequence, _STATE_ONLY)

    def restore_state(self, sequence: int, state: State) -> None:
        if not self._load(sequence, state, _STATE_ONLY):
            raise EngineError(self.model.path, f"cannot restore its state: {first_error()}")

    def drop_state(self, sequence: int) -> None:
        """Forget a sequence's recurrent state, if any. Then its cells can be cut anywhere."""
        if self._no_state is not None:
            self.restore_state(sequence, self._no_state)

    def save_cells(self, sequence: int, start: int, end: int) -> State:
        """Copy a range of a sequence's cells, without its state."""
        llama.llama_memory_seq_cp(self._memory, sequence, SPARE_ID, start, end)
        try:
            self.drop_state(SPARE_ID)
            return self._save(SPARE_ID, 0)
        finally:
            self.truncate(0, SPARE_ID)

    def load_cells(self, sequence: int, cells: State) -> bool:
        """Add saved cells to a sequence, and return whether they fitted."""
        if has_loaded := self._load(SPARE_ID, cells, 0):
            llama.llama_memory_seq_cp(self._memory, SPARE_ID, sequence, -1, -1)
        self.truncate(0, SPARE_ID)
        return has_loaded

    def _save(self, sequence: int, flags: int) -> State:
        size = llama.llama_state_seq_get_size_ext(self.handle, sequence, flags)
        state = np.empty(size, np.uint8)
        start = state.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
        if llama.llama_state_seq_get_data_ext(self.handle, start, size, sequence, flags) != size:
            raise EngineError(self.model.path, f"cannot save its state: {first_error()}")
        return state

    def _load(self, sequence: int, state: State, flags: int) -> bool:
        start = state.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
        return bool(
            llama.llama_state_seq_set_data_ext(self.handle, start, len(state), sequence, flags)
        )

    def _fit_threads(self) -> None:
        free = self.model.backend.free_cores.count()
        threads = (min(free, self._most_threads[0]), min(free, self._most_threads[1]))
        if threads != self.threads:
            llama.llama_set_n_threads(self.handle, *threads)
            self.threads = threads

    def _allocate_batch(self) -> None:
        """Build llama.cpp's batch over numpy arrays, so that it is filled without a loop."""
        self._tokens, self._positions, self._num_sequences = np.zeros((3, self.max_batch), np.int32)
        self._wants_logits = np.zeros(self.max_batch, np.int8)
        self._sequences = np.zeros((self.max_batch, self.num_sequences), np.int32)
        self._sequence_pointers = np.arange(self.max_batch, dtype=np.uintp)
        self._sequence_pointers *= self._sequences.strides[0]
        self._sequence_pointers += self._sequences.ctypes.data
        self._batch = llama.llama_batch()
        types = dict(llama.llama_batch._fields_)
        for name, array in (
            ("token", self._tokens),
            ("pos", self._positions),
            ("n_seq_id", self._num_sequences),
            ("seq_id", self._sequence_pointers),
            ("logits", self._wants_logits),
        ):
            setattr(self._batch, name, array.ctypes.data_as(types[name]))


# One fixed array type: ctypes would keep a new class for each size, for ever.
_AnyFloats = ctypes.c_float * (1 << 36)


def float_rows(start: Any, num_rows: int, width: int) -> NDArray[np.float32]:
    buffer: Any = _AnyFloats.from_address(ctypes.addressof(start.contents))
    return np.frombuffer(buffer, np.float32, num_rows * width).reshape(num_rows, width)


def free_context(handle: object, _kept: object, pool: ThreadPool | None) -> None:
    llama.llama_free(handle)
    if pool:
        pool.free()


def _passes_trial(context: Context) -> bool:
    """Whether batches of several sizes give the bits of single steps, on random tokens."""
    size = min(_TRIAL_TOKENS, context.max_batch)
    tokens = np.random.default_rng(0).integers(context.vocabulary_size, size=size).tolist()

    def logits(*cuts: int) -> Any:
        runs = (range(start, stop) for start, stop in itertools.pairwise((0, *cuts)))
        found = [context.decode(tokens[r.start : r.stop], r, len(r))[:9].copy() for r in runs]
        context.clear()
        return np.vstack(found)[:9]

    alone = logits(*range(1, 10))
    return all(np.array_equal(alone, logits(*cuts)) for cuts in ((2, 5, 9), (9,), (size,)))
