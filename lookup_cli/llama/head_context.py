"""A draft head's context, which takes the main model's hidden states as well as tokens."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from cache_formats.support.errors import EngineError, InputError
from lookup_cli.llama.context import Context, float_rows
from lookup_cli.llama.gguf_model import GgufModel
from lookup_cli.llama.gpus.devices import gpus
from lookup_cli.llama.heads.facts import HeadFacts
from lookup_cli.llama.logits import Floats
from lookup_cli.llama.native import first_error, llama
from lookup_cli.llama.native_context import Role
from lookup_cli.llama.settings import Engine

_FLOATS, _INTEGERS = ctypes.POINTER(ctypes.c_float), ctypes.POINTER(ctypes.c_int32)


class HeadWeights:
    def __init__(self, main: GgufModel, facts: HeadFacts, engine: Engine) -> None:
        # Our kernels would claim the weights that the head borrows, and so change the model's
        # logits.
        engine = engine if main.backend.isa else replace(engine, kernels="llama")
        # It needs the devices that hold those weights, and must not upload any that were packed.
        layout = main.backend.placement.layout
        names = [gpu.name for gpu in gpus()] if layout.devices is None else layout.devices
        engine = replace(engine, devices=",".join(names) or "none")
        self.facts, self.engine = facts, engine
        # The head reaches the main model's weights through a context, which must outlive it.
        small = replace(engine, batch_size=2, ubatch_size=2)
        self.lender = Context(main, small, 256, 1) if facts.borrows else None
        role = self.role(self.lender)
        if facts.path == main.path:
            self.model = main
            main.backend.take_weights(main.weights, role)
        else:
            self.model = GgufModel(facts.path, engine, role)

    def role(self, lender: Context | None) -> Role:
        return Role(not self.facts.kind.reads_layers, lender.handle if lender else None)


class HeadContext(Context):
    """Each token comes with a hidden state, and leaves one."""

    def __init__(
        self, weights: HeadWeights, size: int, num_sequences: int, lender: Context | None = None
    ) -> None:
        """A head that attends to the main model's KV cache gets that context as `lender`."""
        self.facts, self.lender = weights.facts, lender or weights.lender
        super().__init__(
            weights.model, weights.engine, size, num_sequences, weights.role(self.lender)
        )
        self.width: int = llama.llama_model_n_embd_out(self.model.handle)
        self.num_layers: int = llama.llama_model_n_layer_nextn(self.model.handle)
        self._num_rows = 0
        self._take_inputs(self.width)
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

    def fuse(self, layers: Floats) -> Floats:
        """Run the head's encoder, which makes one state of those of several layers."""
        starts = range(0, len(layers), self.prompt_batch)
        return np.vstack([self._encoded(layers[at : at + self.prompt_batch]) for at in starts])

    def _take_inputs(self, width: int) -> None:
        self.inputs = np.zeros((self.max_batch, width), np.float32)  # For the next decode.
        self._batch.embd = self.inputs.ctypes.data_as(_FLOATS)

    def _encoded(self, features: Floats) -> Floats:
        batch, wanted = llama.llama_batch(), np.ones(len(features), np.int8)
        batch.n_tokens = self._num_rows = len(features)
        batch.embd = features.ctypes.data_as(_FLOATS)
        batch.logits = wanted.ctypes.data_as(ctypes.POINTER(ctypes.c_int8))
        with self.model.reading_weights():
            status = llama.llama_encode(self.handle, batch)
        if status:
            raise EngineError(self.model.path, f"a step failed: {first_error()}")
        return self.outputs(len(features))


class LayeredContext(HeadContext):
    """Several MTP layers, one for each drafted place. They share cells, but not keys and values."""

    def decode(
        self,
        tokens: Sequence[int],
        positions: Sequence[int],
        outputs: int | Sequence[bool],
        sequences: Sequence[Sequence[int]] | None = None,
    ) -> Floats:
        """One sequence's tokens. A prefill runs every layer, and a draft that of its last place."""
        last = min(len(tokens), self.num_layers) - 1
        for layer in [last] if np.sum(outputs) else range(self.num_layers):
            self.truncate(positions[0], sequences[0][0] if sequences else 0)
            llama.llama_set_nextn_layer_offset(self.handle, layer)
            logits = super().decode(tokens, positions, outputs, sequences)
        return logits


class BlockContext(HeadContext):
    """A prefill writes the main model's states to the KV cache. A block has tokens alone."""

    def __init__(self, weights: HeadWeights, size: int, num_sequences: int) -> None:
        super().__init__(weights, size, num_sequences)
        self.mask: int = llama.llama_vocab_mask(llama.llama_model_get_vocab(self.model.handle))
        if not 0 <= self.mask < self.vocabulary_size:
            raise InputError(f"{self.model.path}: is a block head without a mask token")
        self.lattice_width = int(self.model.metadata("dflash.selector_top_k") or 0)
        self._take_inputs(self.facts.input_width)
        # With M-RoPE, a state has four positions: three times its own, and a zero.
        self._positions = np.zeros(4 * self.max_batch, np.int32)
        self._batch.pos = self._positions.ctypes.data_as(_INTEGERS)
        llama.llama_set_causal_attn(
            self.handle, self.model.metadata("dflash.attention.causal") == "true"
        )

    def decode(
        self,
        tokens: Sequence[int],
        positions: Sequence[int],
        outputs: int | Sequence[bool],
        sequences: Sequence[Sequence[int]] | None = None,
    ) -> Floats:
        is_block, size = bool(np.sum(outputs)), len(tokens)
        self._batch.token = self._tokens.ctypes.data_as(_INTEGERS) if is_block else None
        self._batch.embd = None if is_block else self.inputs.ctypes.data_as(_FLOATS)
        self._positions[size : 4 * size] = [*positions, *positions, *[0] * size]
        return super().decode(tokens, positions, outputs, sequences)


_MAX_UNFUSED = 64


class Tap:
    def __init__(self, facts: HeadFacts, model: GgufModel) -> None:
        """`model` holds the head's weights."""
        self.facts, self.model, self._layers = facts, model, facts.layers or [None]

    def prepare(self, main: Context) -> None:
        """Have the main model give out the states that this head reads."""
        for layer in self._layers:
            main.expose(layer)

    def states(self, main: Context, rows: slice) -> Floats:
        """What to keep of these tokens of the main model's last decode, for `inputs_from`."""
        return np.hstack([main.exposed(layer, rows.stop)[rows] for layer in self._layers])

    def inputs_from(self, states: Sequence[Floats]) -> list[Floats]:
        return list(states)


class FusingTap(Tap):
    """For a head that fuses its layers' states into one in a pass of its own, as EAGLE-3 does."""

    def __init__(
        self, facts: HeadFacts, model: GgufModel, fuse: Callable[[Floats], Floats]
    ) -> None:
        super().__init__(facts, model)
        self._fuse = fuse

    def states(self, main: Context, rows: slice) -> Floats:
        """A step's few rows wait until the head drafts. They keep an axis for the layers."""
        layers = super().states(main, rows).reshape(-1, len(self._layers), self.facts.main_width)
        return layers if len(layers) <= _MAX_UNFUSED else self._fuse(layers)

    def inputs_from(self, states: Sequence[Floats]) -> list[Floats]:
        unfused = [state for state in states if state.ndim > 1]
        fused = iter(self._fuse(np.array(unfused)) if unfused else ())
        return [next(fused) if state.ndim > 1 else state for state in states]
