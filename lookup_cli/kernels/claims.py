"""Taking over a graph's weights and KV caches: what we can run, and the claims that say so."""

import contextlib
import ctypes
import math
import mmap
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_int64
from dataclasses import replace
from typing import NamedTuple

from cache_formats.support.errors import needing_memory
from lookup_cli.kernels.attention.attention import write_attention
from lookup_cli.kernels.attention.cache_rows import SMALLEST_HEADS, CacheClaim, Head
from lookup_cli.kernels.ggml import hook
from lookup_cli.kernels.ggml.hook import Serves
from lookup_cli.kernels.ggml.library import F16_TYPE, Ggml, Tensor
from lookup_cli.kernels.ir.compiling import Library, compiled
from lookup_cli.kernels.ir.isa import InstructionSet
from lookup_cli.kernels.matmul.activations import record_size
from lookup_cli.kernels.matmul.formats import FORMATS
from lookup_cli.kernels.matmul.multipliers import WeightClaim
from lookup_cli.kernels.matmul.products import write_products
from lookup_cli.kernels.recurrent.delta_net import write_delta_net

_HUGE_PAGE = 2 << 20
_PIECE = 4 << 20  # Bytes that a thread packs at a time.
_TUNED = {format_.type_id: name for name, format_ in FORMATS.items()}


class _Piece(NamedTuple):
    """The arguments of a kernel's `pack`."""

    rows: int
    stride: int
    num_rows: int
    num_blocks: int
    tiles: int


def is_tuned(type_id: int, width: int) -> bool:
    """Only floats can have rows that end inside one of our blocks."""
    return type_id in _TUNED and width % FORMATS[_TUNED[type_id]].block == 0


def is_widened(weights: Tensor) -> bool:
    """Whether packing makes these weights larger than the file has them."""
    return bool(_packed_row_size(weights) > weights.nb[1])


def _packed_row_size(weights: Tensor) -> int:
    format_ = FORMATS[_TUNED[weights.type]]
    return weights.ne[0] // format_.block * sum(format_.units)


class Claims:
    """Owns the claims and their memory. It must outlive every graph that uses the tensors."""

    def __init__(self, ggml: Ggml, isa: InstructionSet) -> None:
        hook.install(ggml)
        self._ggml, self.isa = ggml, isa
        self._kept: list[object] = []
        self._arenas: list[tuple[int, int]] = []

    def packed_size(self, weights: Tensor) -> int:
        return -(-self._matrix_size(weights) * weights.ne[2] * weights.ne[3] // 64) * 64

    def pack(
        self, all_weights: Sequence[Tensor], spent: Iterable[Tensor], num_threads: int
    ) -> None:
        """Claim weights, and keep a packed copy. Those in `spent` give their old pages back."""
        arena = self._allocate(size := sum(map(self.packed_size, all_weights)))
        self._arenas.append((arena, size))
        spent_addresses = {weights.address for weights in spent}
        pieces = []
        for weights in all_weights:
            library = self._claim_tuned(weights, Serves.PRODUCTS, arena)
            pack = library.function("pack", *[c_int64] * 5)
            is_spent = weights.address in spent_addresses
            pieces += [(pack, piece, is_spent) for piece in self._pieces(weights, arena)]
            arena += self.packed_size(weights)

        def run(job: tuple[Callable[..., None], _Piece, bool]) -> None:
            pack, piece, is_spent = job
            pack(*piece)
            if is_spent:
                self._give_back(piece.rows, piece.stride * piece.num_rows)

        with ThreadPoolExecutor(num_threads) as pool:
            list(pool.map(run, pieces))

    def claim_in_place(self, weights: Tensor) -> None:
        """Claim weights where they lie. Each product packs them anew, and gives the same bits."""
        self._claim_tuned(weights, Serves.PRODUCTS | Serves.PRODUCTS_OF_VIEWS, None)

    def claim_general(self, weights: Tensor) -> None:
        ggml = self._ggml
        traits = ggml.get_type_traits_cpu(weights.type).contents
        record = ggml.get_type_traits(traits.dot_type).contents
        claim = WeightClaim(
            hook.methods_of(compiled(write_products, self.isa, None)),
            Serves.PRODUCTS | Serves.PRODUCTS_OF_VIEWS,
            record.block,
            record.block_size,
            round=ggml.get_type_traits_cpu(traits.dot_type).contents.from_float,
            dot=traits.dot,
        )
        self._attach(weights, claim)

    def lock(self, unpacked: Iterable[Tensor]) -> bool:
        """Keep the packed weights, and these, in memory. Return whether the system let us."""
        spans = [
            *self._arenas,
            *((weights.data, self._ggml.nbytes(weights)) for weights in unpacked),
        ]
        mlock = self._ggml.function("mlock", ctypes.c_int, c_int64, c_int64)
        return not any(mlock(*span) for span in spans)

    def claim_cache(
        self, keys: Tensor, values: Tensor, *, is_private: bool, is_uploaded: bool = False
    ) -> None:
        """`keys` and `values` are views of one layer's cache, as attention gets them.

        A cache that `is_private` to our attention is stored in our own form, if its type allows.
        One that `is_uploaded` to a GPU too stays in ggml's.
        """
        views = keys, values
        types = [self._ggml.get_type_traits(view.type).contents for view in views]
        is_ours = is_private and all(
            view.ne[0] >= SMALLEST_HEADS.get(view.type, math.inf) for view in views
        )
        shares_rows = keys.root.address == values.root.address
        if is_uploaded:
            is_ours &= keys.type == values.type == F16_TYPE and not shares_rows
        key_head, value_head = (
            Head(
                view.type,
                view.ne[0],
                view.ne[0] // kind.block * kind.block_size,
                is_ours,
                is_stamped=is_ours and is_uploaded,
            )
            for view, kind in zip(views, types, strict=True)
        )
        is_latent = is_ours and shares_rows
        value_head = replace(value_head, is_latent=is_latent)
        methods = hook.methods_of(compiled(write_attention, self.isa, key_head, value_head))
        fields = methods, Serves.ATTENTION, keys.root.address, types[0].to_float, types[1].to_float
        self._attach(keys.root, CacheClaim(*fields))
        if is_ours and not is_latent:
            self._attach(values.root, CacheClaim(*fields, is_on_values=True))

    def claim_states(self, cache: Tensor, size: int) -> None:
        """`cache` holds one layer's states of the delta rule, `size` squared for each head."""
        methods = hook.methods_of(compiled(write_delta_net, self.isa, size))
        self._attach(cache, hook.Claim(methods, Serves.DELTA_NET))

    def _claim_tuned(self, weights: Tensor, serves: Serves, packed: int | None) -> Library:
        name = _TUNED[weights.type]
        library = compiled(write_products, self.isa, name)
        block, size = FORMATS[name].block, record_size(FORMATS[name], self.isa)
        self._attach(weights, WeightClaim(hook.methods_of(library), serves, block, size, packed))
        return library

    def _attach(self, tensor: Tensor, claim: ctypes.Structure) -> None:
        self._kept.append(claim)
        tensor.claim = ctypes.addressof(claim)

    def _matrix_size(self, weights: Tensor) -> int:
        tile_rows = self.isa.tile_rows
        return -(-weights.ne[1] // tile_rows) * tile_rows * _packed_row_size(weights)

    def _pieces(self, weights: Tensor, packed: int) -> Iterator[_Piece]:
        num_rows, stride, tile_rows = weights.ne[1], weights.nb[1], self.isa.tile_rows
        num_blocks = weights.ne[0] // FORMATS[_TUNED[weights.type]].block
        step = max(1, _PIECE // stride // tile_rows) * tile_rows
        for matrix in range(weights.ne[2] * weights.ne[3]):
            source = weights.data + matrix * num_rows * stride
            target = packed + matrix * self._matrix_size(weights)
            for row in range(0, num_rows, step):
                count, tiles = min(step, num_rows - row), target + row * _packed_row_size(weights)
                yield _Piece(source + row * stride, stride, count, num_blocks, tiles)

    def _allocate(self, size: int) -> int:
        with needing_memory(f"the model's packed weights ({size / 1e6:,.0f} MB)"):
            memory = mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):  # Only Linux has huge pages to ask for.
            memory.madvise(mmap.MADV_HUGEPAGE)
        self._kept.append(memory)
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        return start + -start % _HUGE_PAGE

    def _give_back(self, start: int, size: int) -> None:
        first, last = start + -start % mmap.PAGESIZE, start + size - (start + size) % mmap.PAGESIZE
        if first < last:
            madvise = self._ggml.function("madvise", ctypes.c_int, c_int64, c_int64, ctypes.c_int)
            madvise(first, last - first, mmap.MADV_DONTNEED)
