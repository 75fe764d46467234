"""What a model's graph does with its weights and its KV cache, and how much of it we can run."""

import math
from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from lookup_cli.kernels.ggml.library import F32_TYPE, I64_TYPE, Ggml, Op, Tensor
from lookup_cli.kernels.recurrent.delta_net import CHUNK
from lookup_cli.kernels.recurrent.states import RecurrentLayers

_WEIGHTS = 1  # A buffer's usage.
_VIEWS = (b"VIEW", b"PERMUTE", b"RESHAPE")


@dataclass
class Use:
    """Of one tensor of weights."""

    weights: Tensor
    width: int = 0  # The greatest common divisor of the rows' widths in products, if there are any.
    as_a_view: bool = False
    elsewhere: bool = False  # As embeddings are, which may be the output layer too.
    is_uploaded: bool = False  # To a GPU, for each chunk of a long prompt.


def is_product(node: Tensor) -> bool:
    """A product that is marked as a Hadamard transform never reads its matrix."""
    return node.op == Op.MUL_MAT_ID or (node.op == Op.MUL_MAT and not node.op_params[1])


def holds_weights(ggml: Ggml, tensor: Tensor) -> bool:
    """An adapter's buffer is not marked as one of weights."""
    if not tensor.buffer:
        return False
    is_adapter = tensor.name.endswith((b".lora_a", b".lora_b"))
    return is_adapter or ggml.backend_buffer_get_usage(tensor.buffer) == _WEIGHTS


def is_on_the_cpu(ggml: Ggml, tensor: Tensor) -> bool:
    return bool(tensor.buffer and ggml.backend_buffer_is_host(tensor.buffer))


def multiplied_weights(ggml: Ggml, nodes: Iterable[Tensor]) -> list[Use]:
    """Those on the CPU, in the order of their first use."""
    uses: dict[int, Use] = {}
    for node in nodes:
        for index, source in node.sources():
            if source.is_empty or not holds_weights(ggml, root := source.root):
                continue
            use = uses.setdefault(root.address, Use(root))
            if index == 0 and is_product(node) and node.source(1).type == F32_TYPE:
                use.width = math.gcd(use.width, source.ne[0])
                use.as_a_view |= bool(source.view_src)
            else:
                use.elsewhere = True
    return [use for use in uses.values() if use.width and is_on_the_cpu(ggml, use.weights)]


class CachedAttention(NamedTuple):
    keys: Tensor  # Views of one layer's cache.
    values: Tensor
    is_private: bool  # Whether the graphs only write whole rows to it, and attend to it whole.


def cached_attention(ggml: Ggml, nodes: Iterable[Tensor]) -> list[CachedAttention]:
    """Return an attention for each cache on the CPU whose attentions one kernel can all run.

    A claim is on the cache, so it takes every attention whose keys lie there.
    """
    writes: dict[int, int] = {}  # The place of the first write to each tensor.
    pairs: dict[int, tuple[Tensor, Tensor]] = {}
    kernels: dict[int, set[object]] = defaultdict(set)  # That a tensor of keys needs, or None.
    uses: dict[int, set[object]] = defaultdict(set)  # The ways in which each tensor is read.
    for place, node in enumerate(nodes):
        if node.op == Op.SET_ROWS and node.source(1).type == I64_TYPE:
            writes.setdefault(node.root.address, place)
            if node.source(0).type == F32_TYPE and _is_whole(node) and node.source(0).ne[2] == 1:
                continue
        way: object = ggml.op_name(node.op)
        if node.op == Op.FLASH_ATTN_EXT:
            # The views are copied, since they end with their graph.
            views = keys, values = [Tensor.from_buffer_copy(node.source(n)) for n in (1, 2)]
            root, kernel = node.source(1).root.address, None
            if _can_run(node, writes) and is_on_the_cpu(ggml, node.source(1).root):
                pairs.setdefault(root, (keys, values))
                way = tuple((view.root.address, view.ne[0], view.view_offs) for view in views)
                kernel = tuple((view.type, view.ne[0]) for view in views)
            kernels[root].add(kernel)
        for _, source in node.sources() if way not in _VIEWS else ():
            uses[source.root.address].add(way)

    def is_private(keys: Tensor, values: Tensor) -> bool:
        roots = keys.root.address, values.root.address
        is_packed = all(
            not view.view_offs and view.nb[2] * view.ne[2] == view.root.nb[1] == view.nb[1]
            for view in (keys, values)
        )
        # Latent attention has one tensor, and its values are the first numbers of its keys.
        is_in_order = writes[roots[0]] <= writes.get(roots[1], -1)
        return is_packed and is_in_order and len(uses[roots[0]] | uses[roots[1]]) == 1

    runnable = [pair for root, pair in pairs.items() if len(kernels[root]) == 1]
    return [CachedAttention(*pair, is_private(*pair)) for pair in runnable]


def delta_net_states(ggml: Ggml, nodes: Iterable[Tensor]) -> list[tuple[Tensor, int]]:
    """Return each cache of the delta rule's states that we can run, with a head's size.

    The very next operation must copy the new states back to the cache that the old ones came from.
    """
    found: dict[int, tuple[Tensor, int]] = {}
    refused: set[int] = set()
    for node, following in pairwise(n for n in nodes if ggml.op_name(n.op) not in _VIEWS):
        if node.op != Op.GATED_DELTA_NET or (gathered := node.source(5).root).op != Op.GET_ROWS:
            continue
        cache, size = gathered.source(0).root, node.source(2).ne[0]
        is_copied = following.op == Op.CPY and following.source(0).root.address == node.address
        is_copied = is_copied and following.root.address == cache.address
        if is_on_the_cpu(ggml, cache):
            found[cache.address] = cache, size
        if not is_copied or cache.type != F32_TYPE or size % CHUNK or node.source(3).ne[0] != 1:
            refused.add(cache.address)
    return [entry for address, entry in found.items() if address not in refused]


def recurrent_layers(ggml: Ggml, nodes: Iterable[Tensor]) -> RecurrentLayers | None:
    """Return them if every state is used only in ways that can run on states of our own."""
    convolutions, rules, caches = {}, {}, set()
    for node in nodes:
        for index, source in node.sources() if ggml.op_name(node.op) not in _VIEWS else ():
            cache, way = _way_from_a_state(source)
            if cache is None or source.is_empty:
                continue
            caches.add(cache.address)
            if (node.op, index, way) == (Op.SSM_CONV, 0, (Op.GET_ROWS, Op.CONCAT)):
                convolutions[cache.address] = cache, node.source(1).root
                fits = _can_convolve(ggml, node)
            elif (node.op, index, way) == (Op.GATED_DELTA_NET, 5, (Op.GET_ROWS,)):
                rules[cache.address] = cache, node.source(2).ne[0], node.source(2).ne[1]
                fits = node.source(2).ne[0] % CHUNK == 0 and node.source(3).ne[0] == 1
            elif node.op in (Op.CPY, Op.FILL):
                fits = node.root.address == cache.address
            else:
                fits = (node.op, index, way) in (
                    (Op.GET_ROWS, 0, ()),
                    (Op.CONCAT, 0, (Op.GET_ROWS,)),
                )
            if not fits:
                return None
    num_taps = {weights.ne[0] for _, weights in convolutions.values()}
    if len(num_taps) != 1 or len(convolutions) + len(rules) != len(caches):
        return None
    return RecurrentLayers(list(convolutions.values()), list(rules.values()))


def _way_from_a_state(tensor: Tensor) -> tuple[Tensor | None, tuple[int, ...]]:
    """Return the recurrent cache that a tensor was gathered from, and the operations since."""
    way: tuple[int, ...] = ()
    for op in (Op.CONCAT, Op.GET_ROWS):
        if tensor.root.op == op:
            tensor, way = tensor.root.source(0), (op, *way)
    is_state = tensor.root.name.startswith((b"cache_r_l", b"cache_s_l"))
    return tensor.root if is_state else None, way


def _can_convolve(ggml: Ggml, node: Tensor) -> bool:
    joined, weights = node.source(0), node.source(1)
    if joined.view_src or weights.view_src or not holds_weights(ggml, weights):
        return False
    inputs = joined.source(1)
    is_by_token = inputs.nb[1] == 4 and inputs.ne[0] == node.ne[1]
    return is_by_token and weights.type == F32_TYPE and node.ne[0] % CHUNK == 0


def _is_whole(written: Tensor) -> bool:
    return not written.view_offs and written.ne[0] == written.root.ne[0]


def _can_run(attention: Tensor, written: Container[int]) -> bool:
    if not attention.src[3]:
        return False
    queries, keys, values, mask = map(attention.source, range(4))
    return (
        keys.root.address in written
        and keys.nb[1] == keys.root.nb[1] > keys.view_offs
        and keys.root.ne[2] == mask.ne[2] == 1
        and keys.ne[2] == values.ne[2]
        and queries.type == F32_TYPE
        and F32_TYPE not in (keys.type, values.type)
    )
