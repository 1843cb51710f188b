"""What is particular to CPUs: masked vector accesses, and the entry point that the thread pool calls."""

from dataclasses import replace
from typing import TypeVar

import numpy as np

from tilewright.backends.emitter import NAME, Emitter, accessed_type, constant, memory_type
from tilewright.backends.llvm_text import Operand, fits_32_bits, part_with, sequence
from tilewright.buffers import Buffer
from tilewright.dtypes import Array, DType
from tilewright.indexing.expression import ZERO, Index, Symbol, maximum, minimum
from tilewright.indexing.layout import element_of
from tilewright.indexing.maps import Bound, open_bounds, symbols_of
from tilewright.targets import Target
from tilewright.targets.records import DotInstruction
from tilewright.thread import ir

_ZERO_RUNS = 1, 512, 2048, 8192  # bytes
_LONGEST_SHUFFLED_STRIDE = 4  # up to here, loading everything and picking beats a gather

Access = TypeVar("Access", ir.Load, ir.Store)


class CpuEmitter(Emitter):
    """The entry point takes an array of buffer addresses and sizes, a workgroup number, and the thread's scratch."""

    def __init__(self, kernel: ir.Kernel, target: Target) -> None:
        super().__init__(kernel, target)
        self._loops: list[Symbol] = []  # that are open
        self._zero_bytes = 0  # what loads whose mask fails read instead

    def definition(self) -> str:
        kernel = self.kernel
        buffers = [Operand("ptr", f"%buffer{n}") for n in range(len(kernel.parameters))]
        sizes = [Operand("i64", f"%size{n}") for n in range(len(kernel.sizes))]
        self.pointers.update(zip(kernel.parameters, buffers, strict=True))
        for symbol, value in zip(kernel.sizes, sizes, strict=True):
            self.bind(symbol, value)
        self.bind(kernel.workgroup, Operand("i64", "%workgroup"))
        for symbol in (kernel.subgroup, kernel.lane):
            self.bind(symbol, Operand("i64", "0"))
        for buffer, offset in kernel.staged.items():
            self.pointers[buffer] = self.emit("ptr", f"getelementptr i8, ptr %scratch, i64 {offset}")
        self.block(kernel.body)

        arguments = [*buffers, *sizes]
        declared = [
            *(f"ptr noalias {buffer.text}" for buffer in buffers),
            *map(str, sizes),
            "i64 %workgroup",
            "ptr noalias %scratch",
        ]
        unpacking = (
            f"%at{n} = getelementptr i64, ptr %arguments, i64 {n}\n{argument.text} = load {argument.type}, ptr %at{n}"
            for n, argument in enumerate(arguments)
        )
        widths = " ".join(f'"{x}-vector-width"="{8 * self.target.vector_bytes}"' for x in ("prefer", "min-legal"))
        return "\n".join(
            [
                f"@zeros = private constant [{self._zero_bytes} x i8] zeroinitializer, align 64",
                f"define private void @body({', '.join(declared)}) alwaysinline #0 {{\n{self.body()}\n}}",
                f"define void @{NAME}(ptr %arguments, i64 %workgroup, ptr %scratch) #0 {{",
                *unpacking,
                f"call void @body({', '.join(map(str, arguments))}, i64 %workgroup, ptr %scratch)\nret void\n}}",
                f'attributes #0 = {{ nounwind "no-builtins" {widths} }}',
            ]
        )

    def holds(self, bound: Bound) -> Operand:
        """A run of positions is compared by which of them fit, which is much cheaper than as 64-bit vectors."""
        element = next((x for x in bound.position.variables if x is element_of(x.extent.offset)), None)
        if element is None or element in bound.extent.symbols or (steps := _steps(bound.position, element)) is None:
            return super().holds(bound)
        first = bound.position - part_with(bound.position, element) + int(steps.min())
        positions = sequence("i32", (steps - steps.min()).tolist())

        def count(elements: Index) -> Operand:
            return self.resize(self.index(maximum(minimum(elements, int(np.ptp(steps)) + 1), 0), "i64"), "i32")

        below = self.binary("icmp slt", positions, count(bound.extent - first))
        if first.is_nonnegative:
            return below
        return self.binary("and", below, self.binary("icmp sge", positions, count(-first)))

    def select(self, condition: Operand, chosen: Operand, otherwise: Operand) -> Operand:
        result = super().select(condition, chosen, otherwise)
        self.lines[-1] += ", !unpredictable !{}"  # or LLVM makes branches of those in a loop
        return result

    def _addresses(self, buffer: Buffer, offset: Index, width: int) -> tuple[Operand, bool]:
        """One address if the access is contiguous, and else a vector of them."""
        varying = part_with(offset, element_of(width))
        base = self.address(buffer, offset - varying)
        if width == 1 or varying is element_of(width):
            return base, True
        steps = self.splat(self.index(varying, "i32" if fits_32_bits(varying) else "i64"), width)
        return self.emit("ptr", f"getelementptr {memory_type(buffer.dtype)}, {base}, {steps}", width), False

    def _halves(self, access: Access, width: int) -> list[Access]:
        """Of a masked access that is wider than a register. LLVM 22 cuts one wrongly where a whole part is masked."""
        element, half = element_of(width), element_of(width // 2)
        is_wide = width * access.buffer.dtype.bytes > self.target.vector_bytes
        if not is_wide or not self.target.has_masked_vectors or element not in symbols_of(access.bounds):
            return []
        return [
            replace(
                access, offset=access.offset.substitute(x), bounds=open_bounds(b.substitute(x) for b in access.bounds)
            )
            for x in ({element: half}, {element: half + width // 2})
        ]

    def load(self, load: ir.Load) -> Operand:
        buffer, width = load.buffer, load.result.width
        if self.target.has_masked_vectors and (picked := self._load_and_pick(load)):
            return picked
        if halves := self._halves(load, width):
            parts = [self.load(replace(half, result=ir.Value(buffer.dtype, width // 2))) for half in halves]
            return self.emit(
                parts[0].element, f"shufflevector {parts[0]}, {parts[1]}, {sequence('i32', range(width))}", width
            )
        pointer, is_contiguous = self._addresses(buffer, load.offset, width)
        mask = self.test(load.bounds)
        if not is_contiguous:
            return self._masked_load("gather", buffer, pointer, self.splat(mask, width))
        if mask.width == 1:
            return self._plain_load(buffer, self._or_zeros(load, mask) if load.bounds else pointer, width)
        if self.target.has_masked_vectors:
            return self._masked_load("load", buffer, pointer, mask)
        # Without masks LLVM goes element by element, so keep that for the vectors that need it.
        result, is_full = ir.Value(buffer.dtype, width, mutable=True), self._all(mask)
        with self.when(is_full):
            self.write(result, self._plain_load(buffer, pointer, width))
        with self.when(self.binary("xor", is_full, 1)):
            self.write(result, self._masked_load("load", buffer, pointer, mask))
        return self.read(result)

    def _or_zeros(self, load: ir.Load, mask: Operand) -> Operand:
        """Where the loop around it only moves the address, that comes after the choice, which can then be hoisted."""
        buffer, width = load.buffer, load.result.width
        is_steady = self._loops and self._loops[-1] not in symbols_of(load.bounds)
        steps = part_with(load.offset, self._loops[-1]) if is_steady else ZERO
        reach = next((n for n in _ZERO_RUNS if (steps * buffer.dtype.bytes).is_within(n)), 0)
        steps = steps if reach and element_of(width) not in steps.symbols else ZERO
        self._zero_bytes = max(self._zero_bytes, reach + width * buffer.dtype.bytes)
        start = self.select(mask, self._addresses(buffer, load.offset - steps, width)[0], Operand("ptr", "@zeros"))
        return self.emit("ptr", f"getelementptr {memory_type(buffer.dtype)}, {start}, {self.index(steps, 'i64')}")

    def _for(self, loop: ir.For) -> None:
        self._loops.append(loop.variable)
        super()._for(loop)
        self._loops.pop()

    def _load_and_pick(self, load: ir.Load) -> Operand | None:
        """For elements that lie close together, as those of a short stride, a repeat or a reflection do."""
        buffer, width, element = load.buffer, load.result.width, element_of(load.result.width)
        varying, picks = part_with(load.offset, element), _steps(load.offset, element)
        if picks is None or varying is element or not buffer.size.symbols.issubset(self.kernel.sizes):
            return None
        first, count = load.offset - varying + int(picks.min()), int(np.ptp(picks)) + 1
        if (span := max(width, 1 << (count - 1).bit_length())) > _LONGEST_SHUFFLED_STRIDE * width:
            return None
        lead = first.offset % (span - count + 1)  # so that neighbouring taps of a window share their run
        offset = first - lead + element_of(span)
        run = self.load(
            ir.Load(ir.Value(buffer.dtype, span), buffer, offset, open_bounds([Bound(offset, buffer.size)]))
        )
        order = sequence("i32", (picks - picks.min() + lead).tolist())
        picked = self.emit(run.element, f"shufflevector {run}, {run.type} poison, {order}", width)
        return self.select(self.test(load.bounds), picked, picked._replace(text="zeroinitializer"))

    def _plain_load(self, buffer: Buffer, pointer: Operand, width: int) -> Operand:
        return self.emit(
            memory_type(buffer.dtype),
            f"load {accessed_type(buffer, width)}, {pointer}, align {buffer.dtype.bytes}",
            width,
        )

    def _masked_load(self, kind: str, buffer: Buffer, pointer: Operand, mask: Operand) -> Operand:
        loaded = accessed_type(buffer, mask.width)
        call = f"call {loaded} @llvm.masked.{kind}({_aligned(pointer, buffer)}, {mask}, {loaded} zeroinitializer)"
        return self.emit(memory_type(buffer.dtype), call, mask.width)

    def _all(self, mask: Operand) -> Operand:
        return self.emit("i1", f"call i1 @llvm.vector.reduce.and({mask})")

    def store(self, store: ir.Store, value: Operand) -> None:
        if halves := self._halves(store, value.width):
            for number, half in enumerate(halves):
                self.store(half, self.slice(value, number * value.width // 2, value.width // 2))
            return
        pointer, is_contiguous = self._addresses(store.buffer, store.offset, value.width)
        mask = self.test(store.bounds)
        plain = f"store {value}, {pointer}, align {store.buffer.dtype.bytes}"
        if is_contiguous and mask.width == 1:
            with self.when(mask):
                self.lines.append(plain)
            return
        mask = self.splat(mask, value.width)
        kind = "store" if is_contiguous else "scatter"
        masked = f"call void @llvm.masked.{kind}({value}, {_aligned(pointer, store.buffer)}, {mask})"
        if self.target.has_masked_vectors or not is_contiguous:
            self.lines.append(masked)
            return
        is_full = self._all(mask)
        for condition, line in (is_full, plain), (self.binary("xor", is_full, 1), masked):
            with self.when(condition):
                self.lines.append(line)

    def target_intrinsic(self, intrinsic: ir.Intrinsic) -> None:
        results, values = intrinsic.results, list(map(self.read, ir.values_read(intrinsic)))
        match intrinsic.name, intrinsic.operands:
            case "prefetch_line", (ir.Address(buffer, offset),):  # for reading, into the second level
                self.lines.append(f"call void @llvm.prefetch({self.address(buffer, offset)}, i32 0, i32 2, i32 1)")
            case "as_words", _:
                self.write(results[0], self.convert("bitcast", values[0], "i32", results[0].width))
            case "interleave", _:
                width = results[0].width
                for result, first in zip(results, (0, width // 2), strict=True):
                    picks = sequence("i32", [first + n // 2 + n % 2 * width for n in range(width)])
                    shuffle = f"shufflevector {values[0]}, {values[1]}, {picks}"
                    self.write(result, self.emit(values[0].element, shuffle, width))
            case "dot", _:
                self.write(results[0], self._dot(intrinsic.attributes["instruction"], self.read(results[0]), values))
            case _:
                super().target_intrinsic(intrinsic)

    def _dot(self, instruction: DotInstruction, sums: Operand, words: list[Operand]) -> Operand:
        dtype = instruction.operand_types[0]
        element, width = "bfloat" if dtype.is_float else "i8", self.target.vector_bytes // dtype.bytes
        words = words[::-1] if instruction.is_swapped else words
        left, right = (self.convert("bitcast", self.splat(word, sums.width), element, width) for word in words)
        return self.emit(
            sums.element, f"call {sums.type} @llvm.{instruction.intrinsic}({sums}, {left}, {right})", sums.width
        )

    def arithmetic(self, name: str, dtype: DType, operands: list[Operand]) -> Operand:
        if name in ("maximum", "minimum") and dtype.is_float:
            # LLVM's own also orders the two zeros, which costs x86 several more instructions.
            left, right = operands
            extremum = self.select(
                self.binary("fcmp ogt" if name == "maximum" else "fcmp olt", left, right), left, right
            )
            return self.select(self.binary("fcmp uno", left, left), _number(np.nan, dtype), extremum)
        if name == "rough_maximum":
            return self.select(self.binary("fcmp ogt", *operands), *operands)
        return super().arithmetic(name, dtype, operands)

    def round_to_integer(self, value: Operand, source: DType, dtype: DType) -> Operand:
        """LLVM would saturate one element at a time."""
        limits = np.iinfo(dtype.numpy)
        result = self.convert("fptosi" if dtype.is_signed else "fptoui", value, memory_type(dtype))
        for relation, edge, number in ("oge", limits.max, limits.max), ("ole", limits.min, limits.min), ("uno", 0, 0):
            is_beyond = self.binary(f"fcmp {relation}", value, _number(edge, source))
            result = self.select(is_beyond, _number(number, dtype), result)
        return result

    def round_to_bfloat16(self, value: Operand) -> Operand:
        """In integers, as LLVM would call a library function that the process may not have."""
        bits = self.convert("bitcast", value, "i32")
        tie_breaker = self.binary("add", self.binary("and", self.binary("lshr", bits, 16), 1), 0x7FFF)
        rounded = self.select(
            self.binary("fcmp uno", value, value),
            self.binary("or", bits, 0x400000),
            self.binary("add", bits, tie_breaker),
        )
        return self.convert("trunc", self.binary("lshr", rounded, 16), "i16")


def _number(value: float, dtype: DType) -> Operand:
    return constant(dtype, np.array(value, dtype.numpy).tobytes())


def _steps(index: Index, element: Symbol) -> Array | None:
    """What each element of a vector adds to the index, if that is known and small."""
    varying = part_with(index, element)
    is_known = varying.symbols == {element} and fits_32_bits(varying)
    return varying.evaluate({element: np.arange(element.extent.offset)}) if is_known else None


def _aligned(pointer: Operand, buffer: Buffer) -> str:
    return f"{pointer.type} align {buffer.dtype.bytes} {pointer.text}"
