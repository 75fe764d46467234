"""One LLVM function, written with Python's own `for` and `with`.

for i in code.range(0, count):   a loop in the kernel: its body is written once
for i in range(8):               unrolled: its body is written eight times
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from lookup_cli.kernels.ir.values import (
    F32,
    I8,
    I32,
    I64,
    POINTER,
    VOID,
    Operand,
    Type,
    Value,
    constant,
)

Module = Any


class Variable:
    """A value that changes. It ends up in a register."""

    def __init__(self, address: Value, kind: Type) -> None:
        self._address, self._kind = address, kind

    @property
    def value(self) -> Value:
        return self._address.load(self._kind)

    @value.setter
    def value(self, new: Value) -> None:
        self._address.store(new)


class Code:
    def __init__(
        self, module: Module, name: str, parameters: Sequence[Type], result: Type = VOID
    ) -> None:
        self._function = ir.Function(module, ir.FunctionType(result, parameters), name)
        self._function.attributes.add("nounwind")
        self._entry = ir.IRBuilder(self._function.append_basic_block())
        self._builder = ir.IRBuilder(self._function.append_basic_block())
        self._entry.position_before(self._entry.branch(self._builder.block))
        self.module = module
        self.args = [Value(self._builder, arg) for arg in self._function.args]

    def __call__(self, *args: Value) -> Value:
        """Call this function from the one that the arguments belong to."""
        builder = args[0].builder
        return Value(builder, builder.call(self._function, [arg.raw for arg in args]))

    def finish(self, result: Value | None = None) -> "Code":
        if result is None:
            self._builder.ret_void()
        else:
            self._builder.ret(result.raw)
        return self

    def constant(self, kind: Type, number: float | Sequence[int]) -> Value:
        return constant(self._builder, kind, number)

    def integer(self, number: Operand) -> Value:
        return number if isinstance(number, Value) else self.constant(I64, number)

    def variable(self, first: Operand) -> Variable:
        first = self.integer(first)
        variable = Variable(self._allocate(first.type), first.type)
        variable.value = first
        return variable

    def stack(self, size: int) -> Value:
        return self._allocate(ir.ArrayType(I8, size), 64)

    def table(self, name: str, content: bytes) -> Value:
        """Return the address of constant bytes, which the module holds once under their name."""
        if (table := self.module.globals.get(name)) is None:
            kind = ir.ArrayType(I8, len(content))
            table = ir.GlobalVariable(self.module, kind, name)
            table.initializer, table.global_constant = kind(bytearray(content)), True
            table.linkage, table.align, table.type = "private", 64, POINTER
        return Value(self._builder, table)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self._builder.if_then(condition.raw):
            yield

    def branches(self, condition: Value) -> Iterator[bool]:
        """Write the body twice: for where the condition holds, and for where it does not."""
        with self._builder.if_else(condition.raw) as sides:
            for holds, side in zip((True, False), sides, strict=True):
                with side:
                    yield holds

    def cases(self, value: Value, options: Iterable[int]) -> Iterator[int]:
        """Write the body once for each option. The kernel runs the one that equals `value`."""
        after = self._function.append_basic_block()
        switch = self._builder.switch(value.raw, after)
        for option in options:
            block = self._function.append_basic_block()
            switch.add_case(value.type(option), block)
            self._builder.position_at_end(block)
            yield option
            self._builder.branch(after)
        self._builder.position_at_end(after)

    def range(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        index = self.variable(start)
        with self.loop() as loop:
            current = index.value
            loop.go_on_if(current < stop)
            yield current
            index.value = current + step

    @contextmanager
    def loop(self) -> Iterator["Loop"]:
        top, after = self._function.append_basic_block(), self._function.append_basic_block()
        self._builder.branch(top)
        self._builder.position_at_end(top)
        yield Loop(self._builder, after)
        self._builder.branch(top)
        self._builder.position_at_end(after)

    def fetch_add(self, address: Value, amount: Value) -> Value:
        raw = self._builder.atomic_rmw("add", address.raw, amount.raw, "monotonic")
        return Value(self._builder, raw)

    def load_shared(self, address: Value) -> Value:
        """Read a counter that other threads add to."""
        return Value(self._builder, self._builder.load_atomic(address.raw, "monotonic", 8, typ=I64))

    def _allocate(self, kind: Type, alignment: int | None = None) -> Value:
        address = self._entry.alloca(kind)
        address.align, address.type = alignment, POINTER
        return Value(self._builder, address)


class Loop:
    def __init__(self, builder: Any, after: Any) -> None:
        self._builder, self._after = builder, after

    def go_on_if(self, condition: Value) -> None:
        rest = self._builder.append_basic_block()
        self._builder.cbranch(condition.raw, rest, self._after)
        self._builder.position_at_end(rest)


class Scratch:
    """Hands out parts of a work buffer, each on a cache line of its own."""

    def __init__(self, address: Value) -> None:
        self._first = address.to(I64)
        self._next = self._first.rounded_up(64)

    def take(self, size: Value | int) -> Value:
        taken, self._next = self._next, (self._next + size).rounded_up(64)
        return taken.to(POINTER)

    @property
    def size(self) -> Value:
        """What was taken, and room to align it."""
        return self._next - self._first + 64


LOG2_E = math.log2(math.e)
# Taylor's series for 2**x. From -0.5 to 0.5 it is off by less than a float's last two bits.
_TERMS = [math.log(2) ** n / math.factorial(n) for n in range(7)]
# A fit over the same range, which is off by 3e-6 at most.
QUICK_TERMS = [0.99999919, 0.693121947, 0.240249822, 0.0559172065, 0.00956052956]
_ROUNDER = 1.5 * 2**23  # Adding it leaves the nearest whole number in a float's lowest bits.


def power_of_two(
    exponent: Value, *, times_two_to: int = 0, terms: Sequence[float] = _TERMS
) -> Value:
    """The exponent must be at most 60. One below -100 counts as that."""
    exponent = exponent.at_least(-100)
    shifted = exponent + _ROUNDER
    fraction, result = exponent - (shifted - _ROUNDER), exponent.like(terms[-1] * 2**times_two_to)
    for term in reversed(terms[:-1]):
        result = result.fma(fraction, term * 2**times_two_to)
    return (result.view(I32) + (shifted.view(I32) << 23)).view(F32)


def tanh(x: Value) -> Value:
    power = power_of_two((x * (2 * LOG2_E)).at_most(60))
    return (power - 1) / (power + 1)
