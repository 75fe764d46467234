"""A hybrid's convolutions and delta rule, on states of our own, for any forest of tokens.

states.py writes a plan for each pass. The convolution's part says where each token's earlier inputs
lie. The delta rule's is a list of steps, each of which takes a state through one token. A step
reads a text's own state or a scratch one, and may write either.
"""

import ctypes
from ctypes import c_int64, c_void_p

from lookup_cli.kernels.ggml.hook import CLAIM_FIELDS, Thread, write_methods
from lookup_cli.kernels.ggml.library import Op, Tensor
from lookup_cli.kernels.ir.code import Code, Module
from lookup_cli.kernels.ir.isa import InstructionSet
from lookup_cli.kernels.ir.values import F32, I64, POINTER, Array, Struct, Value, vector
from lookup_cli.kernels.recurrent.delta_net import CHUNK, ROWS, find_changes, update

# A place is an address, or below FIRST_ADDRESS the number of a scratch state or of a batch's row.
FIRST_ADDRESS, NOWHERE = 1 << 16, -1
_NUM_SCRATCH = 10  # A walk takes the largest subtree last, so 256 branches need no more.
_FLOATS = vector(F32, CHUNK)


class Step(ctypes.Structure):
    _fields_ = (
        ("source", c_int64),
        ("target", c_int64),
        ("row", c_int64),  # In the batch. With NOWHERE, the token's change is read from `change`.
        ("change", c_int64),  # Where to keep it otherwise, if anywhere.
    )


class Plan(ctypes.Structure):
    _fields_ = (
        ("num_steps", c_int64),
        ("steps", c_void_p),
        # For each row: the places of the inputs before its own, and then where to keep its own.
        ("taps", c_void_p),
    )


class LayerClaim(ctypes.Structure):
    """Offsets are in bytes, within what all layers keep for one text or one token."""

    _fields_ = (
        *CLAIM_FIELDS,
        ("plan", c_void_p),
        ("offset", c_int64),  # Of a convolution's inputs, or of the rule's states.
        ("change_offset", c_int64),
        ("num_heads", c_int64),
        ("weights", c_void_p),  # A convolution's, as [tap][channel].
    )


def change_size(size: int) -> int:
    """Return the floats of a token's change to one head: a key, the rows' factors, a decay."""
    return 2 * size + CHUNK


def write_convolution(module: Module, _isa: InstructionSet, num_taps: int) -> None:
    """ggml's gathering, clearing and storing of its own states is claimed too, and skipped."""

    def compute(code: Code, claim: Value, thread: Thread, op: Struct) -> None:
        for number in code.cases(op.op, [Op.CONCAT.value, Op.SSM_CONV.value]):
            if number == Op.CONCAT:
                _gather_inputs(code, thread, op)
            else:
                _convolve(code, Struct(claim, LayerClaim), thread, op, num_taps)

    write_methods(module, lambda code, *_: code.integer(0), compute)


def _gather_inputs(code: Code, thread: Thread, op: Struct) -> None:
    """Keep the batch's inputs row by row in the result, which lasts until the convolution."""
    inputs = Struct(op.src[1], Tensor)
    first, last = thread.share_of(inputs.ne[1] // CHUNK)
    for row in code.range(0, inputs.ne[0]):
        source = Array(inputs.data + row * inputs.nb[0], _FLOATS)
        target = Array(op.data + row * inputs.ne[1] * 4, _FLOATS)
        for chunk in code.range(first, last):
            target[chunk] = source[chunk]


def _convolve(code: Code, claim: Struct, thread: Thread, op: Struct, num_taps: int) -> None:
    rows, row_size = Struct(op.src[0], Tensor).data, op.ne[0] * 4
    first, last = thread.share_of(op.ne[0] // CHUNK)
    weights = [Array(claim.weights + tap * row_size, _FLOATS) for tap in range(num_taps)]
    for row in code.range(0, op.ne[1]):
        places = Array(Struct(claim.plan, Plan).taps + row * (8 * num_taps), I64)
        earlier = (places[tap] for tap in range(num_taps - 1))
        inputs = [
            Array(_address(place, claim.offset, rows, row_size), _FLOATS)
            for place in (*earlier, row)
        ]
        output = Array(op.data + row * op.nb[1], _FLOATS)
        for chunk in code.range(first, last):
            total = inputs[0][chunk] * weights[0][chunk]
            for tap in range(1, num_taps):
                total = inputs[tap][chunk].fma(weights[tap][chunk], total)
            output[chunk] = total
        with code.when((kept := places[num_taps - 1]) >= 0):
            for chunk in code.range(first, last):
                Array(kept.to(POINTER) + claim.offset, _FLOATS)[chunk] = inputs[-1][chunk]


def write_walk(module: Module, _isa: InstructionSet, size: int) -> None:
    """`walk` takes some strips of a layer's heads through the plan. It can run outside a pass."""
    code = walk = Code(module, "walk", [POINTER, POINTER, I64, I64])
    claim, rule = Struct(code.args[0], LayerClaim), Struct(code.args[1], Tensor)
    plan, strip_size = Struct(claim.plan, Plan), 4 * ROWS * size
    scratch, unkept = code.stack(_NUM_SCRATCH * strip_size), code.stack(4 * change_size(size))
    for strip in code.range(*code.args[2:]):
        head, first = strip // (size // ROWS), strip % (size // ROWS) * ROWS
        for number in code.range(0, plan.num_steps):
            step = Struct(plan.steps + number * ctypes.sizeof(Step), Step)
            source, target = (
                _address(place, claim.offset + strip * strip_size, scratch, strip_size)
                for place in (step.source, step.target)
            )
            kept = step.change.to(POINTER) + claim.change_offset + head * (4 * change_size(size))
            change = Array((step.change >= 0).choose(kept, unkept), F32)
            factors = Array(change.at(size + first), F32)
            key, decay = code.variable(change.address), code.variable(code.constant(F32, 0))
            for is_new in code.branches(step.row >= 0):
                if not is_new:
                    decay.value = change[2 * size]
                    continue
                place = code.integer(0), step.row, head, first
                key.value, decay.value = find_changes(code, rule, size, place, source, factors)
                with code.when((step.change >= 0) & first.equals(0)):
                    change[2 * size] = decay.value
                    for chunk in range(size // CHUNK):
                        Array(change.address, _FLOATS)[chunk] = Array(key.value, _FLOATS)[chunk]
            with code.when(step.target >= 0):
                update(code, size, source, target, key.value, decay.value, factors)
    code.finish()

    def compute(code: Code, claim: Value, thread: Thread, op: Struct) -> None:
        with code.when(op.op.equals(Op.GATED_DELTA_NET.value)):
            num_strips = Struct(claim, LayerClaim).num_heads * (size // ROWS)
            walk(claim, op.address, *thread.share_of(num_strips))

    write_methods(module, lambda code, *_: code.integer(0), compute)


def _address(place: Value, offset: Value, numbered: Value, stride: Value | int) -> Value:
    return (place >= FIRST_ADDRESS).choose(place.to(POINTER) + offset, numbered + place * stride)
