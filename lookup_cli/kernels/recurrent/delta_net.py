"""The gated delta rule, which is the recurrence of Qwen3.5 and Qwen3-Next.

For each token and head, with a matrix M as the state:

    M = decay * M;   M += beta * (v - M k) kᵀ;   output = M q

ggml computes all of a step's states, and its next operation copies them to the cache. We do both in
that copy, and write each state once, where it belongs.
"""

from lookup_cli.kernels.ggml.hook import Thread, write_methods
from lookup_cli.kernels.ggml.library import Op, Tensor
from lookup_cli.kernels.ir.code import LOG2_E, Code, Module, power_of_two
from lookup_cli.kernels.ir.isa import InstructionSet
from lookup_cli.kernels.ir.values import F32, Array, Struct, Value, vector

CHUNK = 16  # Floats. It fixes the order of sums on every processor.
_ROWS = 16  # Of a state. They go through all tokens while they are in the first-level cache.


def write_delta_net(module: Module, _isa: InstructionSet, size: int) -> None:
    def compute(code: Code, _claim: Value, thread: Thread, op: Struct) -> None:
        with code.when(op.op.equals(Op.CPY.value)):
            rule = Struct(Struct(op.src[0], Tensor).view_src, Tensor)
            values, num_parts = Struct(rule.src[2], Tensor), size // _ROWS
            for unit in code.range(*thread.share_of(values.ne[3] * values.ne[1] * num_parts)):
                head, first_row = unit // num_parts, unit % num_parts * _ROWS
                _advance(code, rule, op, size, head // values.ne[1], head % values.ne[1], first_row)

    write_methods(module, lambda code, *_: code.integer(0), compute)


def _advance(
    code: Code, rule: Struct, cache: Struct, size: int, sequence: Value, head: Value, first: Value
) -> None:
    """Take some rows of one head's state through all of a sequence's tokens."""
    queries, keys, values, gates, betas, before = (Struct(rule.src[n], Tensor) for n in range(6))
    num_heads, num_tokens, offset = values.ne[1], values.ne[2], (head * size + first) * (4 * size)
    source = code.variable(before.data + sequence * before.nb[3] + offset)
    scratch = code.stack(4 * _ROWS * size)
    for token in code.range(0, num_tokens):

        def own(tensor: Struct, token: Value = token) -> Value:
            plane = sequence * tensor.ne[3] // values.ne[3] * tensor.nb[3]
            return tensor.data + plane + token * tensor.nb[2] + head % tensor.ne[1] * tensor.nb[1]

        query, key, wanted = own(queries), own(keys), Array(own(values), F32)
        decay, beta = power_of_two(own(gates).load(F32) * LOG2_E), own(betas).load(F32)
        overlap = _dot(query, key, size)
        # The last tokens' states are kept as snapshots, the latest first.
        back = num_tokens - 1 - token
        snapshot = cache.data + sequence * cache.nb[1] + back * cache.nb[2] + offset
        target = (back < cache.ne[2]).choose(snapshot, scratch)
        output = Array(
            rule.data + ((sequence * num_tokens + token) * num_heads + head) * (4 * size), F32
        )
        changes = Array(code.stack(4 * _ROWS), F32)
        for row in code.range(0, _ROWS):
            start = source.value + row * (4 * size)
            known, asked = (_dot(start, other, size) * decay for other in (key, query))
            changes[row] = change = (wanted[first + row] - known) * beta
            output[first + row] = change.fma(overlap, asked) * size**-0.5
        for row in code.range(0, _ROWS):
            old, new = (
                Array(at + row * (4 * size), vector(F32, CHUNK)) for at in (source.value, target)
            )
            change = changes[row]
            for n in range(size // CHUNK):
                new[n] = Array(key, vector(F32, CHUNK))[n].fma(change, old[n] * decay)
        source.value = target


def _dot(left: Value, right: Value, size: int) -> Value:
    one, other = (Array(address, vector(F32, CHUNK)) for address in (left, right))
    total = one[0] * other[0]
    for n in range(1, size // CHUNK):
        total = one[n].fma(other[n], total)
    for half in (8, 4, 2, 1):
        total = total.shuffled(range(half)) + total.shuffled(range(half, 2 * half))
    return total.view(F32)
