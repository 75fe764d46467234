"""A small ggml graph over numpy's memory, and the trials that run one."""

import ctypes
import functools
import timeit
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lookup_cli.kernels.claims import Claims
from lookup_cli.kernels.ggml.library import F32_TYPE, ContextParams, Ggml, Op, Tensor
from lookup_cli.kernels.ir.isa import InstructionSet

Allocate = Callable[[int], NDArray[np.uint8]]
_OBJECT_HEADER = 32
_MOST_PRODUCTS = 256  # That fit a graph.


class Graph:
    def __init__(
        self, ggml: Ggml, allocate: Allocate = lambda size: np.empty(size, np.uint8)
    ) -> None:
        self._ggml, self._allocate = ggml, allocate
        self.context: int = ggml.init(ContextParams(1 << 20, None, True))
        weakref.finalize(self, ggml.free, self.context)
        self._buffers: list[NDArray[np.uint8]] = []

    def tensor(self, type_id: int, shape: tuple[int, ...], content: NDArray[Any]) -> Tensor:
        """`shape` is in numpy's order."""
        sizes = (ctypes.c_int64 * len(shape))(*reversed(shape))
        tensor: Tensor = self._ggml.new_tensor(self.context, type_id, len(shape), sizes).contents
        self._back(tensor)[:] = np.frombuffer(content.tobytes(), np.uint8)
        return tensor

    def alias(self, tensor: Tensor) -> Tensor:
        """Return a tensor over the same data, which can take a claim of its own."""
        twin: Tensor = self._ggml.new_tensor(self.context, tensor.type, 4, tensor.ne).contents
        twin.data = tensor.data
        return twin

    def run(self, result: Tensor, num_threads: int = 1) -> NDArray[np.float32]:
        output = self._back(result)
        self.planned([result], num_threads)()
        return output.view(np.float32).reshape(result.ne[::-1])

    def planned(self, results: Sequence[Tensor], num_threads: int) -> Callable[[], object]:
        """Return a function that computes the results."""
        ggml = self._ggml
        graph = ggml.new_graph(self.context)
        for result in results:
            ggml.build_forward_expand(graph, result)
        for node in ggml.nodes(graph):
            if not node.data and not node.view_src:
                self._back(node)
        plan = ggml.graph_plan(graph, num_threads, None)
        self._buffers.append(work := self._allocate(plan.work_size))
        plan.work = work.ctypes.data
        return functools.partial(ggml.graph_compute, graph, plan)

    def _back(self, tensor: Tensor) -> NDArray[np.uint8]:
        self._buffers.append(buffer := self._allocate(self._ggml.nbytes(tensor)))
        tensor.data = buffer.ctypes.data
        return buffer


@functools.cache
def self_test(ggml: Ggml, isa: InstructionSet) -> str | None:
    """Return why this build of ggml cannot run our kernels, if it cannot."""
    try:
        if ggml.tensor_overhead() != ctypes.sizeof(Tensor) + _OBJECT_HEADER or any(
            ggml.op_name(op) != op.name.encode() for op in Op
        ):
            return "its structures are not the expected ones"
        claims = Claims(ggml, isa)
    except (AttributeError, OSError) as error:
        return str(error)
    graph, numbers = Graph(ggml), np.arange(20 * 32, dtype=np.float32).reshape(20, 32) % 7
    weights, inputs = (graph.tensor(F32_TYPE, rows.shape, rows) for rows in (numbers, numbers[:3]))
    claims.pack([weights], spent=[], num_threads=1)
    ctypes.memset(weights.data, 0, numbers.nbytes)  # Only our kernel can get it right now.
    product = graph.run(ggml.mul_mat(graph.context, weights, inputs).contents)[0, 0]
    is_right = np.array_equal(product, (numbers[:3, None] * numbers).sum(axis=2))
    return None if is_right else "a trial product came out wrong"


def is_quicker_packed(
    ggml: Ggml, isa: InstructionSet, sample: Sequence[Tensor], num_threads: int
) -> bool:
    """Time one token's products with some weights: packed, and in place, in turns."""
    claims, graphs = Claims(ggml, isa), (Graph(ggml), Graph(ggml))
    packed, in_place = ([graph.alias(w) for w in sample[:_MOST_PRODUCTS]] for graph in graphs)
    claims.pack(packed, spent=[], num_threads=num_threads)
    for weights in in_place:
        claims.claim_in_place(weights)
    passes = []
    for graph, side in zip(graphs, (packed, in_place), strict=True):
        shapes = [(weights.ne[3], weights.ne[2], 1, weights.ne[0]) for weights in side]
        inputs = [graph.tensor(F32_TYPE, shape, np.ones(shape, np.float32)) for shape in shapes]
        products = [ggml.mul_mat(graph.context, *pair) for pair in zip(side, inputs, strict=True)]
        passes.append(graph.planned([product.contents for product in products], num_threads))
    seconds = np.min([[timeit.timeit(run, number=1) for run in passes] for _ in range(3)], axis=0)
    return bool(seconds[0] <= seconds[1])
