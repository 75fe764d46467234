"""The gated delta rule, which is the recurrence of Qwen3.5 and Qwen3-Next.

For each token and head, with a matrix M as the state:

    M = decay * M;   M += beta * (v - M k) kᵀ;   output = M q

walk.py runs it on states of our own. Where llama.cpp must keep them, ggml computes all of a step's
states, and its next operation copies them to the cache. We do both in that copy, and write each
state once, where it belongs.
"""

from collections.abc import Sequence

from lookup_cli.kernels.ggml.hook import Thread, write_methods
from lookup_cli.kernels.ggml.library import Op, Tensor
from lookup_cli.kernels.ir.code import LOG2_E, Code, Module, power_of_two
from lookup_cli.kernels.ir.isa import InstructionSet
from lookup_cli.kernels.ir.values import F32, Array, Struct, Value, vector

CHUNK = 16  # Floats. It fixes the order of sums on every processor.
ROWS = 16  # Of a state. They go through all tokens while they are in the first-level cache.


def write_delta_net(module: Module, _isa: InstructionSet, size: int) -> None:
    def compute(code: Code, _claim: Value, thread: Thread, op: Struct) -> None:
        with code.when(op.op.equals(Op.CPY.value)):
            rule = Struct(Struct(op.src[0], Tensor).view_src, Tensor)
            values, num_parts = Struct(rule.src[2], Tensor), size // ROWS
            for unit in code.range(*thread.share_of(values.ne[3] * values.ne[1] * num_parts)):
                head, first_row = unit // num_parts, unit % num_parts * ROWS
                _advance(code, rule, op, size, head // values.ne[1], head % values.ne[1], first_row)

    write_methods(module, lambda code, *_: code.integer(0), compute)


def _advance(
    code: Code, rule: Struct, cache: Struct, size: int, sequence: Value, head: Value, first: Value
) -> None:
    """Take some rows of one head's state through all of a sequence's tokens."""
    before, num_tokens = Struct(rule.src[5], Tensor), Struct(rule.src[2], Tensor).ne[2]
    offset = (head * size + first) * (4 * size)
    source = code.variable(before.data + sequence * before.nb[3] + offset)
    scratch, factors = code.stack(4 * ROWS * size), Array(code.stack(4 * ROWS), F32)
    for token in code.range(0, num_tokens):
        # The last tokens' states are kept as snapshots, the latest first.
        back = num_tokens - 1 - token
        snapshot = cache.data + sequence * cache.nb[1] + back * cache.nb[2] + offset
        target, place = (
            (back < cache.ne[2]).choose(snapshot, scratch),
            (sequence, token, head, first),
        )
        key, decay = find_changes(code, rule, size, place, source.value, factors)
        update(code, size, source.value, target, key, decay, factors)
        source.value = target


def find_changes(
    code: Code, rule: Struct, size: int, place: Sequence[Value], state: Value, factors: Array
) -> tuple[Value, Value]:
    """Write a token's output for a strip of a state's rows, and the factor of each row's change.

    `place` is the sequence, the token, the head and the first row. Return the key and the decay.
    """
    sequence, token, head, first = place
    queries, keys, values, gates, betas = (Struct(rule.src[n], Tensor) for n in range(5))

    def own(tensor: Struct) -> Value:
        plane = sequence * tensor.ne[3] // values.ne[3] * tensor.nb[3]
        return tensor.data + plane + token * tensor.nb[2] + head % tensor.ne[1] * tensor.nb[1]

    query, key, wanted = own(queries), own(keys), Array(own(values), F32)
    decay, beta = power_of_two(own(gates).load(F32) * LOG2_E), own(betas).load(F32)
    overlap, number = (
        _dot(query, key, size),
        (sequence * values.ne[2] + token) * values.ne[1] + head,
    )
    output = Array(rule.data + number * (4 * size), F32)
    for row in code.range(0, ROWS):
        start = state + row * (4 * size)
        known, asked = (_dot(start, other, size) * decay for other in (key, query))
        factors[row] = factor = (wanted[first + row] - known) * beta
        output[first + row] = factor.fma(overlap, asked) * size**-0.5
    return key, decay


def update(
    code: Code, size: int, source: Value, target: Value, key: Value, decay: Value, factors: Array
) -> None:
    for row in code.range(0, ROWS):
        old, new = (Array(at + row * (4 * size), vector(F32, CHUNK)) for at in (source, target))
        factor = factors[row]
        for n in range(size // CHUNK):
            new[n] = Array(key, vector(F32, CHUNK))[n].fma(factor, old[n] * decay)


def _dot(left: Value, right: Value, size: int) -> Value:
    one, other = (Array(address, vector(F32, CHUNK)) for address in (left, right))
    total = one[0] * other[0]
    for n in range(1, size // CHUNK):
        total = one[n].fma(other[n], total)
    for half in (8, 4, 2, 1):
        total = total.shuffled(range(half)) + total.shuffled(range(half, 2 * half))
    return total.view(F32)
