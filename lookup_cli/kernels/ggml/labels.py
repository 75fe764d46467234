"""Giving a batch's tokens their real positions and sequences, after llama.cpp has split it.

llama.cpp sizes recurrent states and sliding windows by the number of sequence ids, and it splits a
hybrid's batch by sequence. So such a context gets few ids, and each batch goes in as one sequence.
Our wrapper of the memory's `init_batch` then relabels it for the attention caches, which take any
id.
"""

import ctypes
from collections.abc import Sequence
from ctypes import c_int32, c_int64, c_void_p

from lookup_cli.kernels.ir.code import Code, Module
from lookup_cli.kernels.ir.compiling import compiled
from lookup_cli.kernels.ir.isa import InstructionSet
from lookup_cli.kernels.ir.values import I32, POINTER, Array, Struct, Value

# Places among the virtual methods of a memory, and of the context that it makes for a batch.
_INIT_BATCH, _NUM_METHODS = 2, 17
_GET_UBATCH, _GET_STATUS = 4, 5
_LABELS = ("positions", "num_sequences", "sequences", "distinct")


class _Ubatch(ctypes.Structure):
    _fields_ = (
        ("counts", c_int32 * 4),
        ("num_distinct", c_int32),  # Attention sees only the cells of the `distinct` sequences.
        ("num_coordinates", c_int32),
        ("inputs", c_void_p * 4),
        *((name, c_void_p) for name in _LABELS),
    )


class Labels(ctypes.Structure):
    """It ends in the memory's new table of virtual methods, so it must outlive the memory."""

    _fields_ = (
        *((name, c_void_p) for name in _LABELS),
        ("num_distinct", c_int32),
        ("num_caches", c_int64),
        ("cache_getters", c_void_p * 2),
        ("init_batch", c_void_p),
        ("type_info", c_void_p * 2),
        ("methods", c_void_p * _NUM_METHODS),
    )

    def wrap(self, memory: int, cache_getters: Sequence[int], isa: InstructionSet) -> None:
        """`cache_getters` lead from a batch's context to that of each attention cache."""
        table, size = c_void_p.from_address(memory), ctypes.sizeof(c_void_p)
        start = ctypes.addressof(self.type_info)
        ctypes.memmove(start, (table.value or 0) - 2 * size, (2 + _NUM_METHODS) * size)
        self.num_caches, self.init_batch = len(cache_getters), self.methods[_INIT_BATCH]
        self.cache_getters[: len(cache_getters)] = cache_getters
        self.methods[_INIT_BATCH] = compiled(_write_wrapper, isa).address("init_batch")
        table.value = ctypes.addressof(self.methods)


# The result goes through a hidden argument, which llvmlite cannot mark, so this is LLVM's own text.
_WRAPPER = f"""
define void @init_batch(ptr sret(ptr) %result, ptr %memory, ptr %batch, i32 %size, i32 %all) {{
  %methods = load ptr, ptr %memory
  %labels = getelementptr i8, ptr %methods, i64 -{Labels.methods.offset}
  %place = getelementptr i8, ptr %labels, i64 {vars(Labels)["init_batch"].offset}
  %own = load ptr, ptr %place
  call void %own(ptr sret(ptr) %result, ptr %memory, ptr %batch, i32 %size, i32 %all)
  %context = load ptr, ptr %result
  call void @relabel(ptr %labels, ptr %context)
  ret void
}}
"""


def _write_wrapper(module: Module, _: InstructionSet) -> None:
    code = Code(module, "relabel", [POINTER, POINTER])
    labels, context = Struct(code.args[0], Labels), code.args[1]

    def method(subject: Value, place: int) -> Value:
        return Array(subject.load(POINTER), POINTER)[place]

    def relabel(subject: Value) -> None:
        ubatch = Struct(method(subject, _GET_UBATCH).call(POINTER, subject), _Ubatch)
        for name in (*_LABELS, "num_distinct"):
            ubatch.place(name).store(getattr(labels, name))

    with code.when(method(context, _GET_STATUS).call(I32, context).equals(0)):
        relabel(context)
        for number in code.range(0, labels.num_caches):
            relabel(labels.cache_getters[number].call(POINTER, context))
    code.finish()
    module.globals["init_batch"] = _WRAPPER
