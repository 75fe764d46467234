"""A model that is ready to generate."""

from functools import cached_property
from pathlib import Path

from cache_formats.errors import InputError
from lookup_cli.decoding.cost_curve import CostCurve
from lookup_cli.model.chat_template import ChatTemplate
from lookup_cli.model.context import Context
from lookup_cli.model.gguf_model import GgufModel
from lookup_cli.model.measuring import curve_path, load_curve, measure_curve, save_curve
from lookup_cli.model.settings import Engine, round_context
from lookup_cli.model.target import LiveTarget
from lookup_cli.model.tokenizer import Tokenizer

USUAL_CONTEXT = 8192
_USUAL_ANSWER = 1024
_MAX_BRANCHES = 64


class LoadedModel:
    """The weights, and one KV cache that consecutive requests share."""

    def __init__(self, path: Path, engine: Engine) -> None:
        self.engine = engine
        self.gguf = GgufModel(path, engine)
        self.tokenizer = Tokenizer(self.gguf)
        self._target: LiveTarget | None = None
        self._curve_path = curve_path(self.gguf, engine)
        self._curve = load_curve(self._curve_path)

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    def cost_curve(self) -> CostCurve:
        if self._curve is None:
            self._curve = measure_curve(self.target_for(1, 1))
            self.save_curve()
        return self._curve

    def save_curve(self) -> None:
        """Keep the corrections that real steps have made."""
        if self._curve:
            save_curve(self._curve_path, self._curve)

    def context_size(self, num_prompt: int = 0, max_tokens: int = -1) -> int:
        """Return `-c`, or else the model's own size, up to 8,192 or what the request needs."""
        if self.engine.ctx_size:
            return round_context(self.engine.ctx_size)
        wanted = num_prompt + (max_tokens if max_tokens >= 0 else _USUAL_ANSWER)
        wanted = max(wanted, USUAL_CONTEXT, self._target.context.size if self._target else 0)
        return round_context(min(wanted, self.gguf.trained_context or USUAL_CONTEXT))

    def target_for(self, num_prompt: int, max_tokens: int, *, measure: bool = False) -> LiveTarget:
        """With `measure`, the target is sure to have a cost curve."""
        size = self.context_size(num_prompt, max_tokens)
        if num_prompt >= size:
            raise InputError(
                f"the prompt has {num_prompt} tokens, which leaves no room in a context of {size}; "
                "raise -c, or shorten it"
            )
        if self._target is None or self._target.context.size < size:
            self._target = None  # Free the old cache before making a larger one.
            num_sequences = 1 if self.gguf.is_recurrent else _MAX_BRANCHES
            self._target = LiveTarget(Context(self.gguf, self.engine, size, num_sequences))
        self._target.curve = self.cost_curve() if measure else self._curve
        return self._target
