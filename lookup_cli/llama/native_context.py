"""Making a llama.cpp context, and reading the graphs that it would run."""

import ctypes
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from cache_formats.support.errors import InputError
from lookup_cli.kernels.ggml.library import Ggml, Tensor
from lookup_cli.llama.lifetimes import in_model_thread
from lookup_cli.llama.model_changes import ROPE_SCALINGS, RopeSettings
from lookup_cli.llama.native import first_error, forget_errors, llama
from lookup_cli.llama.settings import CACHE_TYPES, FLOAT_CACHES, POOLINGS, Engine

ggml = Ggml(llama.llama_cpp._lib._name)

_FLASH_ATTENTION = {"auto": -1, "off": 0, "on": 1}
_RESERVE_GRAPH = "_Z19llama_graph_reserveP13llama_contextjjj"
_COUNT_EXPERTS = "_Z20llama_model_n_expertPK11llama_model"
_SET_ROTATION = "_Z24llama_model_set_attn_rotP11llama_modelb"
_ROTATION_TENSORS = 7  # In each layer, for its keys, and as many for its values.
_SOFT_PAUSE = 1
# The kinds of llama.cpp's memory that can copy any range of a sequence. Some others would abort.
_PLAIN_MEMORY = re.compile(rb"\d+llama_(kv_cache|memory_recurrent|memory_hybrid)(_iswa)?")
HAS_OPENMP = hasattr(ggml.library, "omp_pause_resource_all")


def dismiss_workers() -> None:
    """End the calling thread's OpenMP workers. Its next step starts new ones.

    GNU OpenMP keeps a team for each thread. Once they outnumber the cores, idle or not, all sleep
    at every barrier, and a small model's step takes four times as long.
    """
    if HAS_OPENMP:
        ggml.library.omp_pause_resource_all(_SOFT_PAUSE)


class Role(NamedTuple):
    """The role of a context that runs a draft head."""

    is_mtp: bool
    lender: int | None  # A context of the main model, if the head borrows its weights.


class Weights(NamedTuple):
    """A loaded model, as far as making a context needs it."""

    handle: int
    path: Path
    adapters: Sequence[tuple[int, float]] = ()  # Each LoRA, with its scale.
    pooling: str | None = None  # For a model that embeds, and does not generate.


def new_context(
    weights: Weights,
    engine: Engine,
    size: int,
    num_sequences: int,
    role: Role | None = None,
    num_snapshots: int = 0,
    *,
    keeps_all_cells: bool = True,
    max_outputs: int = 0,
) -> int:
    """Return a llama.cpp context, which the caller frees. By default any token may get logits."""
    model, path, adapters, pooling = weights
    params = llama.llama_context_default_params()
    params.n_ctx = size
    params.n_batch = min(engine.batch_size, size)
    params.n_ubatch = min(engine.ubatch_size, params.n_batch)
    params.n_seq_max = min(num_sequences, params.n_ubatch)
    params.n_threads, params.n_threads_batch = engine.num_threads, engine.num_batch_threads
    params.type_k = CACHE_TYPES[engine.cache_type_k]
    params.type_v = CACHE_TYPES[engine.cache_type_v]
    params.flash_attn_type = _FLASH_ATTENTION["on" if engine.exact else engine.flash_attn]
    params.kv_unified = True  # Trees need it, and so do logits that equal plain decoding's.
    params.swa_full = keeps_all_cells
    params.n_outputs_max = min(max_outputs, params.n_batch)
    params.offload_kqv, params.op_offload, params.no_perf = (
        engine.kv_offload,
        engine.op_offload,
        True,
    )
    _set_rope(params, engine)
    if pooling:
        params.embeddings, params.pooling_type = True, POOLINGS.index(pooling)
    elif role:
        params.ctx_other = role.lender
        params.ctx_type = llama.LLAMA_CONTEXT_TYPE_MTP if role.is_mtp else params.ctx_type
    elif llama.llama_model_is_hybrid(model) and params.n_ubatch > 2 * num_snapshots:
        params.n_rs_seq = num_snapshots  # llama.cpp keeps none where the architecture lacks them.
    is_stepless = llama.llama_model_has_encoder(model) or llama.llama_model_is_diffusion(model)
    if is_stepless and not (role or pooling):
        raise InputError(f"{path}: is not a model that generates token by token")
    if lacks_room_to_rotate(weights, engine, role):
        ggml.function(_SET_ROTATION, None, ctypes.c_void_p, ctypes.c_bool)(model, False)
    forget_errors()
    context: int = in_model_thread(lambda: llama.llama_init_from_model(model, params))
    if not context:
        raise InputError(f"{path}: cannot make a context of -c {size}: {first_error()}")
    if not (pooling or llama.llama_get_memory(context)):
        llama.llama_free(context)
        raise InputError(
            f"{path}: is an embedding model, and cannot generate; `lookup serve` runs it"
        )
    if adapters and not role:
        handles, scales = zip(*adapters, strict=True)
        arrays = (ctypes.c_void_p * len(handles))(*handles), (ctypes.c_float * len(scales))(*scales)
        apply = ggml.function("llama_set_adapters_lora", ctypes.c_int32, *[ctypes.c_void_p] * 4)
        apply(context, arrays[0], len(handles), arrays[1])
    return context


def lacks_room_to_rotate(weights: Weights, engine: Engine, role: Role | None = None) -> bool:
    """Whether llama.cpp would abort on the nodes that rotate the heads of a quantized KV cache.

    It sizes a graph by the model's tensors, and each expert in use adds nodes but no tensor.
    """
    kinds = engine.cache_type_k, engine.cache_type_v
    num_rotated = sum(kind not in FLOAT_CACHES for kind in kinds)
    if not (num_rotated and can_read_graphs()) or role:
        return False
    if not ggml.function(_COUNT_EXPERTS, ctypes.c_int32, ctypes.c_void_p)(weights.handle):
        return False
    plain = replace(engine, cache_type_k="f16", cache_type_v="f16", batch_size=2, ubatch_size=2)
    context = new_context(weights, plain, 256, 1)
    try:
        graph = _reserved_graph(context, 2, 1)
        nodes = ggml.nodes(graph)
        tensors = {it.address for it in nodes} | {at for it in nodes for at in it.src if at}
        size = ggml.function("ggml_graph_size", ctypes.c_int, ctypes.c_void_p)(graph)
    finally:
        llama.llama_free(context)
    added = num_rotated * _ROTATION_TENSORS * llama.llama_model_n_layer(weights.handle)
    # The table that overflows has a few more places than the next power of two.
    return bool(len(tensors) + added > 1 << (size - 1).bit_length())


def _set_rope(params: Any, rope: RopeSettings) -> None:
    for name in RopeSettings.settings().keys() & rope.given:
        if name == "rope_scaling":
            params.rope_scaling_type = ROPE_SCALINGS.index(rope.given[name])
        elif name == "rope_scale":
            params.rope_freq_scale = 1 / ctypes.c_float(rope.given[name]).value
        else:
            setattr(params, name, rope.given[name])


def has_plain_memory(context: int) -> bool:
    return bool(_PLAIN_MEMORY.fullmatch(memory_kind(context)))


def memory_kind(context: int) -> bytes:
    """llama.cpp has no call for this, so it is read from the C++ object's type name."""
    methods = ctypes.c_void_p.from_address(llama.llama_get_memory(context)).value or 0
    type_info = ctypes.c_void_p.from_address(methods - 8).value or 0
    name = ctypes.c_uint64.from_address(type_info + 8).value % 2**63  # Apple flags the top bit.
    return ctypes.string_at(name)


def can_read_graphs() -> bool:
    return hasattr(ggml.library, _RESERVE_GRAPH)


def operations(context: int, max_outputs: int = 0) -> Iterator[Tensor]:
    """Yield the graph nodes of a one-token decode, and then of a full ubatch.

    Only the tensors of weights and of the KV cache stay valid after their graph.
    """
    # Each MTP layer has a graph of its own.
    num_layers = llama.llama_model_n_layer_nextn(llama.llama_get_model(context))
    graphs = [(layer, 1) for layer in reversed(range(max(1, num_layers)))]
    # The largest goes last, since the context keeps its plan of the buffers.
    for layer, size in (*graphs, (0, llama.llama_n_ubatch(context))):
        llama.llama_set_nextn_layer_offset(context, layer)
        yield from graph_nodes(context, size, min(size, max_outputs or size))


def graph_nodes(context: int, num_tokens: int, num_outputs: int) -> list[Tensor]:
    return ggml.nodes(_reserved_graph(context, num_tokens, num_outputs))


def _reserved_graph(context: int, num_tokens: int, num_outputs: int) -> int:
    reserve = ggml.function(_RESERVE_GRAPH, *[ctypes.c_void_p] * 2, *[ctypes.c_uint32] * 3)
    if not (graph := in_model_thread(lambda: reserve(context, num_tokens, 1, num_outputs))):
        raise MemoryError
    return graph


def small_graph(context: int) -> list[Tensor]:
    """Return the nodes for two tokens and one output, where this build shows them."""
    size = min(2, llama.llama_n_ubatch(context))
    return graph_nodes(context, size, 1) if can_read_graphs() else []


def ignores_outputs(nodes: Iterable[Tensor]) -> bool:
    """Whether a `small_graph` gives logits for all tokens, whichever are wanted, as CogVLM's does.

    llama.cpp then takes the first rows for the wanted ones, which are other tokens' logits.
    """
    return any(node.name == b"result_output" and node.ne[1] > 1 for node in nodes)


def check_elementwise_weights(nodes: Iterable[Tensor], path: Path) -> None:
    """llama-quantize takes a few models' norms for matrices, and ggml would abort on those."""
    for node in nodes:
        if ggml.op_name(node.op) in (b"ADD", b"SUB", b"MUL", b"DIV"):
            weights = node.source(1).root
            if ggml.get_type_traits(weights.type).contents.is_quantized:
                name = weights.name.decode(errors="replace")
                raise InputError(
                    f"{path}: {name} is in {ggml.type_name(weights.type)}, and llama.cpp can only "
                    "run it in F32; quantize the model again with --tensor-type NAME=f32"
                )
