"""ggml's structures and functions, as the pinned llama-cpp-python builds them."""

import ctypes
from ctypes import POINTER, c_char, c_char_p, c_int32, c_int64, c_void_p
from enum import IntEnum
from typing import Any

F32_TYPE, F16_TYPE, Q8_0_TYPE, I64_TYPE = 0, 1, 8, 27
NUM_SOURCES = 10
ACCELERATOR = 3  # A kind of device, such as a BLAS library.


class Op(IntEnum):
    """The operations that we know. The self-test holds their numbers to ggml's names."""

    CONCAT = 21
    MUL_MAT = 28
    MUL_MAT_ID = 29
    CPY = 33
    GET_ROWS = 39
    SET_ROWS = 41
    FILL = 70
    FLASH_ATTN_EXT = 71
    SSM_CONV = 73
    GATED_DELTA_NET = 83


class Tensor(ctypes.Structure):
    _fields_ = (
        ("type", c_int32),
        ("buffer", c_void_p),
        ("ne", c_int64 * 4),
        ("nb", c_int64 * 4),
        ("op", c_int32),
        ("op_params", c_int32 * 16),
        ("flags", c_int32),
        ("src", c_void_p * NUM_SOURCES),
        ("view_src", c_void_p),
        ("view_offs", c_int64),
        ("data", c_void_p),
        ("name", c_char * 64),
        ("extra", c_void_p),
        ("claim", c_void_p),  # ggml's padding, which it sets to zero and never reads.
    )

    @property
    def address(self) -> int:
        return ctypes.addressof(self)

    @property
    def root(self) -> "Tensor":
        """The tensor that owns the data."""
        return Tensor.from_address(self.view_src) if self.view_src else self

    @property
    def is_empty(self) -> bool:
        return 0 in self.ne

    def source(self, index: int) -> "Tensor":
        return Tensor.from_address(self.src[index])

    def sources(self) -> list[tuple[int, "Tensor"]]:
        return [(index, Tensor.from_address(at)) for index, at in enumerate(self.src) if at]


class Device(ctypes.Structure):
    """A device begins with its functions."""

    _fields_ = (
        ("describing", c_void_p * 9),
        ("supports", c_void_p),  # An operation.
        ("placing", c_void_p * 2),
        ("new_event", c_void_p),
        ("free_event", c_void_p),
    )


class ThreadParams(ctypes.Structure):
    _fields_ = (
        ("thread", c_int32),
        ("num_threads", c_int32),
        ("work_size", c_int64),
        ("work", c_void_p),
        ("pool", c_void_p),
    )


class ContextParams(ctypes.Structure):
    _fields_ = (("size", c_int64), ("buffer", c_void_p), ("no_alloc", ctypes.c_bool))


class Plan(ctypes.Structure):
    _fields_ = (("work_size", c_int64), ("work", c_void_p), ("rest", c_int64 * 5))


class TypeTraits(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("block", c_int64),
        ("interleave", c_int64),
        ("block_size", c_int64),
        ("is_quantized", ctypes.c_bool),
        ("to_float", c_void_p),
    )


class CpuTraits(ctypes.Structure):
    _fields_ = (("from_float", c_void_p), ("dot", c_void_p), ("dot_type", c_int32))


_TENSOR = POINTER(Tensor)
# Each function's result, then its parameters.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "backend_buffer_get_usage": (c_int32, c_void_p),
    "backend_buffer_is_host": (ctypes.c_bool, c_void_p),
    "backend_buffer_name": (c_char_p, c_void_p),
    "backend_dev_count": (c_int64,),
    "backend_dev_get": (c_void_p, c_int64),
    "backend_dev_description": (c_char_p, c_void_p),
    "backend_dev_name": (c_char_p, c_void_p),
    "backend_dev_memory": (None, c_void_p, POINTER(c_int64), POINTER(c_int64)),
    "backend_dev_buffer_type": (c_void_p, c_void_p),
    "backend_buft_get_device": (c_void_p, c_void_p),
    "backend_buft_is_host": (ctypes.c_bool, c_void_p),
    "backend_buft_name": (c_char_p, c_void_p),
    "backend_cpu_buffer_type": (c_void_p,),
    "backend_load": (c_void_p, c_char_p),
    "backend_dev_type": (c_int32, c_void_p),
    "build_forward_expand": (None, c_void_p, _TENSOR),
    "free": (None, c_void_p),
    "get_type_traits": (POINTER(TypeTraits), c_int32),
    "get_type_traits_cpu": (POINTER(CpuTraits), c_int32),
    "graph_compute": (c_int32, c_void_p, POINTER(Plan)),
    "graph_n_nodes": (c_int32, c_void_p),
    "graph_nodes": (POINTER(c_void_p), c_void_p),
    "graph_plan": (Plan, c_void_p, c_int32, c_void_p),
    "init": (c_void_p, ContextParams),
    "mul_mat": (_TENSOR, c_void_p, _TENSOR, _TENSOR),
    "nbytes": (c_int64, _TENSOR),
    "new_graph": (c_void_p, c_void_p),
    "new_tensor": (_TENSOR, c_void_p, c_int32, c_int32, POINTER(c_int64)),
    "op_name": (c_char_p, c_int32),
    "tensor_overhead": (c_int64,),
}


class Ggml:
    """`ggml.nbytes(tensor)` calls ggml_nbytes. Our signatures stay apart from the binding's."""

    def __init__(self, library_path: str) -> None:
        self.library = ctypes.CDLL(library_path)

    def __getattr__(self, name: str) -> Any:
        function = self.function(f"ggml_{name}", *_SIGNATURES[name])
        setattr(self, name, function)
        return function

    def function(self, symbol: str, result: Any, *parameters: Any) -> Any:
        """Raises AttributeError if this build hides the symbol."""
        function = self.library[symbol]
        function.restype, function.argtypes = result, parameters
        return function

    def nodes(self, graph: int) -> list[Tensor]:
        addresses = self.graph_nodes(graph)[: self.graph_n_nodes(graph)]
        return [Tensor.from_address(address) for address in addresses]

    def type_name(self, type_id: int) -> str:
        return self.get_type_traits(type_id).contents.name.decode().upper()
