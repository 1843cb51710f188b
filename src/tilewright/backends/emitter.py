"""Thread IR to LLVM IR: everything that does not depend on the target. 16-bit floats are carried as integers."""

from __future__ import annotations

import abc
import functools
import hashlib
import struct

import numpy as np

from tilewright.backends.llvm_text import FunctionWriter, Operand, sequence, vector_type
from tilewright.buffers import Buffer
from tilewright.dtypes import DType
from tilewright.indexing.expression import Index, as_index
from tilewright.indexing.maps import Bound, Bounds
from tilewright.targets import Target
from tilewright.thread import ir
from tilewright.thread.ir import Kernel, Value

NAME = "KERNEL_NAME"

# Opcodes for floats, signed integers and unsigned integers.
_BINARY = {
    "add": ("fadd", "add", "add"),
    "subtract": ("fsub", "sub", "sub"),
    "multiply": ("fmul", "mul", "mul"),
    "divide": ("fdiv", "sdiv", "udiv"),
    "equal": ("fcmp oeq", "icmp eq", "icmp eq"),
    "less": ("fcmp olt", "icmp slt", "icmp ult"),
    "less_equal": ("fcmp ole", "icmp sle", "icmp ule"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shift_left": ("", "shl", "shl"),
    "shift_right": ("", "ashr", "lshr"),
}
_INTRINSICS = {
    "maximum": ("maximum", "smax", "umax"),
    "minimum": ("minimum", "smin", "umin"),
    "abs": ("fabs",),
    "fma": ("fma",),
    "ldexp": ("ldexp",),
    "sqrt": ("sqrt",),
    "floor": ("floor",),
    "ceil": ("ceil",),
    "round": ("roundeven",),
}


def kind_of(dtype: DType) -> int:
    """The column for it in tables of opcodes."""
    return 0 if dtype.is_float else 1 if dtype.is_signed else 2


def memory_type(dtype: DType) -> str:
    return {DType.FLOAT32: "float", DType.FLOAT64: "double"}.get(dtype, f"i{8 * dtype.bytes}")


def register_type(dtype: DType) -> str:
    return "i1" if dtype is DType.BOOL else memory_type(dtype)


class Emitter(FunctionWriter, abc.ABC):
    variable_space: str | None = None  # the address space of mutable values, unless it is the default

    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__()
        self.kernel, self.target = kernel, target
        self.index_type = f"i{kernel.index_bits}"
        self.pointers: dict[Buffer, Operand] = {}
        self._values: dict[Value, Operand] = {}
        self._metadata: list[str] = []

    @abc.abstractmethod
    def definition(self) -> str:
        """The module, with the entry point called `NAME`."""

    @abc.abstractmethod
    def load(self, load: ir.Load) -> Operand:
        """The value, in its memory type."""

    @abc.abstractmethod
    def store(self, store: ir.Store, value: Operand) -> None: ...

    @abc.abstractmethod
    def round_to_bfloat16(self, value: Operand) -> Operand: ...

    def widen_bfloat16(self, value: Operand) -> Operand:
        return self.convert("bitcast", self.binary("shl", self.convert("zext", value, "i32"), 16), "float")

    def round_to_integer(self, value: Operand, source: DType, dtype: DType) -> Operand:
        """Towards zero. It saturates, and NaN gives 0."""
        return self.intrinsic("fptosi.sat" if dtype.is_signed else "fptoui.sat", value, element=register_type(dtype))

    def target_intrinsic(self, intrinsic: ir.Intrinsic) -> None:
        raise AssertionError(f"{self.target.name} has no {intrinsic.name}")

    def module(self) -> tuple[str, str]:
        """The entry point's name and the text. The name comes from the text, so equal kernels are one."""
        text = "\n".join([self.definition(), *self._metadata])
        name = f"kernel_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
        return name, text.replace(NAME, name)

    def read(self, value: Value) -> Operand:
        known = self._values[value]
        if not value.mutable:
            return known
        return self.emit(known.element, f"load {known.type}, {self._variable(value)}", known.width)

    def _variable(self, value: Value) -> Operand:
        return Operand(f"ptr {self.variable_space}" if self.variable_space else "ptr", self._values[value].text)

    def write(self, value: Value, operand: Operand) -> None:
        operand = self.splat(operand, value.width)
        if not value.mutable:
            self._values[value] = operand
            return
        if value not in self._values:
            self._values[value] = operand._replace(text=self.fresh("%variable"))
            space = f", {self.variable_space}" if self.variable_space else ""
            self.entry.append(f"{self._values[value].text} = alloca {operand.type}{space}")
        self.lines.append(f"store {operand}, {self._variable(value)}")

    def address(self, buffer: Buffer, offset: Index) -> Operand:
        """The constant part is added last, so that it can become an instruction's immediate."""
        pointer = self.pointers[buffer]
        for part in (offset - offset.offset, as_index(offset.offset)):
            if part.constant != 0:
                step = self.index(part, self.index_type)
                pointer = self.emit(pointer.element, f"getelementptr {memory_type(buffer.dtype)}, {pointer}, {step}")
        return pointer

    def holds(self, bound: Bound) -> Operand:
        return self.binary("icmp ult", *(self.index(index, self.index_type) for index in bound))

    def test(self, bounds: Bounds) -> Operand:
        conditions = sorted(map(self.holds, bounds), key=lambda condition: condition.width)
        return functools.reduce(functools.partial(self.binary, "and"), conditions or [Operand("i1", "true")])

    def block(self, block: ir.Block) -> None:
        for operation in block:
            match operation:
                case ir.Constant(result, bits):
                    self.write(result, constant(result.dtype, bits))
                case ir.IndexOf(result, index):
                    self.write(result, self.index(index, register_type(result.dtype)))
                case ir.Test(result, bounds):
                    self.write(result, self.test(bounds))
                case ir.Compute(result):
                    self.write(result, self._compute(operation))
                case ir.Extract(result, vector, start):
                    self.write(result, self.slice(self.read(vector), start, result.width))
                case ir.Load(result):
                    value = self.load(operation)
                    self.write(result, self.binary("icmp ne", value, 0) if result.dtype is DType.BOOL else value)
                case ir.Store(value):
                    self.store(operation, self.convert("zext", self.read(value), memory_type(value.dtype)))
                case ir.Let(symbol, Value() as value):
                    self.bind(symbol, self.read(value))
                case ir.Let(symbol, Index() as index):
                    self.bind(symbol, self.index(index, self.index_type))
                case ir.For():
                    self._for(operation)
                case ir.If():
                    self._if(operation)
                case ir.Intrinsic():
                    self.target_intrinsic(operation)

    def _for(self, loop: ir.For) -> None:
        start, stop, step = (self.index(index, self.index_type) for index in (loop.start, loop.stop, loop.step))
        head, body, latch, done = map(self.fresh, ("head", "body", "latch", "done"))
        before, following = self.label, self.fresh()
        self.lines.append(f"br label %{head}")
        self.begin(head)
        counter = self.emit(start.element, f"phi {start.type} [{start.text}, %{before}], [{following}, %{latch}]")
        self.lines.append(f"br {self.binary('icmp slt', counter, stop)}, label %{body}, label %{done}")
        self.begin(body)
        with self.scope():
            self.bind(loop.variable, counter)
            self.block(loop.body)
        self.lines.append(f"br label %{latch}")
        self.begin(latch)
        number = len(self._metadata)
        hint = f'!"llvm.loop.unroll.count", i32 {loop.unroll}' if loop.unroll > 1 else '!"llvm.loop.unroll.disable"'
        self._metadata.append(f"!{number} = distinct !{{!{number}, !{{{hint}}}}}")
        self.lines += [f"{following} = add nsw {counter}, {step.text}", f"br label %{head}, !llvm.loop !{number}"]
        self.begin(done)

    def _if(self, branch: ir.If) -> None:
        *labels, done = map(self.fresh, ("then", "else", "done"))
        self.lines.append(f"br {self.read(branch.condition)}, label %{labels[0]}, label %{labels[1]}")
        for label, block in zip(labels, (branch.body, branch.otherwise), strict=True):
            self.begin(label)
            with self.scope():
                self.block(block)
            self.lines.append(f"br label %{done}")
        self.begin(done)

    def slice(self, vector: Operand, start: int, width: int) -> Operand:
        if width == vector.width:
            return vector
        if width == 1:
            return self.emit(vector.element, f"extractelement {vector}, i32 {start}")
        mask = sequence("i32", range(start, start + width))
        return self.emit(vector.element, f"shufflevector {vector}, {vector.type} poison, {mask}", width)

    def join(self, parts: list[Operand]) -> Operand:
        elements = [self.slice(part, position, 1) for part in parts for position in range(part.width)]
        if len(elements) == 1:
            return elements[0]
        result = Operand(parts[0].element, "poison", len(elements))
        for position, element in enumerate(elements):
            result = self.emit(result.element, f"insertelement {result}, {element}, i32 {position}", result.width)
        return result

    def _compute(self, compute: ir.Compute) -> Operand:
        operands = list(map(self.read, compute.operands))
        source, name, first = compute.operands[0].dtype, compute.operation, operands[0]
        match name:
            case "move":
                return first
            case "join":
                return self.join(operands)
            case "select":
                return self.select(*operands)
            case "cast":
                return self._cast(first, source, compute.result.dtype)
            case "bitcast":
                return self.convert("bitcast", first, register_type(compute.result.dtype))
        return self.arithmetic(name, source, operands)

    def arithmetic(self, name: str, dtype: DType, operands: list[Operand]) -> Operand:
        kind, first = kind_of(dtype), operands[0]
        zero = Operand(first.element, "zeroinitializer", first.width)
        if name == "negate":
            return (
                self.emit(first.element, f"fneg {first}", first.width)
                if dtype.is_float
                else self.binary("sub", zero, first)
            )
        if name == "abs" and not dtype.is_float:
            return self.intrinsic("smax", first, self.binary("sub", zero, first)) if dtype.is_signed else first
        if name == "divide" and dtype.is_signed:  # the least integer divided by -1 would trap
            negates = self.binary("icmp eq", operands[1], -1)
            quotient = self.binary("sdiv", first, self.select(negates, Operand(first.element, "1"), operands[1]))
            return self.select(negates, self.binary("sub", zero, first), quotient)
        if name in _BINARY:
            return self.binary(_BINARY[name][kind], *operands)
        return self.intrinsic(_INTRINSICS[name][kind], *operands)

    def _cast(self, value: Operand, source: DType, dtype: DType) -> Operand:
        if source is dtype:
            return value
        if source is DType.BFLOAT16:
            return self._cast(self.widen_bfloat16(value), DType.FLOAT32, dtype)
        if source is DType.FLOAT16:
            return self._cast(
                self.convert("fpext", self.convert("bitcast", value, "half"), "float"), DType.FLOAT32, dtype
            )
        if dtype is DType.BFLOAT16:
            return self.round_to_bfloat16(self._cast(value, source, DType.FLOAT32))
        if dtype is DType.FLOAT16:
            if source is DType.FLOAT64:
                value, source = self._round_to_odd(value), DType.FLOAT32
            return self.convert(
                "bitcast", self.convert("fptrunc", self._cast(value, source, DType.FLOAT32), "half"), "i16"
            )
        element = register_type(dtype)
        if dtype is DType.BOOL:
            return self.binary(
                "fcmp une" if source.is_float else "icmp ne",
                value,
                Operand(value.element, "zeroinitializer", value.width),
            )
        if source.is_float and dtype.is_float:
            return self.convert("fpext" if dtype.bytes > source.bytes else "fptrunc", value, element)
        if source.is_float:
            return self.round_to_integer(value, source, dtype)
        if dtype.is_float:
            return self.convert("sitofp" if source.is_signed else "uitofp", value, element)
        return self.resize(value, element, source.is_signed)

    def _round_to_odd(self, value: Operand) -> Operand:
        """A float64 as float32, with the last bit set if any were lost. Rounding that again is like rounding once."""
        nearest = self.convert("fptrunc", value, "float")
        rounded, exact = (self.intrinsic("fabs", x) for x in (self.convert("fpext", nearest, "double"), value))
        grew, changed = (
            self.convert("zext", self.binary(f"fcmp {relation}", rounded, exact), "i32") for relation in ("ogt", "one")
        )
        truncated = self.binary("sub", self.convert("bitcast", nearest, "i32"), grew)
        return self.convert("bitcast", self.binary("or", truncated, changed), "float")


def constant(dtype: DType, bits: bytes) -> Operand:
    if dtype.is_float and dtype is dtype.computed:
        double = float(np.frombuffer(bits, dtype.numpy)[0])
        return Operand(register_type(dtype), f"0x{struct.pack('>d', double).hex().upper()}")
    number = int.from_bytes(bits, "little", signed=True)
    return Operand(register_type(dtype), str(bool(number)).lower() if dtype is DType.BOOL else str(number))


def accessed_type(buffer: Buffer, width: int) -> str:
    return vector_type(memory_type(buffer.dtype), width)
