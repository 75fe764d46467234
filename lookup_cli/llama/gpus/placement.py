"""Deciding where a model's tensors go, and saying so."""

import contextlib
import functools
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from lookup_cli.llama.gpus.devices import gpus
from lookup_cli.llama.gpus.fitting import fit_context, fit_layers
from lookup_cli.llama.gpus.footprint import Footprint, Share, footprint_of
from lookup_cli.llama.gpus.layout import Layout
from lookup_cli.llama.native import llama
from lookup_cli.llama.placement_settings import PlacementSettings
from lookup_cli.llama.settings import DEFAULT_CONTEXT, Engine
from lookup_cli.llama.shards import weights_size

_log = logging.getLogger("lookup")


class Needs(NamedTuple):
    """What a model needs room for, beside its weights."""

    context: int = DEFAULT_CONTEXT  # Without -c, if it was trained on so many tokens.
    drafter: tuple[Path, Engine] | None = None  # A draft model or a head, which loads later.


@dataclass(frozen=True)
class Placement:
    layout: Layout = Layout()
    context: int = 0  # The size that it was measured with, if it was.
    spare: int = 0  # The bytes that it leaves free on the fullest GPU.
    gpu_bytes: int = 0  # Of its weights.

    @property
    def uses_gpu(self) -> bool:
        return self.layout.uses_gpu


class _DoesNotLoad(Exception):
    """The real load will give the cause."""


def place(
    path: Path, params: Any, engine: Engine, needs: Needs, *, keeps_all_cells: bool
) -> Placement:
    """`params` has llama.cpp's other parameters for the model."""
    layout = Layout.asked_by(engine)
    if not layout.uses_gpu:
        return Placement()

    @functools.cache
    def measure(layout: Layout, size: int) -> Footprint:
        found = footprint_of(path, params, engine, layout, size, keeps_all_cells=keeps_all_cells)
        if found is None or not found.gpus:
            raise _DoesNotLoad
        return found

    def with_drafter(layout: Layout, size: int) -> Footprint:
        found = measure(layout, size)
        taken = _room_for(*needs.drafter, size, found.gpus[-1].name) if needs.drafter else {}
        shares = [it._replace(free=it.free - taken.get(it.name, 0)) for it in found.gpus]
        return found._replace(gpus=shares)

    with contextlib.suppress(_DoesNotLoad):
        size = engine.ctx_size or needs.context
        if not engine.ctx_size:
            size = min(size, engine.stretched(measure(layout, size).trained_context) or size)
        # llama.cpp cannot fit rows or tensors that are split.
        is_split = engine.split_mode == "tensor" or (engine.split_mode == "row" and len(gpus()) > 1)
        if engine.fit == "on" and not is_split:
            least, margins = engine.ctx_size or engine.fit_ctx, engine.margins
            size = fit_context(with_drafter, layout, least, size, margins)
            has_shares = any(layout.shares) and len(measure(layout, size).gpus) > 1
            if engine.gpu_layers in ("auto", -1, "-1") and not (layout.overrides or has_shares):
                layout = fit_layers(with_drafter, layout, size, margins)
        _log.info(_summary(path, measure(layout, size), size))
        spare = min(gpu.left for gpu in with_drafter(layout, size).gpus)
        return Placement(layout, size, spare, sum(it.weights for it in measure(layout, size).gpus))
    return Placement(layout)


def warn_if_idle(engine: Engine) -> None:
    """Name the flags that ask for a GPU, if there is none."""
    given = engine.changed_flags(PlacementSettings)
    if given and not gpus() and str(engine.gpu_layers) != "0" and engine.devices != "none":
        _log.warning(f"{', '.join(given)}: no effect, since this build of llama.cpp has no GPU.")


@functools.lru_cache(2)
def _room_for(path: Path, engine: Engine, size: int, last_gpu: str) -> dict[str, int]:
    """Return a drafter's bytes on each GPU. A head does not load alone, so its file counts."""
    if not (layout := Layout.asked_by(engine)).uses_gpu:
        return {}
    params, engine = llama.llama_model_default_params(), replace(engine, ctx_size=size)
    if found := footprint_of(path, params, engine, layout, size, keeps_all_cells=True):
        return {gpu.name: gpu.free - gpu.left for gpu in found.gpus}
    return {last_gpu: weights_size(path)}


def _summary(path: Path, found: Footprint, size: int) -> str:
    def held(share: Share) -> str:
        experts = found.num_cpu_experts if share is found.cpu else 0
        parts = [f"{share.num_layers} of {found.num_layers} layers"] if share.num_layers else []
        parts += [f"the experts of {experts}{' more' if parts else ' layers'}"] if experts else []
        sizes = (
            f"{share.weights / 2**20:,.0f} MiB of weights, {share.cache / 2**20:,.0f} of KV cache"
        )
        return f"{share.name} has {' and '.join(parts) or 'no whole layer'} ({sizes})"

    shares = "; ".join(map(held, (*found.gpus, found.cpu)))
    return f"{path.name}, with a context of {size:,}: {shares}."
