"""LLVM values with Python's operators. Using one emits an instruction.

A plain number or a scalar is widened to the other side's type, so `vector * 2` works. A pointer
moves in bytes. No float operation is ever fused or reordered: `fma` is the only way to get one.
"""

import ctypes
from collections.abc import Sequence
from typing import Any

from llvmlite import ir

Type = Any  # llvmlite has no annotations.

I1, I8, I16, I32, I64 = map(ir.IntType, (1, 8, 16, 32, 64))
F16, F32, POINTER, VOID = ir.HalfType(), ir.FloatType(), ir.PointerType(), ir.VoidType()
vector = ir.VectorType

_BITS = {F16: 16, F32: 32, POINTER: 64}
_C_TYPES: dict[Any, Type] = {
    ctypes.c_int32: I32,
    ctypes.c_int64: I64,
    ctypes.c_float: F32,
    ctypes.c_void_p: POINTER,
}


def element_of(kind: Type) -> Type:
    return kind.element if isinstance(kind, vector) else kind


def bits_of(kind: Type) -> int:
    element = element_of(kind)
    return (_BITS.get(element) or element.width) * getattr(kind, "count", 1)


def suffix_of(kind: Type) -> str:
    """How an intrinsic's name spells a type: v8f32."""
    prefix = f"v{kind.count}" if isinstance(kind, vector) else ""
    return prefix + element_of(kind).intrinsic_name


class _Spelled(ir.Value):  # type: ignore[misc]
    """An operand that llvmlite has no class for, as LLVM's text has it."""

    def __init__(self, kind: Type, text: str) -> None:
        self.type, self._text = kind, text

    def get_reference(self) -> str:
        return self._text


class Value:
    def __init__(self, builder: Any, raw: Any) -> None:
        self.builder, self.raw, self.type = builder, raw, raw.type

    def __add__(self, other: "Operand") -> "Value":
        if self.type != POINTER:
            return self._binary("add", "fadd", other)
        offset = other.raw if isinstance(other, Value) else I64(other)
        return self._new(self.builder.gep(self.raw, [offset], source_etype=I8))

    def __sub__(self, other: "Operand") -> "Value":
        return self._binary("sub", "fsub", other)

    def __mul__(self, other: "Operand") -> "Value":
        return self._binary("mul", "fmul", other)

    def __neg__(self) -> "Value":
        return self._new((self.builder.fneg if self._is_float else self.builder.neg)(self.raw))

    def __truediv__(self, other: "Operand") -> "Value":
        return self._binary("", "fdiv", other)

    def __floordiv__(self, other: "Operand") -> "Value":
        return self._binary("udiv", "", other)

    def __mod__(self, other: "Operand") -> "Value":
        return self._binary("urem", "", other)

    def __and__(self, other: "Operand") -> "Value":
        return self._binary("and_", "", other)

    def __or__(self, other: "Operand") -> "Value":
        return self._binary("or_", "", other)

    def __xor__(self, other: "Operand") -> "Value":
        return self._binary("xor", "", other)

    def __lshift__(self, other: "Operand") -> "Value":
        return self._binary("shl", "", other)

    def __rshift__(self, other: "Operand") -> "Value":
        return self._binary("lshr", "", other)

    def __lt__(self, other: "Operand") -> "Value":
        return self._compare("<", other)

    def __le__(self, other: "Operand") -> "Value":
        return self._compare("<=", other)

    def __gt__(self, other: "Operand") -> "Value":
        return self._compare(">", other)

    def __ge__(self, other: "Operand") -> "Value":
        return self._compare(">=", other)

    def __bool__(self) -> bool:
        raise TypeError("a value is known only when the kernel runs; use `Code.when`")

    __radd__, __rmul__ = __add__, __mul__

    def equals(self, other: "Operand") -> "Value":
        return self._compare("==", other)

    def differs(self, other: "Operand") -> "Value":
        return self._compare("!=", other)

    def signed_shift(self, count: int) -> "Value":
        return self._binary("ashr", "", count)

    def divided_up(self, other: "Operand") -> "Value":
        return (self + other - 1) // other

    def rounded_up(self, other: "Operand") -> "Value":
        return self.divided_up(other) * other

    def at_most(self, other: "Operand") -> "Value":
        return (self < other).choose(self, other)

    def at_least(self, other: "Operand") -> "Value":
        return (self > other).choose(self, other)

    def choose(self, if_true: "Value", if_false: "Operand") -> "Value":
        return self._new(self.builder.select(self.raw, if_true.raw, if_true.like(if_false).raw))

    def fma(self, factor: "Operand", addend: "Operand") -> "Value":
        name = f"llvm.fma.{suffix_of(self.type)}"
        return self.intrinsic(name, self.type, self.like(factor), self.like(addend))

    def nearest(self) -> "Value":
        return self.intrinsic(f"llvm.rint.{suffix_of(self.type)}", self.type)

    def lowest_bit(self) -> "Value":
        """The place of the lowest bit that is set. One must be."""
        return self.intrinsic("llvm.cttz.i64", I64, constant(self.builder, I1, 1))

    def reduced(self, operation: str) -> "Value":
        name = f"llvm.vector.reduce.{operation}.{suffix_of(self.type)}"
        return self.intrinsic(name, self.type.element)

    def intrinsic(self, name: str, result: Type, *rest: "Value") -> "Value":
        module, args = self.builder.module, [value.raw for value in (self, *rest)]
        function = module.globals.get(name) or ir.Function(
            module, ir.FunctionType(result, [arg.type for arg in args]), name
        )
        return self._new(self.builder.call(function, args))

    def call(self, result: Type, *args: "Value") -> "Value":
        """Call the function at this address."""
        callee = _Spelled(POINTER, self.raw.get_reference())
        callee.function_type = ir.FunctionType(result, [arg.type for arg in args])
        return self._new(self.builder.call(callee, [arg.raw for arg in args]))

    def pinned(self) -> "Value":
        """The same value, at a fixed place in the code. LLVM's own order spills registers.

        Of a pinned pointer, LLVM no longer knows where it points.
        """
        kind = ir.FunctionType(self.type, [self.type])
        register = self.builder.module.register if isinstance(self.type, vector) else "r"
        constraints = f"={register},0"
        return self._new(self.builder.asm(kind, "", constraints, [self.raw], True))

    def to(self, element: Type, *, signed: bool = True) -> "Value":
        """Convert each element's value."""
        old = element_of(self.type)
        kind = vector(element, self.type.count) if isinstance(self.type, vector) else element
        if old == element:
            return self
        if POINTER in (old, element):
            name = "ptrtoint" if old == POINTER else "inttoptr"
        elif self._is_float:
            name = "fpext" if element == F32 else "fptrunc" if element == F16 else "fptosi"
        elif element == F32:
            name = "sitofp"
        else:
            name = "trunc" if element.width < old.width else "sext" if signed else "zext"
        return self._new(getattr(self.builder, name)(self.raw, kind))

    def view(self, element: Type) -> "Value":
        """Read the same bits as other elements."""
        count = bits_of(self.type) // bits_of(element)
        kind = vector(element, count) if count > 1 else element
        return self._new(self.builder.bitcast(self.raw, kind))

    def shuffled(self, places: Sequence[int], other: "Value | None" = None) -> "Value":
        """Pick elements by their place. Those of `other` follow this vector's."""
        second = self.type(None) if other is None else other.raw
        mask = vector(I32, len(places))(list(places))
        return self._new(self.builder.shuffle_vector(self.raw, second, mask))

    def splat(self, count: int) -> "Value":
        first = self.builder.insert_element(vector(self.type, 1)(ir.Undefined), self.raw, I32(0))
        return self._new(first).shuffled([0] * count)

    def with_element(self, place: int, element: "Value") -> "Value":
        return self._new(self.builder.insert_element(self.raw, element.raw, I32(place)))

    def zeros(self, kind: Type) -> "Value":
        return constant(self.builder, kind, 0)

    def like(self, other: "Operand | Sequence[int]") -> "Value":
        """Return `other` in this value's type."""
        if not isinstance(other, Value):
            return constant(self.builder, self.type, other)
        is_narrower = isinstance(self.type, vector) and not isinstance(other.type, vector)
        return other.splat(self.type.count) if is_narrower else other

    def load(self, kind: Type) -> "Value":
        return self._new(self.builder.load(self.raw, typ=kind, align=1))

    def store(self, value: "Value") -> None:
        self.builder.store(value.raw, self.raw, align=1)

    def prefetch(self, locality: int = 3) -> None:
        """Start loading this address, which may be any. A locality of 2 aims at the L2 cache."""
        flags = (constant(self.builder, I32, flag) for flag in (0, locality, 1))
        self.intrinsic("llvm.prefetch.p0", VOID, *flags)

    @property
    def _is_float(self) -> bool:
        return element_of(self.type) in (F16, F32)

    def _new(self, raw: Any) -> "Value":
        return Value(self.builder, raw)

    def _binary(self, for_integers: str, for_floats: str, other: "Operand") -> "Value":
        emit = getattr(self.builder, for_floats if self._is_float else for_integers)
        return self._new(emit(self.raw, self.like(other).raw))

    def _compare(self, sign: str, other: "Operand") -> "Value":
        emit = self.builder.fcmp_ordered if self._is_float else self.builder.icmp_signed
        return self._new(emit(sign, self.raw, self.like(other).raw))


class Lane(Value):
    """One lane of `source`, in every lane. Some instructions can take it from there themselves."""

    def __init__(self, source: Value, place: int) -> None:
        super().__init__(source.builder, source.shuffled([place] * source.type.count).raw)
        self.source, self.place = source, place


Operand = Value | int | float


def constant(builder: Any, kind: Type, number: float | Sequence[int]) -> Value:
    if kind == POINTER:
        return Value(builder, kind(None))
    if isinstance(kind, vector) and not isinstance(number, Sequence):
        return Value(builder, _Spelled(kind, f"splat ({kind.element(number)})"))
    return Value(builder, kind(list(number) if isinstance(number, Sequence) else number))


def transposed_fours(rows: Sequence[Value]) -> list[Value]:
    """Transpose four vectors within each four of their lanes, as the processor's shuffles go."""
    lanes = rows[0].type.count

    def mix(one: Value, other: Value, pattern: tuple[int, ...]) -> Value:
        places = [four + at % 4 + at // 4 * lanes for four in range(0, lanes, 4) for at in pattern]
        return one.shuffled(places, other).pinned()

    mixed: list[Value] = []
    for pattern in ((0, 4, 1, 5), (2, 6, 3, 7)):
        left, right = mix(rows[0], rows[1], pattern), mix(rows[2], rows[3], pattern)
        mixed += [mix(left, right, half) for half in ((0, 1, 4, 5), (2, 3, 6, 7))]
    return mixed


class Array:
    """Elements of one type at an address."""

    def __init__(self, address: Value, kind: Type) -> None:
        self.address, self._kind = address, kind

    def at(self, index: Value | int) -> Value:
        return self.address + index * (bits_of(self._kind) // 8)

    def __getitem__(self, index: Value | int) -> Value:
        return self.at(index).load(self._kind)

    def __setitem__(self, index: Value | int, value: Operand) -> None:
        if not isinstance(value, Value):
            value = constant(self.address.builder, self._kind, value)
        self.at(index).store(value)


class Struct:
    """A ctypes structure at an address. An attribute is loaded where it is used."""

    def __init__(self, address: Value, layout: type[ctypes.Structure]) -> None:
        self.address, self._layout = address, layout

    def __getattr__(self, name: str) -> Any:
        kind: Any = {field[0]: field[1] for field in self._layout._fields_}[name]
        if issubclass(kind, ctypes.Array):
            return Array(self.place(name), _C_TYPES[kind._type_])
        return self.place(name).load(_C_TYPES[kind])

    def place(self, name: str) -> Value:
        return self.address + getattr(self._layout, name).offset
