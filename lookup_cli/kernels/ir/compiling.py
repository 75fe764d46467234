"""Turning a module into machine code, which is kept in the user's cache folder."""

import ctypes
import functools
import hashlib
import logging
import threading
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import llvmlite
from llvmlite import binding, ir

from cache_formats.support.errors import COMPILER_BYTES, check_address_space
from cache_formats.support.files import Memo
from lookup_cli.kernels.ir.isa import InstructionSet
from lookup_cli.kernels.ir.values import I64

_lock = threading.Lock()


class Library:
    """Loaded machine code. `compiled` keeps each for the life of the process."""

    def __init__(self, machine_code: bytes, isa: InstructionSet) -> None:
        # LLVM's own memory manager may map code and constants on two sides of a model's weights,
        # too far apart to reach each other, and then aborts. llvmlite's keeps them together.
        empty = binding.parse_assembly("")
        self._engine = binding.create_mcjit_compiler(empty, _machine(isa), use_lmm=True)
        self._engine.add_object_file(binding.ObjectFileRef.from_data(machine_code))
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        with _lock:
            return self._engine.get_function_address(name)

    def function(self, name: str, *parameters: Any) -> Callable[..., None]:
        return ctypes.CFUNCTYPE(None, *parameters)(self.address(name))


@functools.cache
def compiled(write: Callable[..., None], isa: InstructionSet, *settings: Hashable) -> Library:
    """Load what `write(module, isa, *settings)` writes. The settings must have a stable repr."""
    compiler = llvmlite.__version__, binding.get_process_triple()
    memo = Memo("machine-code", sources_digest(), compiler, write.__name__, isa, settings)
    with _lock:
        machine_code = memo.read()
        if machine_code is None:
            check_address_space("compiling kernels", COMPILER_BYTES)
            _announce()
            machine = _machine(isa)
            machine_code = memo.write(machine.emit_object(written(machine, write, isa, *settings)))
        return Library(machine_code, isa)


def written(machine: Any, write: Callable[..., None], isa: InstructionSet, *settings: Any) -> Any:
    """Return the module, ready for `machine` to emit."""
    module = ir.Module()
    module.register = isa.register  # For `Value.pinned`.
    # A variable makes the memory manager reserve a writable page. The table of called functions
    # needs one, and is not counted.
    ir.GlobalVariable(module, I64, "reserved").initializer = I64(1)
    write(module, isa, *settings)
    parsed = binding.parse_assembly(str(module))
    parsed.data_layout = str(machine.target_data)
    parsed.verify()
    # The generators have unrolled and ordered the code already, so few passes are of use.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(parsed, binding.create_pass_builder(machine, binding.PipelineTuningOptions(2)))
    return parsed


def target_machine(isa: InstructionSet, triple: str) -> Any:
    features = ",".join(f"+{feature}" for feature in (*isa.features, *isa.tuning))
    return binding.Target.from_triple(triple).create_target_machine(
        isa.cpu, features, opt=2, reloc="pic", codemodel="small", jit=True
    )


def _machine(isa: InstructionSet) -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    return target_machine(isa, binding.get_process_triple())


@functools.cache
def sources_digest() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


@functools.cache
def _announce() -> None:
    logging.getLogger("lookup").info(
        "Compiling kernels for this model and processor. That takes seconds, the first time only."
    )
