"""Thread IR to a SPIR-V module, with a term for each element of a vector.

wgpu cannot ask for a subgroup size, and a driver may choose one for each kernel. So the target's subgroup is just so
many consecutive invocations: a shuffle stays within the hardware's subgroup if that is wide enough, and otherwise goes
through workgroup memory. The driver knows which, and keeps only one of the two branches.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import operator
from collections.abc import Callable
from functools import cached_property

from tilewright.backends.spirv.function import Function, Pointer, Term, integer_type
from tilewright.backends.spirv.memory import Memory
from tilewright.backends.spirv.numbers import calculate, from_bits, index_operation, to_bits
from tilewright.backends.spirv.widening import accesses_of, least_widths, widen_loads
from tilewright.backends.spirv.words import BuiltIn, Op, Scope
from tilewright.buffers import Buffer, Space
from tilewright.dtypes import DType
from tilewright.graph.ir import REPLACE
from tilewright.indexing.expression import Binary, Index, Symbol, as_index
from tilewright.indexing.layout import element_of
from tilewright.indexing.maps import Bounds
from tilewright.program import fault_code
from tilewright.runtime import vulkan_interface as interface
from tilewright.runtime.vulkan_interface import Capability, LaunchWord
from tilewright.targets import Target
from tilewright.thread import ir
from tilewright.thread.ir import Kernel, Value

_U32 = DType.UINT32
_ORDERS_WORKGROUP_MEMORY = 0x108  # acquire and release


class SpirvEmitter:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.kernel, self.target = widen_loads(kernel), target
        self.function = Function(len(LaunchWord) + len(kernel.sizes))
        self.index_type = integer_type(kernel.index_bits // 8, is_signed=True)
        self._symbols: dict[Symbol, Term] = {}
        self._values: dict[Value, list[Term]] = {}
        self._variables: dict[Value, list[Pointer]] = {}
        self._bindings = {
            buffer: interface.FIRST_BUFFER_BINDING + number
            for number, buffer in enumerate(dict.fromkeys([*kernel.parameters, ir.STATUS]))
        }
        widths = {**least_widths(accesses_of(self.kernel)), ir.STATUS: 1}
        self._memory = {x: Memory(self.function, x, width, self._bindings.get(x)) for x, width in widths.items()}

    def module(self) -> tuple[str, bytes]:
        """A name that comes from the code, so that equal kernels are one, and the code."""
        kernel, function = self.kernel, self.function
        self._thread = self._built_in(BuiltIn.LOCAL_INVOCATION_INDEX)
        workgroup = self._built_in(BuiltIn.WORKGROUP_ID, 3) + function.launch_word(LaunchWord.FIRST_WORKGROUP)
        self._symbols = {size: function.launch_word(len(LaunchWord) + n) for n, size in enumerate(kernel.sizes)}
        self._symbols[kernel.workgroup] = workgroup
        self._symbols[kernel.subgroup] = self._thread / self.target.lanes
        self._symbols[kernel.lane] = self._thread & self.target.lanes - 1
        if any(isinstance(x, ir.Intrinsic) and x.name == "shuffle_xor" for x in ir.operations(kernel.body)):
            function.module.capabilities |= {Capability.GROUP_NON_UNIFORM, Capability.GROUP_NON_UNIFORM_SHUFFLE}
            self._subgroup_size = self._built_in(BuiltIn.SUBGROUP_SIZE)
            lane = self._built_in(BuiltIn.SUBGROUP_LOCAL_INVOCATION_ID)
            self._fail_if(~lane.equals(self._thread & self._subgroup_size - 1), interface.SCATTERED_SUBGROUPS)
        self._block(kernel.body)
        code = function.assemble(kernel.threads)
        return f"kernel_{hashlib.sha256(code).hexdigest()[:16]}", code

    def _built_in(self, name: BuiltIn, width: int = 1) -> Term:
        module = self.function.module
        return Pointer(self.function, _U32, width, module.built_in(name, module.number_type(_U32, width))).load()[0]

    def _word(self, value: int) -> Term:
        return self.function.constant(_U32, value)

    def _fail_if(self, condition: Term, message: str) -> None:
        with self.function.when(condition):
            self._memory[ir.STATUS].store(self._word(0), [self._word(fault_code(message))])

    def _read(self, value: Value, width: int = 0) -> list[Term]:
        terms = [x.load()[0] for x in self._variables[value]] if value.mutable else self._values[value]
        return terms * (width // len(terms) or 1)

    def _write(self, value: Value, terms: list[Term]) -> None:
        terms = terms * (value.width // len(terms))
        if not value.mutable:
            self._values[value] = terms
            return
        if value not in self._variables:
            self._variables[value] = [self.function.variable(term.dtype) for term in terms]
        for variable, term in zip(self._variables[value], terms, strict=True):
            variable.store(term)

    def _index(self, index: Index, dtype: DType | None = None) -> Term:
        """At the first element of a vector, unless `_elements` has bound another."""
        dtype = dtype or self.index_type
        if isinstance(index, Symbol):
            return self._symbols.get(index, self._word(0)).resized(dtype)
        if isinstance(index, Binary):
            sides = self._index(index.left, dtype), self._index(index.right, dtype)
            return index_operation(index.operator, *sides, index.right.constant)
        terms = []
        for monomial, coefficient in (index - index.offset).terms:
            term = functools.reduce(operator.mul, (self._index(atom, dtype) for atom in monomial))
            terms.append(term if coefficient == 1 else term * coefficient)
        if index.offset or not terms:  # it comes last, so that the rest is shared
            terms.append(self.function.constant(dtype, index.offset))
        return functools.reduce(operator.add, terms)

    def _elements(self, width: int, term: Callable[[], Term]) -> list[Term]:
        terms = []
        for position in reversed(range(width)):
            self._symbols[element_of(width)] = self._word(position)
            terms.append(term())
        return terms[::-1]

    def _test(self, bounds: Bounds) -> Term:
        holding = [self._index(position).bits < self._index(extent).bits for position, extent in bounds]
        return functools.reduce(operator.and_, holding or [self.function.constant(DType.BOOL, True)])

    def _number(self, index: Index, dtype: DType) -> Term:
        wide = DType.INT64 if dtype.bytes == 8 else self.index_type
        return calculate("cast", wide, dtype, self._index(index, wide))

    def _constant(self, dtype: DType, data: bytes) -> Term:
        if dtype.is_float and dtype is dtype.computed:
            return self.function.float_of(dtype, data)
        bits = self.function.constant(integer_type(max(4, dtype.bytes)), int.from_bytes(data, "little"))
        return from_bits(bits, dtype)

    def _block(self, block: ir.Block) -> None:
        for operation in block:
            match operation:
                case ir.Constant(result, bits):
                    self._write(result, [self._constant(result.dtype, bits)])
                case ir.IndexOf(result, index):
                    number = functools.partial(self._number, index, result.dtype)
                    self._write(result, self._elements(result.width, number))
                case ir.Test(result, bounds):
                    self._write(result, self._elements(result.width, functools.partial(self._test, bounds)))
                case ir.Compute(result, "join", operands):
                    self._write(result, [term for operand in operands for term in self._read(operand)])
                case ir.Compute(result, name, operands):
                    elements = zip(*(self._read(operand, result.width) for operand in operands), strict=True)
                    self._write(result, [calculate(name, operands[0].dtype, result.dtype, *x) for x in elements])
                case ir.Extract(result, vector, start):
                    self._write(result, self._read(vector)[start : start + result.width])
                case ir.Load(result, buffer, offset, bounds):
                    is_wanted = self._test(bounds) if bounds else None
                    self._write(result, self._memory[buffer].load(self._index(offset), result.width, is_wanted))
                case ir.Store(value, buffer, offset, bounds, combiner) if combiner in (None, REPLACE):
                    first = self._index(offset)  # outside the branch, so that other stores can share it
                    with self.function.when(self._test(bounds)) if bounds else contextlib.nullcontext():
                        self._memory[buffer].store(first, self._read(value))
                case ir.Let(symbol, Value() as value):
                    self._symbols[symbol] = self._read(value)[0]
                case ir.Let(symbol, Index() as index):
                    self._symbols[symbol] = self._index(index)
                case ir.For():
                    self._for(operation)
                case ir.If(condition, body, otherwise):
                    with self.function.when(self._read(condition)[0], functools.partial(self._block, otherwise)):
                        self._block(body)
                case ir.Intrinsic("workgroup_barrier" | "subgroup_barrier"):
                    self._barrier()
                case ir.Intrinsic("shuffle_xor", (Value() as value,), (result,), attributes):
                    self._write(result, [self._shuffle(x, value.dtype, attributes["mask"]) for x in self._read(value)])
                case _:
                    raise AssertionError(f"{self.target.name} has no {operation}")

    def _for(self, loop: ir.For) -> None:
        start, stop, step = map(self._index, (loop.start, loop.stop, loop.step))
        counter = self.function.variable(self.index_type)
        counter.store(start)
        with self.function.repeat(lambda: counter.load()[0] < stop):
            (position,) = counter.load()
            self._symbols[loop.variable] = position
            self._block(loop.body)
            counter.store(position + step)
        # Mesa's software driver leaves all loops once an invocation has made 65535 turns.
        self._fail_if(counter.load()[0] < stop, interface.LOOP_CUT_SHORT)

    def _barrier(self) -> None:
        scope = self._word(Scope.WORKGROUP).number
        self.function.add(Op.CONTROL_BARRIER, scope, scope, self._word(_ORDERS_WORKGROUP_MEMORY).number)

    @cached_property
    def _exchange(self) -> Memory:
        return Memory(self.function, Buffer("shuffled", _U32, as_index(self.kernel.threads), Space.STAGED), 1, None)

    def _shuffle(self, x: Term, dtype: DType, mask: int) -> Term:
        bits = to_bits(x, dtype)
        halves = [bits >> shift if shift else bits for shift in range(0, 8 * bits.dtype.bytes, 32)]
        words = [self._shuffle_word(half.resized(_U32), mask).resized(bits.dtype) for half in halves]
        return from_bits(words[0] | words[1] << 32 if words[1:] else words[0], dtype)

    def _shuffle_word(self, word: Term, mask: int) -> Term:
        result = self.function.variable(_U32)

        def through_memory() -> None:
            self._exchange.store(self._thread, [word])
            self._barrier()
            result.store(*self._exchange.load(self._thread ^ mask, 1))
            self._barrier()

        with self.function.when(self._word(mask) < self._subgroup_size, through_memory):
            operands = self._word(Scope.SUBGROUP), word, self._word(mask)
            result.store(self.function.effect(Op.GROUP_NON_UNIFORM_SHUFFLE_XOR, _U32, *(x.number for x in operands)))
        return result.load()[0]
