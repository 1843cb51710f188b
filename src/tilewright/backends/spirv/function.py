"""The body of a SPIR-V function: scalar terms with Python's operators, variables, and structured control flow."""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilewright.backends.spirv.words import Glsl, Module, Op, Storage, instruction
from tilewright.dtypes import DType
from tilewright.runtime.vulkan_interface import LAUNCH_BINDING, LaunchWord


def integer_type(size_bytes: int, is_signed: bool = False) -> DType:
    return DType(f"{'' if is_signed else 'u'}int{8 * size_bytes}")


def _operator(floats: Op | None, signed: Op, unsigned: Op | None = None, booleans: Op | None = None) -> _Operator:
    def apply(left: Term, right: Term | float) -> Term:
        dtype = left.dtype
        opcode = floats if dtype.is_float else booleans if dtype is DType.BOOL else None
        opcode = opcode or (signed if dtype.is_signed else unsigned or signed)
        result = DType.BOOL if Op.I_EQUAL <= opcode <= Op.F_ORD_LESS_THAN_EQUAL else dtype
        return left.function.term(opcode, result, left.number, left.like(right).number)

    return apply


@dataclass(frozen=True, eq=False)
class Term:
    """A boolean, or a number of 32 or 64 bits. A Python number beside it takes its type."""

    function: Function
    dtype: DType
    number: int
    is_negative_constant: bool = False  # these two are known of floats only
    is_negation: bool = False

    def like(self, value: Term | float) -> Term:
        return value if isinstance(value, Term) else self.function.constant(self.dtype, value)

    __add__ = _operator(Op.F_ADD, Op.I_ADD)
    __sub__ = _operator(Op.F_SUB, Op.I_SUB)
    __mul__ = _operator(Op.F_MUL, Op.I_MUL)
    __truediv__ = _operator(Op.F_DIV, Op.U_DIV)  # of floats, or of unsigned integers
    __and__ = _operator(None, Op.BITWISE_AND, booleans=Op.LOGICAL_AND)
    __or__ = _operator(None, Op.BITWISE_OR, booleans=Op.LOGICAL_OR)
    __xor__ = _operator(None, Op.BITWISE_XOR, booleans=Op.LOGICAL_NOT_EQUAL)
    __lt__ = _operator(Op.F_ORD_LESS_THAN, Op.S_LESS_THAN, Op.U_LESS_THAN)
    __le__ = _operator(Op.F_ORD_LESS_THAN_EQUAL, Op.S_LESS_THAN_EQUAL, Op.U_LESS_THAN_EQUAL)
    equals = _operator(Op.F_ORD_EQUAL, Op.I_EQUAL)

    def __invert__(self) -> Term:
        return self.unary(Op.LOGICAL_NOT, self.dtype) if self.dtype is DType.BOOL else self ^ -1

    def __lshift__(self, count: Term | int) -> Term:
        return self._shift(Op.SHIFT_LEFT_LOGICAL, count)

    def __rshift__(self, count: Term | int) -> Term:
        return self._shift(Op.SHIFT_RIGHT_ARITHMETIC if self.dtype.is_signed else Op.SHIFT_RIGHT_LOGICAL, count)

    def _shift(self, opcode: Op, count: Term | int) -> Term:
        word = count.resized(DType.UINT32) if isinstance(count, Term) else self.function.constant(DType.UINT32, count)
        return self.function.term(opcode, self.dtype, self.number, word.number)

    def unary(self, opcode: Op, dtype: DType) -> Term:
        return self.function.term(opcode, dtype, self.number)

    def glsl(self, name: Glsl, *others: Term) -> Term:
        operands = (x.number for x in (self, *others))
        return self.function.term(Op.EXT_INST, self.dtype, self.function.module.glsl, name, *operands)

    def select(self, chosen: Term, otherwise: Term | float) -> Term:
        return self.function.term(Op.SELECT, chosen.dtype, self.number, chosen.number, chosen.like(otherwise).number)

    def viewed(self, dtype: DType) -> Term:
        return self if dtype is self.dtype else self.unary(Op.BITCAST, dtype)

    @property
    def bits(self) -> Term:
        return self.viewed(integer_type(self.dtype.bytes))

    def resized(self, dtype: DType) -> Term:
        """An integer or a boolean as another integer."""
        if self.dtype is DType.BOOL:
            return self.select(self.function.constant(dtype, 1), 0)
        if dtype.bytes == self.dtype.bytes:
            return self.viewed(dtype)
        if self.dtype.is_signed and dtype.bytes == 8:  # Mesa 22 goes wrong when it compares this with a constant
            return self.unary(Op.S_CONVERT, DType.INT64).opaque.viewed(dtype)
        return self.bits.unary(Op.U_CONVERT, integer_type(dtype.bytes)).viewed(dtype)

    @property
    def opaque(self) -> Term:
        """The same number, of which the driver knows nothing. See `Function.constant`."""
        return (self.bits + self.unknown_zero).viewed(self.dtype)

    @property
    def unknown_zero(self) -> Term:
        return self.function.launch_word(LaunchWord.ZERO).resized(self.bits.dtype)


_Operator = Callable[[Term, Term | float], Term]


class Pointer(NamedTuple):
    function: Function
    dtype: DType
    width: int
    number: int

    def load(self) -> list[Term]:
        function = self.function
        whole = function.value(Op.LOAD, function.module.number_type(self.dtype, self.width), self.number)
        if self.width == 1:
            return [Term(function, self.dtype, whole)]
        return [function.term(Op.COMPOSITE_EXTRACT, self.dtype, whole, n) for n in range(self.width)]

    def store(self, *terms: Term) -> None:
        function, whole = self.function, terms[0].number
        if self.width > 1:
            kind = function.module.number_type(self.dtype, self.width)
            whole = function.value(Op.COMPOSITE_CONSTRUCT, kind, *(term.number for term in terms))
        function.add(Op.STORE, self.number, whole)


class Function:
    def __init__(self, launch_words: int) -> None:
        self.module = Module()
        self._variables: list[int] = []
        self._words: list[int] = []
        self._known: ChainMap[Hashable, Term] = ChainMap()
        launch = self.module.uniform_words(LAUNCH_BINDING, launch_words)
        members = (self.constant(DType.UINT32, n) for n in range(launch_words))
        self._launch = [self.element(Storage.UNIFORM, launch, DType.UINT32, 1, n).load()[0] for n in members]

    def launch_word(self, position: int) -> Term:
        return self._launch[position]

    def assemble(self, threads: int) -> bytes:
        return self.module.assemble(self._variables + self._words, threads)

    def add(self, opcode: Op, *operands: int) -> None:
        self._words += instruction(opcode, *operands)

    def value(self, opcode: Op, kind: int, *operands: int) -> int:
        self.add(opcode, kind, result := self.module.fresh(), *operands)
        return result

    def effect(self, opcode: Op, dtype: DType, *operands: int) -> Term:
        return Term(self, dtype, self.value(opcode, self.module.number_type(dtype), *operands))

    def term(self, opcode: Op, dtype: DType, *operands: int) -> Term:
        """A pure instruction, which is emitted once in a scope."""
        if (key := (opcode, dtype, operands)) not in self._known:
            self._known[key] = self.effect(opcode, dtype, *operands)
        return self._known[key]

    def constant(self, dtype: DType, value: float) -> Term:
        """Vulkan lets a driver treat floats as real numbers: `x * 0` may become 0, and `x + c - c` may become `x`.

        wgpu drops the decoration that forbids this, and refuses infinite constants. So the bits of every float constant
        are combined with a zero that only the launch gives.
        """
        if not dtype.is_float:
            return Term(self, dtype, self.module.constant(dtype, int(value)))
        return self.float_of(dtype, np.array(value, dtype.numpy).tobytes())

    def float_of(self, dtype: DType, data: bytes) -> Term:
        bits = self.constant(integer_type(dtype.bytes), int.from_bytes(data, "little"))
        return Term(self, dtype, bits.opaque.viewed(dtype).number, is_negative_constant=data[-1] >= 0x80)

    def variable(self, dtype: DType) -> Pointer:
        kind = self.module.type(Op.TYPE_POINTER, Storage.FUNCTION, self.module.number_type(dtype))
        self._variables += instruction(Op.VARIABLE, kind, result := self.module.fresh(), Storage.FUNCTION)
        return Pointer(self, dtype, 1, result)

    def element(self, storage: Storage, base: int, dtype: DType, width: int, *path: Term) -> Pointer:
        kind = self.module.type(Op.TYPE_POINTER, storage, self.module.number_type(dtype, width))
        return Pointer(self, dtype, width, self.value(Op.ACCESS_CHAIN, kind, base, *(step.number for step in path)))

    @contextlib.contextmanager
    def _block(self, label: int, successor: int) -> Iterator[None]:
        self.add(Op.LABEL, label)
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents
        self.add(Op.BRANCH, successor)

    @contextlib.contextmanager
    def when(self, condition: Term, otherwise: Callable[[], None] = lambda: None) -> Iterator[None]:
        taken, skipped, done = (self.module.fresh() for _ in range(3))
        self.add(Op.SELECTION_MERGE, done, 0)
        self.add(Op.BRANCH_CONDITIONAL, condition.number, taken, skipped)
        with self._block(taken, done):
            yield
        with self._block(skipped, done):
            otherwise()
        self.add(Op.LABEL, done)

    @contextlib.contextmanager
    def repeat(self, goes_on: Callable[[], Term]) -> Iterator[None]:
        head, test, body, latch, done = (self.module.fresh() for _ in range(5))
        self.add(Op.BRANCH, head)
        with self._block(head, test):
            self.add(Op.LOOP_MERGE, done, latch, 0)
        with self._block(test, latch):
            self.add(Op.BRANCH_CONDITIONAL, goes_on().number, body, done)
            self.add(Op.LABEL, body)
            yield
        with self._block(latch, head):
            pass
        self.add(Op.LABEL, done)
