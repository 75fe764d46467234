"""Contexts with more sequence ids than llama.cpp knows of. kernels/ggml/labels.py says how.

Only the id 0 can be saved or loaded, so everything else is copied by way of it.
"""

import ctypes
from collections.abc import Mapping
from ctypes import c_void_p
from dataclasses import replace

import numpy as np

from lookup_cli.kernels import survey
from lookup_cli.kernels.ggml.labels import Labels
from lookup_cli.kernels.recurrent.states import States, Text
from lookup_cli.llama.context import SPARE_ID, Context, State
from lookup_cli.llama.gguf_model import GgufModel
from lookup_cli.llama.native import llama
from lookup_cli.llama.native_context import Role, ggml, memory_kind, new_context, operations
from lookup_cli.llama.settings import Engine


class _Relabeled(Context):
    _MEMORY: bytes  # The name of llama.cpp's class.
    _CACHE_GETTERS: tuple[str, ...]  # Its methods, and those of its batches' contexts, by symbol.
    _PART_GETTERS: tuple[str, ...]

    @classmethod
    def fits(cls, trial: Context) -> bool:
        has_symbols = all(
            hasattr(ggml.library, it) for it in cls._CACHE_GETTERS + cls._PART_GETTERS
        )
        is_ours = trial.model.backend.isa is not None
        return is_ours and has_symbols and memory_kind(trial.handle) == cls._MEMORY

    def _open_relabeled(self, engine: Engine, size: int, num_native: int) -> tuple[int, list[int]]:
        """Return the context, and its memory's parts. The labels are those of a single ubatch."""
        model, most = self.model, min(engine.batch_size, engine.ubatch_size)
        engine = replace(engine, batch_size=most, ubatch_size=most)
        handle = new_context(
            model.weights,
            engine,
            size,
            num_native,
            keeps_all_cells=False,
            max_outputs=self._bound_on_outputs,
        )
        self._memory, self._labels = llama.llama_get_memory(handle), Labels()
        getters = (ctypes.cast(ggml.library[name], c_void_p) for name in self._CACHE_GETTERS)
        assert model.backend.isa, "`fits` has found our kernels"
        self._labels.wrap(self._memory, [it.value or 0 for it in getters], model.backend.isa)
        # llama.cpp reads the last batch's distinct ids again, so they have a lasting place.
        self._distinct = np.zeros(self.num_sequences, np.int32)
        self._labels.distinct = self._distinct.ctypes.data
        self._kept += self._labels, self._distinct
        parts = [
            ggml.function(name, c_void_p, c_void_p)(self._memory) for name in self._PART_GETTERS
        ]
        return handle, parts

    def _run_batch(self, size: int) -> int:
        # A model for images reads three coordinates, and a fourth that is zero for text.
        positions = np.zeros((4, size), np.int32)
        positions[:3], labels = self._positions[:size], self._labels
        labels.positions = positions.ctypes.data
        labels.num_sequences = self._num_sequences.ctypes.data
        labels.sequences = self._sequence_pointers.ctypes.data
        distinct = sorted({it for ids in self._ids(size) for it in ids})
        self._distinct[: len(distinct)], labels.num_distinct = distinct, len(distinct)
        batch = llama.llama_batch(n_tokens=size, token=self._batch.token, logits=self._batch.logits)
        return int(llama.llama_decode(self.handle, batch))

    def _ids(self, size: int) -> list[list[int]]:
        rows = zip(self._sequences, self._num_sequences[:size].tolist(), strict=False)
        return [ids[:count].tolist() for ids, count in rows]


class HybridContext(_Relabeled):
    """Its recurrent states are our own, so a batch may hold trees, and any draft can go back."""

    _MEMORY = b"19llama_memory_hybrid"
    _CACHE_GETTERS = ("_ZNK27llama_memory_hybrid_context8get_attnEv",)
    _PART_GETTERS = (
        "_ZNK19llama_memory_hybrid12get_mem_attnEv",
        "_ZNK19llama_memory_hybrid12get_mem_recrEv",
    )

    @classmethod
    def fits(cls, trial: Context) -> bool:
        """A GPU that runs a layer, if only for a long prompt, would not find its state."""
        if trial.model.backend.placement.uses_gpu:
            return False
        return super().fits(trial) and bool(survey.recurrent_layers(ggml, operations(trial.handle)))

    def _open(self, engine: Engine, size: int, role: Role | None, num_snapshots: int) -> int:
        handle, (self._memory, self._unused) = self._open_relabeled(engine, size, 1)
        layers, isa = survey.recurrent_layers(ggml, operations(handle)), self.model.backend.isa
        assert layers and isa, "`fits` has found them"
        self.states = States(layers, isa)
        self._kept.append(self.states)
        return handle

    def _run_batch(self, size: int) -> int:
        sequences, status = self._ids(size), -1
        positions, has_output = self._positions[:size].tolist(), self._wants_logits[:size].tolist()
        try:
            self.states.plan(positions, sequences, has_output)
            status = super()._run_batch(size)
        finally:
            self.states.end_pass()
            llama.llama_memory_clear(self._unused, False)
            for ids in sequences if status else ():  # The plan has taken them past their states.
                for sequence in ids:
                    self.drop_state(sequence)
        return status

    def truncate(self, length: int, sequence: int = 0) -> bool:
        if (text := self.states.texts.get(sequence)) and length < max(1, text.length):
            if (shorter := text.prefix(length) if length else None) is None and length:
                return False
            self.put_text(sequence, shorter)
        return super().truncate(length, sequence)

    def length_of(self, sequence: int) -> int:
        text = self.states.texts.get(sequence)
        return min(super().length_of(sequence), text.length if text else 0)

    def clear(self) -> None:
        super().clear()
        self.states.texts.clear()

    def adopt(self, source: int, target: int, length: int) -> None:
        super().adopt(source, target, length)
        self.put_text(target, self.text_of(source))

    def fork(self, source: int, target: int, length: int) -> None:
        super().fork(source, target, length)
        text = self.states.texts.get(source)
        self.put_text(target, text and text.prefix(length))

    def text_of(self, sequence: int) -> Text:
        """Return where the sequence is now. While that is kept, it can go back there."""
        return self.states.text_of(sequence).copy()

    def put_text(self, sequence: int, text: Text | None) -> None:
        self.states.texts.pop(sequence, None)
        if text:
            self.states.texts[sequence] = text

    def save_state(self, sequence: int) -> State:
        return self.states.save(sequence)

    def restore_state(self, sequence: int, state: State) -> None:
        self.states.restore(sequence, state)


class WindowContext(_Relabeled):
    """Its sliding layers have cells for a few windows and one batch. A window is a text's state."""

    _MEMORY = b"19llama_kv_cache_iswa"
    _CACHE_GETTERS = (
        "_ZNK27llama_kv_cache_iswa_context8get_baseEv",
        "_ZNK27llama_kv_cache_iswa_context7get_swaEv",
    )
    _PART_GETTERS = ("_ZNK19llama_kv_cache_iswa8get_baseEv", "_ZNK19llama_kv_cache_iswa7get_swaEv")

    def __init__(
        self, model: GgufModel, engine: Engine, size: int, num_sequences: int, num_windows: int
    ) -> None:
        self._num_windows = num_windows
        super().__init__(model, engine, size, num_sequences)

    @classmethod
    def fits(cls, trial: Context) -> bool:
        """Cells are used again in any order, which changes the sums of llama.cpp's attention."""
        exactness, uses_gpu = trial.exactness, trial.model.backend.placement.uses_gpu
        loses_nothing = exactness.keeps_branches or exactness.is_in_doubt or uses_gpu
        # Llama 4's chunks are no window: llama.cpp saves only the last one's cells.
        slides = trial.model.metadata("general.architecture") != "llama4"
        return super().fits(trial) and loses_nothing and slides

    def _open(self, engine: Engine, size: int, role: Role | None, num_snapshots: int) -> int:
        handle, (self._whole, self._sliding) = self._open_relabeled(engine, size, self._num_windows)
        self.max_texts = llama.llama_n_seq_max(handle)
        return handle

    def fork(self, source: int, target: int, length: int) -> None:
        """A cell that two sequences hold cannot be used again, so only the window is shared."""
        llama.llama_memory_seq_cp(self._whole, source, target, 0, length)
        llama.llama_memory_seq_cp(self._sliding, source, target, self._first_seen(length), length)

    def make_room(self, lengths: Mapping[int, int], num_cells: int) -> None:
        """Cut these sequences to their windows, if the cells before them are needed.

        Until then, those cells let a text go back further.
        """
        firsts = {it: llama.llama_memory_seq_pos_min(self._sliding, it) for it in lengths}
        num_used = sum(self.length_of(it) - first for it, first in firsts.items() if first >= 0)
        if num_used + num_cells > self.max_texts * self.window + self.max_batch:
            for sequence, length in lengths.items():
                llama.llama_memory_seq_rm(self._sliding, sequence, 0, self._first_seen(length))

    def save_state(self, sequence: int) -> State:
        llama.llama_memory_seq_cp(self._sliding, sequence, SPARE_ID, -1, -1)
        try:
            return super().save_state(SPARE_ID)
        finally:
            self.drop_state(SPARE_ID)

    def restore_state(self, sequence: int, state: State) -> None:
        self.drop_state(sequence)
        try:
            super().restore_state(SPARE_ID, state)
            llama.llama_memory_seq_cp(self._sliding, SPARE_ID, sequence, -1, -1)
        finally:
            self.drop_state(SPARE_ID)

    def drop_state(self, sequence: int) -> None:
        llama.llama_memory_seq_rm(self._sliding, sequence, -1, -1)

    def _first_seen(self, length: int) -> int:
        return max(0, length - self.window + 1)
