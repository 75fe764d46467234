"""A draft head's context: each token comes with a hidden state, and leaves one."""

import ctypes
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lookup_base.errors import EngineError
from lookup_cli.llama.context import Context, float_rows
from lookup_cli.llama.gguf_model import GgufModel
from lookup_cli.llama.heads import HeadFacts
from lookup_cli.llama.logits import Floats
from lookup_cli.llama.native import first_error, llama
from lookup_cli.llama.native_context import MTP, Role
from lookup_cli.llama.settings import Engine

_MAX_UNFUSED = 64


class HeadContext(Context):
    def __init__(
        self, main: GgufModel, facts: HeadFacts, engine: Engine, size: int, num_sequences: int
    ) -> None:
        self.facts = facts
        # The head reaches the main model's weights through a context, which must outlive it.
        small = replace(engine, batch_size=2, ubatch_size=2)
        self._lender = Context(main, small, 256, 1) if facts.borrows else None
        role = Role(facts.kind, self._lender.handle if self._lender else None)
        if facts.path == main.path:
            model = main
            main.backend.take_weights(main.handle, main.path, role)
        else:
            model = GgufModel(facts.path, engine, role)
        super().__init__(model, engine, size, num_sequences, role)
        self.width: int = llama.llama_model_n_embd_out(model.handle)
        self.inputs = np.zeros((self.max_batch, self.width), np.float32)  # For the next decode.
        self._num_rows = 0
        self._batch.embd = self.inputs.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        llama.llama_set_embeddings_nextn(self.handle, True, True)

    def decode(
        self,
        tokens: Sequence[int],
        positions: Sequence[int],
        outputs: int | Sequence[bool],
        sequences: Sequence[Sequence[int]] | None = None,
    ) -> Floats:
        """The wanted tokens come last. A head's graph gives its first rows, so ask for them all."""
        num_wanted, self._num_rows = int(np.sum(outputs)), len(tokens)
        logits = super().decode(tokens, positions, num_wanted and len(tokens), sequences)
        return logits[len(logits) - num_wanted :]

    def outputs(self, count: int) -> Floats:
        """The states after the last tokens of the last batch."""
        start = llama.llama_get_embeddings_nextn(self.handle)
        return float_rows(start, self._num_rows, self.width)[self._num_rows - count :].copy()

    def prepare(self, main: Context) -> None:
        """Have the main model give out the states that this head reads."""
        for layer in self.facts.layers or [None]:
            main.expose(layer)

    def states(self, main: Context, rows: slice) -> Floats:
        """What to keep of these tokens of the main model's last decode, for `inputs_from`."""
        if self.facts.kind == MTP:
            return main.exposed(None, rows.stop)[rows].copy()
        layers = np.stack([main.exposed(layer, rows.stop)[rows] for layer in self.facts.layers], 1)
        # EAGLE-3's feature fusion costs a pass, so a step's few rows wait until the head drafts.
        return layers if len(layers) <= _MAX_UNFUSED else self._fused(layers)

    def inputs_from(self, states: Sequence[Floats]) -> list[Floats]:
        unfused = [state for state in states if state.ndim > 1]
        fused = iter(self._fused(np.array(unfused)) if unfused else ())
        return [next(fused) if state.ndim > 1 else state for state in states]

    def _fused(self, layers: Floats) -> Floats:
        starts = range(0, len(layers), self.prompt_batch)
        return np.vstack([self._encoded(layers[at : at + self.prompt_batch]) for at in starts])

    def _encoded(self, features: Floats) -> Floats:
        batch, wanted = llama.llama_batch(), np.ones(len(features), np.int8)
        batch.n_tokens = self._num_rows = len(features)
        batch.embd = features.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        batch.logits = wanted.ctypes.data_as(ctypes.POINTER(ctypes.c_int8))
        with self.model.reading_weights():
            status = llama.llama_encode(self.handle, batch)
        if status:
            raise EngineError(self.model.path, f"a step failed: {first_error()}")
        return self.outputs(len(features))
