"""What a model's graph does with its weights and its KV cache, and how much of it we can run."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from lookup_cli.kernels.ggml import F32_TYPE, I64_TYPE, Ggml, Op, Tensor

_WEIGHTS = 1  # A buffer's usage.


@dataclass
class Use:
    """Of one tensor of weights."""

    weights: Tensor
    in_products: bool = False
    as_a_view: bool = False
    elsewhere: bool = False  # As embeddings are, which may be the output layer too.


def is_product(node: Tensor) -> bool:
    """A product that is marked as a Hadamard transform never reads its matrix."""
    return node.op == Op.MUL_MAT_ID or (node.op == Op.MUL_MAT and not node.op_params[1])


def holds_weights(ggml: Ggml, tensor: Tensor) -> bool:
    return bool(tensor.buffer) and ggml.backend_buffer_get_usage(tensor.buffer) == _WEIGHTS


def multiplied_weights(ggml: Ggml, nodes: Iterable[Tensor]) -> list[Use]:
    """In the order of their first use."""
    uses: dict[int, Use] = {}
    for node in nodes:
        for index, source in node.sources():
            if not holds_weights(ggml, root := source.root):
                continue
            use = uses.setdefault(root.address, Use(root))
            if index == 0 and is_product(node) and node.source(1).type == F32_TYPE:
                use.in_products = True
                use.as_a_view |= bool(source.view_src)
            else:
                use.elsewhere = True
    return [use for use in uses.values() if use.in_products]


def cached_attention(nodes: Iterable[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """The keys and values of each attention that reads one cache, with one mask for all heads."""
    written = set()
    for node in nodes:
        if node.op == Op.SET_ROWS and node.source(1).type == I64_TYPE:
            written.add(node.root.address)
        elif node.op == Op.FLASH_ATTN_EXT and node.src[3]:
            queries, keys, values, mask = map(node.source, range(4))
            cache = keys.root
            if (
                cache.address in written
                and keys.nb[1] == cache.nb[1] > keys.view_offs
                and cache.ne[2] == mask.ne[2] == 1
                and keys.ne[2] == values.ne[2]
                and queries.type == F32_TYPE
                and F32_TYPE not in (keys.type, values.type)
            ):
                yield keys, values
