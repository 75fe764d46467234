"""The Arm kernels' assembly, from any machine, and the innermost loops in it."""

import re

from llvmlite import binding

from lookup_cli.kernels.ir.compiling import target_machine, written
from lookup_cli.kernels.ir.isa import INSTRUCTION_SETS

NEON = INSTRUCTION_SETS["neon-dotprod"]
_LOOP = re.compile(
    r"^(\.LBB\w+):.*\n((?:(?!\.LBB).*\n)*?\t(?:b\.\w+|cbn?z|tbn?z)\t.*\1\n)", re.MULTILINE
)


def functions(write, *settings):
    """Return each function's assembly, by its name."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = target_machine(NEON, "aarch64-unknown-linux-gnu")
    text = machine.emit_assembly(written(machine, write, NEON, *settings))
    return dict(re.findall(r"^(\w+):.*?\n(.*?)^\.Lfunc_end", text, re.MULTILINE | re.DOTALL))


def instructions(text):
    return [line for line in text.splitlines() if re.match(r"\t[a-z]", line)]


def loop_of(function):
    """Return the longest loop that has no branch within it."""
    return max((instructions(body) for _, body in _LOOP.findall(function)), key=len)


def spills(lines):
    """These loops keep nothing on the stack of their own accord."""
    return [line for line in lines if re.search(r"\bsp\b", line)]
