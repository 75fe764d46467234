"""How ggml's threads come to run our code, and only for our own tensors.

ggml's CPU backend offers every operation to a list of "extra buffer types". We add one, which looks
for a claim on the operation's weights or cache. A claim is laid out as the C++ object that ggml
expects back. Tensors of other models have none, so their operations run as ever.
"""

import ctypes
import functools
from collections.abc import Callable
from ctypes import c_char_p, c_int64, c_void_p
from enum import IntFlag
from typing import Any

from llvmlite import binding

from lookup_cli.kernels.ggml.library import (
    ACCELERATOR,
    F32_TYPE,
    NUM_SOURCES,
    Device,
    Ggml,
    Op,
    Tensor,
    ThreadParams,
)
from lookup_cli.kernels.ir.code import Code, Module
from lookup_cli.kernels.ir.compiling import Library, compiled
from lookup_cli.kernels.ir.isa import InstructionSet, of_this_machine
from lookup_cli.kernels.ir.values import I8, I32, I64, POINTER, VOID, Struct, Value, vector

_BARRIER = "lookup_ggml_barrier"
_kept_for_ever: list[object] = []


class Serves(IntFlag):
    PRODUCTS = 1
    PRODUCTS_OF_VIEWS = 2
    ATTENTION = 4
    DELTA_NET = 8
    OWN_STATES = 16


CLAIM_FIELDS = (("methods", c_void_p), ("serves", c_int64))


class Claim(ctypes.Structure):
    _fields_ = CLAIM_FIELDS


class Thread:
    """One of ggml's threads, inside a kernel."""

    def __init__(self, params: Value) -> None:
        self._params = Struct(params, ThreadParams)
        self.number: Value = self._params.thread.to(I64)
        self.count: Value = self._params.num_threads.to(I64)
        self.work: Value = self._params.work

    def wait_for_all(self) -> None:
        self._params.pool.intrinsic(_BARRIER, VOID)

    def share_of(self, total: Value) -> tuple[Value, Value]:
        return total * self.number // self.count, total * (self.number + 1) // self.count


def write_methods(
    module: Module,
    work_size: Callable[[Code, Value, Value, Struct], Value],
    compute: Callable[[Code, Value, Thread, Struct], None],
    set_rows: Callable[[Code, Value, Thread, Struct], None] | None = None,
) -> None:
    """Write a claim's two methods. Without `set_rows`, ggml writes the KV cache itself.

    No kernel ever sees an empty tensor. llama.cpp makes those for the layers that follow its
    pruning of the tokens without outputs, and ggml knows what to do with them.
    """
    code = Code(module, "work_size", [POINTER, I32, POINTER, POINTER], I8)
    claim, num_threads, op, size = code.args
    is_ours = Struct(op, Tensor).op.differs(Op.SET_ROWS.value) & _has_work(code, op)
    with code.when(is_ours):
        size.store(work_size(code, claim, num_threads.to(I64), Struct(op, Tensor)))
    code.finish(is_ours.to(I8, signed=False))

    code = Code(module, "compute", [POINTER, POINTER, POINTER], I8)
    claim, params, op = code.args
    computes, is_ours = Struct(op, Tensor).op.differs(Op.SET_ROWS.value), _has_work(code, op)
    is_ours = is_ours if set_rows else is_ours & computes
    with code.when(is_ours):
        for is_computing in code.branches(computes):
            if write := compute if is_computing else set_rows:
                write(code, claim, Thread(params), Struct(op, Tensor))
    code.finish(is_ours.to(I8, signed=False))


def _has_work(code: Code, op: Value) -> Value:
    """Whether the result and all of its sources have elements."""

    def sizes(tensor: Value) -> Value:
        return Struct(tensor, Tensor).place("ne").load(vector(I64, 4))

    least = code.variable(sizes(op))
    for index in code.range(0, NUM_SOURCES):
        source = Struct(op, Tensor).src[index]
        with code.when(source.differs(0)):
            least.value = least.value.at_most(sizes(source))
    return least.value.reduced("smin") > 0


@functools.cache
def methods_of(library: Library) -> int:
    """A C++ table of virtual methods starts with two destructors, which ggml never calls."""
    return _table(0, 0, library.address("work_size"), library.address("compute"))


@functools.cache
def install(ggml: Ggml) -> None:
    """Put our entry first in ggml's list. It stays for the life of the process."""
    binding.add_symbol(_BARRIER, ctypes.cast(ggml.library["ggml_barrier"], c_void_p).value)
    _settle_the_loaders_list(ggml)
    _keep_from_accelerators(ggml)
    entry = _table(_table(0, 0, 0, ctypes.cast(_finder(), c_void_p).value or 0))
    buffer_type = _table(*[0] * 9, entry)  # Eight functions and a device come first.
    # A std::vector: where it begins, where it ends, and where its room ends.
    vector = ggml.function(
        "_Z39ggml_backend_cpu_get_extra_buffer_typesv", ctypes.POINTER(c_int64 * 3)
    )().contents
    entries: list[Any] = [
        buffer_type,
        *(c_int64.from_address(at).value for at in range(vector[0], vector[1], 8)),
    ]
    # C++ frees the new array at exit. The old one stays, for a thread that may be reading it.
    begin = ggml.function("malloc", c_void_p, c_int64)(8 * len(entries))
    (c_int64 * len(entries)).from_address(begin)[:] = entries
    ctypes.memmove(vector, (c_int64 * 3)(begin, *[begin + 8 * len(entries)] * 2), 24)


def runs(node: Tensor) -> bool:
    """Whether ggml hands this operation to us."""
    return node.op != Op.SET_ROWS and bool(_finder()(None, node.address))


@functools.cache
def _finder() -> Any:
    return ctypes.CFUNCTYPE(c_void_p, c_void_p, c_void_p)(_finder_code().address("find_claim"))


def _finder_code() -> Library:
    return compiled(_write_finder, of_this_machine()[0])


def _keep_from_accelerators(ggml: Ggml) -> None:
    """A BLAS library takes large products before the CPU sees them. It must decline ours."""
    devices = [ggml.backend_dev_get(index) for index in range(ggml.backend_dev_count())]
    for address in devices:
        if ggml.backend_dev_type(address) == ACCELERATOR:
            decline_claims(Device.from_address(address))


def decline_claims(device: Device) -> None:
    """An accelerator has no events, so the place of their function can keep its own judgement."""
    if device.new_event:
        raise OSError("its accelerator would take our products")
    device.free_event, device.supports = device.supports, _finder_code().address("supports")


def _settle_the_loaders_list(ggml: Ggml) -> None:
    """The model loader gets a copy of the list, made once. Ours must not be in it."""
    registry = ggml.function("ggml_backend_cpu_reg", c_void_p)()
    find = ggml.function("ggml_backend_reg_get_proc_address", c_void_p, c_void_p, c_char_p)
    ctypes.CFUNCTYPE(c_void_p, c_void_p)(find(registry, b"ggml_backend_dev_get_extra_bufts"))(None)


def _table(*words: int) -> int:
    _kept_for_ever.append(table := (c_int64 * len(words))(*words))
    return ctypes.addressof(table)


def _write_finder(module: Module, _: InstructionSet) -> None:
    code = Code(module, "find_claim", [POINTER, POINTER], POINTER)
    op, found = Struct(code.args[1], Tensor), code.variable(code.constant(POINTER, 0))

    def root(tensor: Value) -> Struct:
        viewed = Struct(tensor, Tensor).view_src
        return Struct(viewed.differs(0).choose(viewed, tensor), Tensor)

    def offer(subject: Value, needed: Value | int) -> None:
        claim = root(subject).claim
        with code.when(claim.differs(0)), code.when((Struct(claim, Claim).serves & needed) > 0):
            found.value = claim

    def offer_gathered(state: Value, needed: int) -> None:
        """A recurrent layer's state is first gathered from its cache."""
        with code.when((gathered := root(state)).op.equals(Op.GET_ROWS.value)):
            offer(gathered.src[0], needed)

    for number in code.cases(op.op, [kind.value for kind in Op]):
        if number in (Op.MUL_MAT, Op.MUL_MAT_ID):
            is_view = Struct(op.src[0], Tensor).view_src.differs(0)
            of_views = code.integer(Serves.PRODUCTS_OF_VIEWS.value)
            is_product = Struct(op.src[1], Tensor).type.equals(F32_TYPE)
            if number == Op.MUL_MAT:  # A hint marks a Hadamard transform.
                is_product &= op.op_params[1].equals(0)
            with code.when(is_product):
                offer(op.src[0], is_view.choose(of_views, Serves.PRODUCTS.value))
        elif number == Op.GATED_DELTA_NET:
            offer_gathered(op.src[5], (Serves.DELTA_NET | Serves.OWN_STATES).value)
        elif number == Op.CONCAT:
            offer_gathered(op.src[0], Serves.OWN_STATES.value)
        elif number == Op.SSM_CONV:
            with code.when((joined := root(op.src[0])).op.equals(Op.CONCAT.value)):
                offer_gathered(joined.src[0], Serves.OWN_STATES.value)
        elif number in (Op.GET_ROWS, Op.FILL):
            offer(op.src[0], Serves.OWN_STATES.value)
        elif number == Op.CPY:
            offer(op.address, Serves.OWN_STATES.value)
            # Where a GPU has run a part of the rule, ggml's copies hide that part's sources.
            with (
                code.when((rule := root(op.src[0])).op.equals(Op.GATED_DELTA_NET.value)),
                code.when(root(rule.src[5]).op.equals(Op.GET_ROWS.value)),
                code.when(root(root(rule.src[5]).src[0]).claim.differs(0)),
            ):
                offer(op.address, Serves.DELTA_NET.value)
        else:
            offer(op.address if number == Op.SET_ROWS else op.src[1], Serves.ATTENTION.value)
    find = code.finish(found.value)

    code = Code(module, "supports", [POINTER, POINTER], I32)
    supports = code.variable(code.constant(I32, 0))
    with code.when(find(*code.args).equals(0)):
        own = Struct(code.args[0], Device).free_event
        supports.value = own.call(I8, *code.args).to(I32, signed=False)
    code.finish(supports.value)
