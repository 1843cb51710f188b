"""What the LLVM emitters of all GPUs share: parameters, plain and atomic accesses, and shuffles."""

import abc

from tilewright.backends.emitter import Emitter, accessed_type, kind_of, memory_type
from tilewright.backends.llvm_text import Operand
from tilewright.buffers import Buffer
from tilewright.dtypes import DType
from tilewright.graph.ir import REPLACE
from tilewright.indexing.expression import ZERO, Index
from tilewright.indexing.layout import element_of
from tilewright.thread import ir

# For floats, signed integers and unsigned integers. LLVM makes a loop of those that the hardware lacks.
_ATOMICS = {
    "add": ("fadd", "add", "add"),
    "maximum": ("fmaximum", "max", "umax"),
    "minimum": ("fminimum", "min", "umin"),
}


class GpuEmitter(Emitter):
    device_scope: str  # what LLVM calls all the lanes of the chip

    @abc.abstractmethod
    def masked_load(self, load: ir.Load) -> Operand: ...

    @abc.abstractmethod
    def masked_store(self, store: ir.Store, value: Operand) -> None: ...

    @abc.abstractmethod
    def exchange(self, word: Operand, mask: int) -> Operand:
        """The word of the lane whose number differs in the bits of `mask`."""

    @abc.abstractmethod
    def rough(self, name: str, value: Operand) -> Operand:
        """An approximate function of one element."""

    def bind_parameters(self) -> list[str]:
        """The buffers, the sizes and the words of the launch's `Overlap`. Staged buffers are placed in `@staged`."""
        kernel, parameters = self.kernel, []
        for number, buffer in enumerate(kernel.parameters):
            self.pointers[buffer] = Operand("ptr addrspace(1)", f"%buffer{number}")
            parameters.append(str(self.pointers[buffer]))
        for number, symbol in enumerate(kernel.sizes):
            self.bind(symbol, Operand("i64", f"%size{number}"))
            parameters.append(f"i64 %size{number}")
        self.bind(ir.IS_INDEPENDENT, Operand("i64", "%is_independent"))
        self.bind(ir.AHEAD_SHARE, Operand("i64", "%ahead_share"))
        self.pointers[ir.AHEAD] = Operand("ptr addrspace(1)", "%ahead")
        parameters += "i64 %is_independent", str(self.pointers[ir.AHEAD]), "i64 %ahead_share"
        for buffer, offset in kernel.staged.items():
            self.pointers[buffer] = self.emit(
                "ptr addrspace(3)", f"getelementptr i8, ptr addrspace(3) @staged, i32 {offset}"
            )
        return parameters

    def first_address(self, buffer: Buffer, offset: Index, width: int) -> Operand:
        return self.address(buffer, offset.substitute({element_of(width): ZERO}))

    def words(self, value: Operand, size: int) -> list[Operand]:
        """A value of `size` bytes in as few registers as hold it."""
        if size < 4:
            return [self.convert("zext", self.convert("bitcast", value, f"i{8 * size}", 1), "i16")]
        words = self.convert("bitcast", value, "i32", size // 4)
        return [self.slice(words, n, 1) for n in range(words.width)]

    def from_words(self, words: list[Operand], size: int, element: str, width: int) -> Operand:
        joined = self.convert("trunc", words[0], f"i{8 * size}") if size < 4 else self.join(words)
        return self.convert("bitcast", joined, element, width)

    def load(self, load: ir.Load) -> Operand:
        return self.masked_load(load) if load.bounds else self.plain_load(load)

    def plain_load(self, load: ir.Load, metadata: str = "") -> Operand:
        buffer, width = load.buffer, load.result.width
        place = f"{self.first_address(buffer, load.offset, width)}, align {width * buffer.dtype.bytes}"
        return self.emit(memory_type(buffer.dtype), f"load {accessed_type(buffer, width)}, {place}{metadata}", width)

    def store(self, store: ir.Store, value: Operand) -> None:
        if store.combiner and store.combiner != REPLACE:
            with self.when(self.test(store.bounds)):
                self._update(store.combiner, store.buffer.dtype, self.address(store.buffer, store.offset), value)
        elif store.bounds:
            self.masked_store(store, value)
        else:
            self.plain_store(store, value)

    def plain_store(self, store: ir.Store, value: Operand) -> None:
        pointer = self.first_address(store.buffer, store.offset, value.width)
        self.lines.append(f"store {value}, {pointer}, align {value.width * store.buffer.dtype.bytes}")

    def _update(self, combiner: str, dtype: DType, pointer: Operand, value: Operand) -> None:
        order = f'syncscope("{self.device_scope}") monotonic'
        if opcodes := _ATOMICS.get(combiner):
            self.lines.append(f"{self.fresh()} = atomicrmw {opcodes[kind_of(dtype)]} {pointer}, {value} {order}")
            return
        word, retry, done = f"i{8 * dtype.bytes}", self.fresh("retry"), self.fresh("done")
        first, before, seen = self.emit(word, f"load {word}, {pointer}"), self.label, self.fresh()
        self.lines.append(f"br label %{retry}")
        self.begin(retry)
        old = self.emit(word, f"phi {word} [{first.text}, %{before}], [{seen}, %{retry}]")
        new = self.convert(
            "bitcast", self.arithmetic(combiner, dtype, [self.convert("bitcast", old, value.element), value]), word
        )
        outcome = self.emit(f"{{{word}, i1}}", f"cmpxchg {pointer}, {old}, {new} {order} monotonic")
        self.lines.append(f"{seen} = extractvalue {outcome}, 0")
        self.lines.append(f"br {self.emit('i1', f'extractvalue {outcome}, 1')}, label %{done}, label %{retry}")
        self.begin(done)

    def arithmetic(self, name: str, dtype: DType, operands: list[Operand]) -> Operand:
        if name.startswith("rough_"):
            return self.join([self.rough(name, self.slice(operands[0], n, 1)) for n in range(operands[0].width)])
        return super().arithmetic(name, dtype, operands)

    def shuffle(self, value: Operand, result: ir.Value, mask: int) -> None:
        def exchanged(word: Operand) -> Operand:
            return self.convert("trunc", self.exchange(self.convert("zext", word, "i32"), mask), word.element)

        size, element = result.width * result.dtype.bytes, memory_type(result.dtype)
        words = list(map(exchanged, self.words(self.convert("zext", value, element), size)))
        self.write(result, self.convert("trunc", self.from_words(words, size, element, result.width), value.element))
