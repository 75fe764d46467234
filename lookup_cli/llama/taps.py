"""Which of the main model's hidden states are kept for a head, and in what form."""

from collections.abc import Callable, Sequence

import numpy as np

from lookup_cli.llama.context import Context
from lookup_cli.llama.gguf_model import GgufModel
from lookup_cli.llama.heads import HeadFacts
from lookup_cli.llama.logits import Floats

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
