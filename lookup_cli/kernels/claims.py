"""Taking over a graph's weights and KV caches: what we can run, and the claims that say so."""

import contextlib
import ctypes
import mmap
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_int64
from typing import Any

from lookup_base.errors import needing_memory
from lookup_cli.kernels import hook
from lookup_cli.kernels.activations import record_size
from lookup_cli.kernels.attention import write_attention
from lookup_cli.kernels.cache_rows import CHUNK, OUR_TYPES, CacheClaim, Head
from lookup_cli.kernels.compiling import Library, compiled
from lookup_cli.kernels.delta_net import write_delta_net
from lookup_cli.kernels.formats import FORMATS
from lookup_cli.kernels.ggml import Ggml, Tensor
from lookup_cli.kernels.hook import Serves
from lookup_cli.kernels.isa import InstructionSet
from lookup_cli.kernels.multipliers import WeightClaim
from lookup_cli.kernels.products import write_products

_HUGE_PAGE = 2 << 20
_PIECE = 4 << 20  # Bytes that a thread packs at a time.
_TUNED = {format_.type_id: name for name, format_ in FORMATS.items()}


class Claims:
    """Owns the claims and their memory. It must outlive every graph that uses the tensors."""

    def __init__(self, ggml: Ggml, isa: InstructionSet) -> None:
        hook.install(ggml)
        self._ggml, self._isa = ggml, isa
        self._kept: list[object] = []
        self._arenas: list[tuple[int, int]] = []

    def can_pack(self, weights: Tensor) -> bool:
        name = _TUNED.get(weights.type)
        return name is not None and weights.ne[0] % FORMATS[name].block == 0

    def packed_size(self, weights: Tensor) -> int:
        return -(-self._matrix_size(weights) * weights.ne[2] * weights.ne[3] // 64) * 64

    def pack(
        self, all_weights: Sequence[Tensor], spent: Iterable[Tensor], num_threads: int
    ) -> None:
        """Claim weights for the tuned path. Those in `spent` give their old pages back."""
        arena = self._allocate(size := sum(map(self.packed_size, all_weights)))
        self._arenas.append((arena, size))
        spent_addresses = {weights.address for weights in spent}
        pieces = []
        for weights in all_weights:
            library = self._claim_packed(weights, arena)
            pack = library.function("pack", *[c_int64] * 4)
            is_spent = weights.address in spent_addresses
            pieces += [(pack, piece, is_spent) for piece in self._pieces(weights, arena)]
            arena += self.packed_size(weights)

        def run(piece: tuple[Any, tuple[int, int, int, int], bool]) -> None:
            pack, (rows, row_size, num_rows, packed), is_spent = piece
            pack(rows, row_size, num_rows, packed)
            if is_spent:
                self._give_back(rows, row_size * num_rows)

        with ThreadPoolExecutor(num_threads) as pool:
            list(pool.map(run, pieces))

    def claim_general(self, weights: Tensor) -> None:
        ggml = self._ggml
        traits = ggml.get_type_traits_cpu(weights.type).contents
        record = ggml.get_type_traits(traits.dot_type).contents
        claim = WeightClaim(
            hook.methods_of(compiled(write_products, self._isa, None)),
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

    def claim_cache(self, keys: Tensor, values: Tensor, *, is_private: bool) -> None:
        """`keys` and `values` are views of one layer's cache, as attention gets them.

        A cache that `is_private` to our attention is stored in our own form, if its type allows.
        """
        views = keys, values
        types = [self._ggml.get_type_traits(view.type).contents for view in views]
        is_ours = is_private and all(
            view.type in OUR_TYPES and view.ne[0] >= CHUNK for view in views
        )
        heads = (
            Head(view.type, view.ne[0], view.ne[0] // kind.block * kind.block_size, is_ours)
            for view, kind in zip(views, types, strict=True)
        )
        methods = hook.methods_of(compiled(write_attention, self._isa, *heads))
        fields = methods, Serves.ATTENTION, keys.root.address, types[0].to_float, types[1].to_float
        self._attach(keys.root, CacheClaim(*fields))
        if is_ours:
            self._attach(values.root, CacheClaim(*fields, is_on_values=True))

    def claim_states(self, cache: Tensor, size: int) -> None:
        """`cache` holds one layer's states of the delta rule, `size` squared for each head."""
        methods = hook.methods_of(compiled(write_delta_net, self._isa, size))
        self._attach(cache, hook.Claim(methods, Serves.DELTA_NET))

    def _claim_packed(self, weights: Tensor, packed: int) -> Library:
        name = _TUNED[weights.type]
        library = compiled(write_products, self._isa, name)
        block, size = FORMATS[name].block, record_size(FORMATS[name], self._isa)
        self._attach(
            weights, WeightClaim(hook.methods_of(library), Serves.PRODUCTS, block, size, packed)
        )
        return library

    def _attach(self, tensor: Tensor, claim: ctypes.Structure) -> None:
        self._kept.append(claim)
        tensor.claim = ctypes.addressof(claim)

    @property
    def _tile_rows(self) -> int:
        return self._isa.tile[0] * self._isa.lanes

    def _matrix_size(self, weights: Tensor) -> int:
        return -(-weights.ne[1] // self._tile_rows) * self._tile_rows * weights.nb[1]

    def _pieces(self, weights: Tensor, packed: int) -> Iterable[tuple[int, int, int, int]]:
        num_rows, row_size = weights.ne[1], weights.nb[1]
        step = max(1, _PIECE // row_size // self._tile_rows) * self._tile_rows
        for matrix in range(weights.ne[2] * weights.ne[3]):
            source = weights.data + matrix * num_rows * row_size
            target = packed + matrix * self._matrix_size(weights)
            for row in range(0, num_rows, step):
                count = min(step, num_rows - row)
                yield source + row * row_size, row_size, count, target + row * row_size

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
