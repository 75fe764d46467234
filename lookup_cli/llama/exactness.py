"""Where a batch gives the very logits of single steps, so that drafting changes no token.

This is judged here alone, from the operations in a context's graphs and from who runs each. Where
those leave a doubt, a trial decides.
"""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from lookup_cli.kernels import survey
from lookup_cli.kernels.ggml import hook
from lookup_cli.kernels.ggml.library import Op, Tensor
from lookup_cli.llama.native_context import ggml

TILING = "GGML_CPU_TILED_MM"
# From a batch of 8, llama.cpp multiplies these in tiles, unless TILING is 0.
TILED_TYPES = re.compile(r"Q\d_K|IQ[123]_\w+|IQ4_XS")
# From a batch of 2, llama.cpp sums these in another order in dense layers, whatever is set.
_BATCHED_TYPES = ("F32", "F16", "BF16", "IQ4_NL")
# Repacked, these keep their sums. Others change them from a batch of 4.
_SAME_WHEN_REPACKED = ("Q4_0", "IQ4_NL", "MXFP4")
# Operations of llama.cpp's that work on one token after another, with the same code in any batch.
TOKEN_BY_TOKEN = frozenset(
    b"""NONE VIEW RESHAPE PERMUTE TRANSPOSE CONT CPY DUP CONCAT REPEAT PAD FILL SET GET_ROWS
    SET_ROWS ADD ADD_ID SUB MUL DIV SQR SQRT LOG SIN COS SCALE CLAMP UNARY GLU NORM RMS_NORM L2_NORM
    SUM_ROWS MEAN ROPE SOFT_MAX ARGSORT TOP_K ARANGE SSM_CONV SSM_SCAN GATED_DELTA_NET""".split()
)


class Limit(NamedTuple):
    largest_batch: int  # That is still exact.
    cause: str
    is_certain: bool = True  # Otherwise the operation is only not known to be exact.


LLAMA_ATTENTION = Limit(63, "llama.cpp's attention is exact only in steps of up to 63 tokens")
NEIGHBOURS = Limit(0, "on llama.cpp's kernels, an answer can depend on the requests beside it")


@dataclass(frozen=True)
class Exactness:
    limits: tuple[Limit, ...]
    keeps_branches: bool = False  # Whether attention is the same wherever the cells lie.
    is_in_doubt: bool = False  # Whether only unknown operations stand beside our kernels.

    def beside_others(self) -> "Exactness":
        """Return what holds for a request that shares its steps or its KV cache."""
        return self if self.keeps_branches else Exactness((*self.limits, NEIGHBOURS))

    def why_inexact(self, batch_size: int) -> str | None:
        """Return why a near tie may fall otherwise than in plain decoding, with any remedy."""
        passed = (limit.cause for limit in self.limits if batch_size > limit.largest_batch)
        return next(passed, None)


EXACT = Exactness((), keeps_branches=True)


def unknown(subject: str) -> Exactness:
    return Exactness((Limit(1, f"{subject} is not known to be exact; --check tells"),))


def is_tiling() -> bool:
    return os.environ.get(TILING) != "0"


def judge(operations: Iterable[Tensor], *, has_own_kernels: bool) -> Exactness:
    found = {_limit_of(node) for node in operations if not (has_own_kernels and hook.runs(node))}
    # What --exact cannot mend comes first.
    limits = sorted(
        filter(None, found), key=lambda limit: ("only with --exact" in limit.cause, limit)
    )
    if has_own_kernels and not limits:
        return EXACT
    is_in_doubt = has_own_kernels and not any(limit.is_certain for limit in limits)
    return Exactness(tuple(limits), is_in_doubt=is_in_doubt)


def _limit_of(node: Tensor) -> Limit | None:
    """For an operation that llama.cpp runs."""
    if node.is_empty or any(source.is_empty for _, source in node.sources()):
        return None
    if node.op == Op.FLASH_ATTN_EXT:
        return LLAMA_ATTENTION
    if node.op in (Op.MUL_MAT, Op.MUL_MAT_ID):
        return _limit_of_product(node) if survey.is_product(node) else None
    if (name := ggml.op_name(node.op)) in TOKEN_BY_TOKEN:
        return None
    return Limit(
        1, f"llama.cpp's {name.decode()} is not known to be exact; --check tells", is_certain=False
    )


def _limit_of_product(node: Tensor) -> Limit | None:
    matrix = node.source(0).root
    if matrix.name.startswith((b"cache_k_l", b"cache_v_l")):
        remedy = "use --exact instead, unless the model has no flash attention"
        return Limit(1, f"attention with -fa off is not exact; {remedy}")
    if not survey.holds_weights(ggml, matrix):
        return Limit(1, "llama.cpp's product of two activations is not exact", is_certain=False)
    kind = ggml.type_name(matrix.type)
    subject = (
        f"{matrix.name.decode(errors='replace').removesuffix('.weight').split('.')[-1]} in {kind}"
    )
    with_exact = f"llama.cpp's kernels are exact for {subject} only with --exact"
    if matrix.extra and ggml.backend_buffer_name(matrix.buffer) == b"CPU_REPACK":
        return None if kind in _SAME_WHEN_REPACKED else Limit(3, with_exact)
    if kind in _BATCHED_TYPES and node.op == Op.MUL_MAT:
        return Limit(1, f"llama.cpp's kernels are not exact for {subject}, even with --exact")
    if matrix.extra:  # It was repacked for AMX.
        return Limit(1, with_exact)
    return Limit(7, with_exact) if TILED_TYPES.fullmatch(kind) and is_tiling() else None
