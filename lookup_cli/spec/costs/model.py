"""A model's cost curve, the one timer that corrects it, and its place in the cache folder."""

import contextlib
import json
import platform
import time
from collections.abc import Iterator, Sequence

import numpy as np

from cache_formats.support.files import Memo
from lookup_cli.llama.attention_sizes import attention_products
from lookup_cli.llama.backend import system_info
from lookup_cli.llama.gguf_model import GgufModel
from lookup_cli.llama.settings import Engine
from lookup_cli.spec.costs.curve import NUM_SIZES, CostCurve
from lookup_cli.spec.costs.experts import Experts
from lookup_cli.spec.settings import ModelledSeconds

_STEPS_TO_LEARN = 40  # After so many steps with drafts, a guessed curve is worth keeping.
_ATTENTION_SLOWNESS = 2  # Attention multiplies 16 bits, and the weights' products 8.


class CostModel:
    def __init__(
        self,
        model: GgufModel,
        engine: Engine,
        modelled: ModelledSeconds | None,
        *,
        is_draft: bool = False,
    ) -> None:
        """Only a main model's curve is stored, and only one that the clock has taught."""
        self._model, self.modelled, self._is_draft = model, modelled, is_draft
        self._memo = None if modelled or is_draft else _memo_for(model, engine)
        self.last_seconds, self._num_drafted_steps, self.is_measured = 0.0, 0, False
        if modelled:
            self.curve = CostCurve.guess(modelled(1, is_draft), modelled(8, is_draft))
        else:
            self.curve = _guess_for(model)
        if stored := self._memo and self._memo.read():
            self.is_measured, logs = json.loads(stored)
            self.curve, self._num_drafted_steps = CostCurve(logs, uncertainty=0.08), _STEPS_TO_LEARN

    @property
    def is_known(self) -> bool:
        """Whether the curve is more than a guess."""
        return bool(self.modelled) or self._num_drafted_steps >= _STEPS_TO_LEARN

    @contextlib.contextmanager
    def timing(
        self, decoded: Sequence[tuple[int, int]], prefilled: Sequence[tuple[int, int]] = ()
    ) -> Iterator[None]:
        """Time a forward pass. Each part is a size, and the length of the text before it."""
        size, started = sum(size for size, _ in (*decoded, *prefilled)), time.perf_counter()
        yield
        seconds = time.perf_counter() - started
        self.last_seconds = self.modelled(size, self._is_draft) if self.modelled else seconds
        if not prefilled:
            self._num_drafted_steps += size > 1
            length = self.curve.common_length(decoded)
            self.curve.observe(size, length, self.last_seconds, len(decoded))
        elif not decoded:  # The curve has no price for a pass that mixes the two.
            self.curve.observe_prefill(size, self.curve.common_length(prefilled), self.last_seconds)

    def note_measured(self) -> None:
        """Answers never send some sizes, so a curve that only they have taught is not measured."""
        self.curve.catch_up()
        self.is_measured, self._num_drafted_steps = True, _STEPS_TO_LEARN
        self.save()

    def save(self) -> None:
        """Keep the curve for later runs, unless other programs have disturbed its timings."""
        if self._memo and self.is_known and not self._model.backend.is_crowded:
            self._memo.write(json.dumps([self.is_measured, self.curve.logs.tolist()]).encode())


def _guess_for(model: GgufModel) -> CostCurve:
    experts = Experts.of(model.path) if model.has_experts else None
    products = max(1, _ATTENTION_SLOWNESS * attention_products(model.metadata))
    num_active = model.num_parameters * (experts.active if experts else 1)
    curve = CostCurve.usual(num_active / products)
    if experts:
        dense = np.exp(curve.logs[:NUM_SIZES] - curve.logs[0])
        curve.logs[:NUM_SIZES] += np.log(experts.costs(dense) / dense)
    return curve


def _memo_for(model: GgufModel, engine: Engine) -> Memo:
    """Its key is all that changes the cost of a step."""
    placement = (
        model.backend.placement.layout,
        engine.kv_offload,
        engine.adapters,
        engine.override_kv,
    )
    settings = placement, engine.flash_attn, engine.cache_type_k, engine.cache_type_v
    sizes = engine.batch_size, engine.ubatch_size, engine.num_threads, engine.num_batch_threads
    kernels = model.backend.name, model.backend.packing, engine.exact
    machine, file = (platform.node(), platform.machine(), system_info()), model.path.stat()
    return Memo(
        "costs", model.name, file.st_size, file.st_mtime_ns, settings, sizes, kernels, machine
    )
