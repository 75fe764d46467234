"""Which kernels run a model: ours where they can, and otherwise llama.cpp's."""

import logging
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from cache_formats.support.errors import InputError, UsageError
from lookup_cli.kernels import survey
from lookup_cli.kernels.claims import Claims, is_tuned
from lookup_cli.kernels.graphs import self_test
from lookup_cli.kernels.ir import isa as instruction_sets
from lookup_cli.kernels.ir.isa import InstructionSet
from lookup_cli.llama import exactness
from lookup_cli.llama.exactness import Exactness
from lookup_cli.llama.gpus.layout import Layout
from lookup_cli.llama.gpus.placement import Needs, Placement, place
from lookup_cli.llama.machine import FreeCores, free_memory
from lookup_cli.llama.native import llama
from lookup_cli.llama.native_context import (
    Role,
    Weights,
    can_read_graphs,
    ggml,
    new_context,
    operations,
)
from lookup_cli.llama.packing import choose_packing, is_spent, mapped_size, narrow
from lookup_cli.llama.settings import DEFAULT_CONTEXT, Engine

LLAMA = "llama"
_TRIAL_CONTEXT = 256
_OTHER_MEMORY = 256 << 20  # Work buffers, logits, and the drafter.
_log = logging.getLogger("lookup")


def system_info() -> bytes:
    """Return llama.cpp's line on the processor's features that its build uses."""
    return bytes(llama.llama_print_system_info())


def own_kernels_for(engine: Engine) -> InstructionSet | None:
    """Return the instruction set that our kernels would use, unless the model rules it out."""
    if engine.kernels == LLAMA:
        return None
    obstacle: str | None
    choices, is_expected = instruction_sets.available(), True
    if not choices:
        obstacle = "they need x86-64 with AVX2, or Arm64 with dot products"
    elif obstacle := _obstacle_in_the_build(choices[-1]):
        obstacle, is_expected = f"their self-test failed: {obstacle}", False
    else:
        return choices[-1]
    _fall_back(engine, obstacle, says_why=not is_expected)
    return None


class Backend:
    """One model's kernels. It must outlive the model's contexts."""

    _has_loaded_weights = False  # In this process.

    def __init__(self, engine: Engine, *, is_draft: bool = False) -> None:
        self._engine, self._is_draft = engine, is_draft
        # It watches while the model loads, so that it knows by the first step.
        self.free_cores = FreeCores()
        self.isa = own_kernels_for(engine)
        self.placement = Placement()
        self.cell_size = 0  # A token's bytes in the KV cache, where our kernels have looked.
        self.packing: str | None = None  # What our kernels chose.
        self.mapped_size = 0  # Of weights that run from the file, whose pages count as free memory.
        self._weights: list[object] = []

    @property
    def name(self) -> str:
        return self.isa.name if self.isa else LLAMA

    @property
    def is_crowded(self) -> bool:
        """Whether other programs lately took cores that the model's threads want."""
        return self.free_cores.count() < min(self._engine.num_threads, self.free_cores.total)

    def configure(self, params: Any, path: Path, needs: Needs | None) -> None:
        """Set llama.cpp's parameters for loading the model. Without `needs`, nothing is fitted."""
        engine = self._engine
        params.check_tensors = engine.check_tensors
        if self._engine.mlock and not self.isa:  # Otherwise it is our packed copy that is locked.
            params.load_mode = (
                llama.LLAMA_LOAD_MODE_MMAP_MLOCK
                if self._engine.mmap
                else llama.LLAMA_LOAD_MODE_MLOCK
            )
        elif not self._engine.mmap:
            params.load_mode = llama.LLAMA_LOAD_MODE_NONE
        # llama.cpp's own repacking switches to other kernels for batches.
        params.use_extra_bufts = not (self.isa or self._engine.exact)
        if not self.isa:
            self._prepare_llamas_kernels()
        if needs:
            keeps_all_cells = engine.swa_full or self._is_draft or not self.isa
            self.placement = place(path, params, engine, needs, keeps_all_cells=keeps_all_cells)
        else:
            self.placement = Placement(Layout.asked_by(engine))
        self._weights.append(self.placement.layout.apply(params))

    def take_weights(self, weights: Weights, role: Role | None = None) -> None:
        """Claim the weights of matrix products. A trial context's graph shows which they are."""
        if not self.isa:
            return
        small = replace(self._engine, batch_size=2, ubatch_size=2)
        try:
            context = new_context(weights, small, _TRIAL_CONTEXT, 1, role)
        except InputError:
            return  # Its tokenizer still works, and a real context will give the cause.
        try:
            uses = survey.multiplied_weights(ggml, operations(context))
            self.cell_size = self.cell_size or sum(_cell_sizes(context).values())
        finally:
            llama.llama_free(context)
        # A head shares some weights with its model, which has packed them already.
        claims, uses = Claims(ggml, self.isa), [use for use in uses if not use.weights.claim]
        for use in uses if self.placement.uses_gpu and self._engine.op_offload else ():
            use.is_uploaded = use.elsewhere = True
        whole = [use for use in uses if is_tuned(use.weights.type, use.width) and not use.as_a_view]
        if self._is_draft:
            self._weights += narrow(
                [use.weights for use in whole if not use.elsewhere], self._engine.num_threads
            )
        packing = choose_packing(
            whole, claims, self._engine, self._room_for_weights(weights.handle)
        )
        spent = [use.weights for use in packing.uses if is_spent(use)]
        claims.pack([use.weights for use in packing.uses], spent, self._engine.num_threads)
        self.packing = self.packing or packing.name
        unpacked = [use for use in uses if not use.weights.claim]
        self.mapped_size += mapped_size(unpacked)
        for use in unpacked:
            if is_tuned(use.weights.type, use.width):
                claims.claim_in_place(use.weights)
            else:
                claims.claim_general(use.weights)
        if self._engine.mlock and not claims.lock(use.weights for use in unpacked):
            _log.warning("--mlock: the system refused to lock the weights; raise `ulimit -l`.")
        self._weights.append(claims)
        Backend._has_loaded_weights = True

    def take_cache(self, context: int, max_outputs: int) -> Claims | None:
        """Route a new context's attention to our kernels. Keep the result for as long as it."""
        if not self.isa:
            return None
        claims = Claims(ggml, self.isa)
        nodes = partial(operations, context, max_outputs)
        for keys, values, is_private in survey.cached_attention(ggml, nodes()):
            if not keys.root.claim:
                # For a long prompt, a GPU attends to a copy of the CPU's cells.
                claims.claim_cache(
                    keys, values, is_private=is_private, is_uploaded=self.placement.uses_gpu
                )
        if llama.llama_model_is_hybrid(llama.llama_get_model(context)):
            for cache, size in survey.delta_net_states(ggml, nodes()):
                if not cache.claim:
                    claims.claim_states(cache, size)
        return claims

    def exactness_of(self, context: int) -> Exactness:
        if self.placement.uses_gpu:
            return exactness.unknown("a GPU")
        if can_read_graphs():
            found = exactness.judge(operations(context), has_own_kernels=bool(self.isa))
            # The limits of llama.cpp's products and attention are known only for x86.
            if instruction_sets.is_x86() or found.keeps_branches or found.is_in_doubt:
                return found
        return exactness.unknown("llama.cpp on this processor or system")

    def _room_for_weights(self, model: int) -> int:
        default_size = min(llama.llama_model_n_ctx_train(model) or DEFAULT_CONTEXT, DEFAULT_CONTEXT)
        cache_size = self.cell_size * (self._engine.ctx_size or default_size)
        return free_memory() - cache_size - _OTHER_MEMORY

    def _prepare_llamas_kernels(self) -> None:
        if self._engine.exact:
            if Backend._has_loaded_weights and exactness.is_tiling():
                raise UsageError("exact: must be set for the first model that a process loads")
            os.environ[exactness.TILING] = "0"  # ggml reads it only once.
        Backend._has_loaded_weights = True


def _obstacle_in_the_build(isa: InstructionSet) -> str | None:
    if not can_read_graphs():
        return "this build of llama.cpp hides its graphs"
    return self_test(ggml, isa)


def _fall_back(engine: Engine, obstacle: str, *, says_why: bool) -> None:
    if engine.kernels == "own":
        raise InputError(f"--kernels own: cannot run: {obstacle}")
    if says_why or engine.packing != Engine.packing:  # That option is for our kernels alone.
        _log.warning(f"llama.cpp's kernels run in place of ours: {obstacle}.")


def _cell_sizes(context: int) -> dict[int, int]:
    """The bytes that a token takes in each tensor of the KV cache."""
    views = (
        view for found in survey.cached_attention(ggml, operations(context)) for view in found[:2]
    )
    return {view.root.address: view.root.nb[1] for view in views}
