"""Writes the body of an LLVM function as text, with index arithmetic shared within each scope."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import ChainMap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilewright.indexing.expression import ZERO, Binary, Index, Symbol, product, total
from tilewright.indexing.layout import element_of


class Operand(NamedTuple):
    element: str  # the LLVM type of one element
    text: str
    width: int = 1

    @property
    def type(self) -> str:
        return vector_type(self.element, self.width)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


def vector_type(element: str, width: int) -> str:
    return element if width == 1 else f"<{width} x {element}>"


def sequence(element: str, values: Sequence[int]) -> Operand:
    return Operand(element, f"<{', '.join(f'{element} {value}' for value in values)}>", len(values))


def splat_constant(element: str, value: object, width: int) -> Operand:
    return Operand(element, str(value) if width == 1 else f"splat ({element} {value})", width)


class FunctionWriter:
    def __init__(self) -> None:
        self.entry: list[str] = []
        self.lines: list[str] = []
        self.label = "start"
        self._numbers = itertools.count()
        self._symbols: dict[Symbol, Operand] = {}
        self._indices: ChainMap[tuple[Index, str], Operand] = ChainMap()

    def fresh(self, prefix: str = "%v") -> str:
        return f"{prefix}{next(self._numbers)}"

    def emit(self, element: str, instruction: str, width: int = 1) -> Operand:
        result = Operand(element, self.fresh(), width)
        self.lines.append(f"{result.text} = {instruction}")
        return result

    def begin(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.label = label

    def body(self) -> str:
        return "\n".join(["entry:", *self.entry, "br label %start", "start:", *self.lines, "ret void"])

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        self._indices = self._indices.new_child()
        yield
        self._indices = self._indices.parents

    @contextlib.contextmanager
    def when(self, condition: Operand) -> Iterator[None]:
        taken, done = self.fresh("then"), self.fresh("done")
        self.lines.append(f"br {condition}, label %{taken}, label %{done}")
        self.begin(taken)
        with self.scope():
            yield
        self.lines.append(f"br label %{done}")
        self.begin(done)

    def splat(self, value: Operand, width: int) -> Operand:
        if value.width == width:
            return value
        if not value.text.startswith("%"):
            return splat_constant(value.element, value.text, width)
        single = f"<1 x {value.element}>"
        vector = self.emit(single, f"insertelement {single} poison, {value}, i32 0")
        return self.emit(
            value.element, f"shufflevector {vector}, {single} poison, <{width} x i32> zeroinitializer", width
        )

    def _matched(self, *operands: Operand) -> list[Operand]:
        width = max(operand.width for operand in operands)
        return [self.splat(operand, width) for operand in operands]

    def binary(self, opcode: str, left: Operand, right: Operand | int) -> Operand:
        left, right = self._matched(left, Operand(left.element, str(right)) if isinstance(right, int) else right)
        return self.emit("i1" if "cmp" in opcode else left.element, f"{opcode} {left}, {right.text}", left.width)

    def select(self, condition: Operand, chosen: Operand, otherwise: Operand) -> Operand:
        if condition.width > 1:
            condition, chosen, otherwise = self._matched(condition, chosen, otherwise)
        chosen, otherwise = self._matched(chosen, otherwise)
        return self.emit(chosen.element, f"select {condition}, {chosen}, {otherwise}", chosen.width)

    def convert(self, opcode: str, value: Operand, element: str, width: int | None = None) -> Operand:
        result = Operand(element, "", width or value.width)
        return (
            value
            if result.type == value.type
            else self.emit(element, f"{opcode} {value} to {result.type}", result.width)
        )

    def resize(self, value: Operand, element: str, signed: bool = True) -> Operand:
        is_narrower = int(element[1:]) < int(value.element[1:])
        return self.convert("trunc" if is_narrower else "sext" if signed else "zext", value, element)

    def intrinsic(self, name: str, *operands: Operand, element: str | None = None) -> Operand:
        """An elementwise intrinsic. LLVM's parser declares it, and derives the type suffix."""
        matched = self._matched(*operands)
        result = Operand(element or matched[0].element, "", matched[0].width)
        return self.emit(
            result.element, f"call {result.type} @llvm.{name}({', '.join(map(str, matched))})", result.width
        )

    def bind(self, symbol: Symbol, value: Operand) -> None:
        if symbol in self._symbols:
            for known in self._indices.maps:
                for key in [key for key in known if symbol in key[0].symbols]:
                    del known[key]
        self._symbols[symbol] = value

    def index(self, index: Index, element: str) -> Operand:
        """A vector if the index mentions the position in one."""
        if index.constant is not None:
            return Operand(element, str(_wrapped(index.constant, element)))
        if (index, element) not in self._indices:
            self._indices[index, element] = self._index(index, element)
        return self._indices[index, element]

    def _index(self, index: Index, element: str) -> Operand:
        if isinstance(index, Symbol):
            if index not in self._symbols and index is element_of(index.extent.offset):
                return sequence(element, range(index.extent.offset))
            return self.resize(self._symbols[index], element)
        if isinstance(index, Binary):
            return self._binary_atom(index, element)
        if index.offset:
            return self.binary("add", self.index(index - index.offset, element), _wrapped(index.offset, element))
        terms = []
        for monomial, coefficient in index.terms:
            factors = sorted((self.index(atom, element) for atom in monomial), key=lambda operand: operand.width)
            term = functools.reduce(functools.partial(self.binary, "mul"), factors)
            terms.append(term if coefficient == 1 else self.binary("mul", term, _wrapped(coefficient, element)))
        return functools.reduce(functools.partial(self.binary, "add"), sorted(terms, key=lambda operand: operand.width))

    def _binary_atom(self, atom: Binary, element: str) -> Operand:
        if element == "i64" and atom.operator in ("//", "%") and fits_32_bits(atom.left) and fits_32_bits(atom.right):
            return self.resize(self.index(atom, "i32"), element)  # wide division is slow, above all on vectors
        left, right = self.index(atom.left, element), self.index(atom.right, element)
        if atom.operator == "xor":
            return self.binary("xor", left, right)
        if atom.operator in ("min", "max"):
            return self.intrinsic(f"s{atom.operator}", left, right)
        if atom.right.constant is None:  # only an empty tensor has a zero divisor
            right = self.intrinsic("smax", right, Operand(element, "1"))
        if atom.left.is_nonnegative:
            return self.binary("udiv" if atom.operator == "//" else "urem", left, right)
        # For negative x, floor(x / d) is ~(~x / d).
        sign = self.binary("ashr", left, int(element[1:]) - 1)
        quotient = self.binary("xor", self.binary("udiv", self.binary("xor", left, sign), right), sign)
        return quotient if atom.operator == "//" else self.binary("sub", left, self.binary("mul", quotient, right))


def _wrapped(value: int, element: str) -> int:
    half = 1 << int(element[1:]) - 1
    return (value + half) % (2 * half) - half


def fits_32_bits(index: Index) -> bool:
    return (index + 2**30).is_within(2**31)


def part_with(index: Index, symbol: Symbol) -> Index:
    """The terms that mention `symbol`."""
    if symbol not in index.symbols:
        return ZERO
    return total(
        product([c, *monomial]) for monomial, c in index.terms if any(symbol in atom.symbols for atom in monomial)
    )
