"""A plan with control flow as native code: `control(frame, pool)`. See `FrameLayout` for the frame."""

from collections.abc import Iterable

from tilewright import plan
from tilewright.backends.llvm_text import FunctionWriter, Operand
from tilewright.indexing.expression import Index, product, round_up
from tilewright.plan import PlannedProgram, Steps
from tilewright.runtime.binding import SLOT_ALIGNMENT
from tilewright.runtime.cpu_control import FrameLayout, Stop

# Makes a value hold `size` bytes, of which the first `kept` stay. It at least doubles, so appending takes linear time.
_RESERVE = """
declare ptr @aligned_alloc(i64, i64)
declare void @free(ptr)
declare ptr @memcpy(ptr, ptr, i64)

define internal i1 @reserve(ptr %value, i64 %size, i64 %kept) {
  %capacity_word = getelementptr i64, ptr %value, i64 1
  %capacity = load i64, ptr %capacity_word
  %fits = icmp sle i64 %size, %capacity
  br i1 %fits, label %done, label %grow
grow:
  %double = shl i64 %capacity, 1
  %least = call i64 @llvm.smax(i64 %size, i64 %double)
  %last = or i64 %least, 63
  %whole_lines = add i64 %last, 1
  %new = call ptr @aligned_alloc(i64 64, i64 %whole_lines)
  %failed = icmp eq ptr %new, null
  br i1 %failed, label %fail, label %move
move:
  %old = load ptr, ptr %value
  call ptr @memcpy(ptr %new, ptr %old, i64 %kept)
  call void @free(ptr %old)
  store ptr %new, ptr %value
  store i64 %whole_lines, ptr %capacity_word
  br label %done
done:
  ret i1 false
fail:
  ret i1 true
}
"""
_ZERO = Operand("i64", "0")


class _ControlWriter(FunctionWriter):
    def __init__(self, program: PlannedProgram) -> None:
        super().__init__()
        self.program, self.layout = program, FrameLayout(program)
        self._requirement_numbers = {id(step): number for number, step in enumerate(program.requirements, 1)}

    def binary(self, opcode: str, left: Operand, right: Operand | int) -> Operand:
        """Sizes come from data here. One that overflows must fail to be allocated, and not wrap to a small one."""
        right = Operand(left.element, str(right)) if isinstance(right, int) else right
        if opcode == "mul":
            return self.intrinsic("smul.fix.sat", left, right, Operand("i32", "0"))
        return self.intrinsic("sadd.sat", left, right) if opcode == "add" else super().binary(opcode, left, right)

    def word(self, position: int) -> Operand:
        return self.emit("ptr", f"getelementptr i64, ptr %frame, i64 {position}")

    def load(self, position: int, element: str = "i64") -> Operand:
        return self.emit(element, f"load {element}, {self.word(position)}")

    def store(self, first: int, values: Iterable[Operand]) -> None:
        for position, value in enumerate(list(values), first):
            self.lines.append(f"store {value}, {self.word(position)}")

    def evaluate(self, index: Index) -> Operand:
        for size in sorted(index.symbols, key=str):
            self.bind(size, self.load(self.layout.sizes[size]))
        return self.index(index, "i64")

    def stop_if(self, condition: Operand, reason: Stop, detail: Operand) -> None:
        with self.when(condition):
            self.store(reason, [detail])
            self.lines.append("ret void")

    def reserve(self, word: int, size: Operand, kept: Operand = _ZERO) -> Operand:
        self.stop_if(self.emit("i1", f"call i1 @reserve({self.word(word)}, {size}, {kept})"), Stop.MISSING_BYTES, size)
        return self.load(word, "ptr")

    def after(self, base: Operand, offset: Operand) -> Operand:
        return self.emit("ptr", f"getelementptr i8, {base}, {offset}")

    def follow(self, steps: Steps) -> None:
        values, sizes = self.layout.values, self.layout.sizes
        for step in steps:
            match step:
                case plan.Run():
                    self._run(step.segment)
                case plan.Read():
                    source = self.load(values[step.value], "ptr")
                    for number, size in enumerate(step.sizes):
                        element = self.after(source, Operand("i64", str(8 * number)))
                        self.store(sizes[size], [self.emit("i64", f"load i64, {element}")])
                case plan.Assign():
                    for size, value in [(size, self.evaluate(index)) for size, index in step.sizes.items()]:
                        self.store(sizes[size], [value])
                case plan.Copy():
                    offset, count = self.evaluate(step.offset_bytes), self.evaluate(step.count_bytes)
                    base = self.reserve(values[step.destination], self.binary("add", offset, count), offset)
                    source = self.load(values[step.source], "ptr")
                    self.emit("ptr", f"call ptr @memcpy({self.after(base, offset)}, {source}, {count})")
                case plan.Swap():
                    first, second = ([self.load(values[x] + n) for n in range(2)] for x in (step.first, step.second))
                    self.store(values[step.first], second)
                    self.store(values[step.second], first)
                case plan.Require():
                    failed = Operand("i64", str(self._requirement_numbers[id(step)]))
                    for condition in step.conditions:
                        self.stop_if(self.binary("icmp slt", self.evaluate(condition), 0), Stop.REQUIREMENT, failed)
                case plan.Branch():
                    selector = self.evaluate(step.selector)
                    for number, arm in enumerate(step.arms):
                        with self.when(
                            self.binary("icmp eq" if step.arms[number + 1 :] else "icmp sge", selector, number)
                        ):
                            self.follow(arm)
                case plan.Loop():
                    self.lines.append(f"br label %{(head := self.fresh('loop'))}")
                    self.begin(head)
                    with self.when(self.binary("icmp sgt", self.evaluate(step.condition), 0)):
                        self.follow(step.body)
                        self.lines.append(f"br label %{head}")

    def _run(self, number: int) -> None:
        (program, inputs, outputs), start = self.program.straight[number], self.layout.segments[number]
        table = [*map(self.evaluate, program.sizes), *(self.load(self.layout.values[value]) for value in inputs)]
        for value, x in zip(outputs, program.outputs, strict=True):
            table.append(self.reserve(self.layout.values[value], self.evaluate(product(x.shape) * x.dtype.bytes)))
        self.store(start + 1, table)
        offsets = [_ZERO]
        for size in program.slot_bytes:
            offsets.append(self.binary("add", offsets[-1], self.evaluate(round_up(size, SLOT_ALIGNMENT))))
        workspace = self.reserve(self.layout.workspace, offsets.pop())
        slots = [self.after(workspace, offset) for offset in offsets]
        self.store(start + 1 + len(table) + len(program.constants), [*slots, self.word(Stop.FAULT)])
        self.lines.append(f"call void {self.load(start, 'ptr').text}({self.word(start + 1)}, ptr %pool)")
        self.stop_if(self.binary("icmp ne", fault := self.load(Stop.FAULT), 0), Stop.FAULT, fault)


def control_module(program: PlannedProgram) -> str:
    writer = _ControlWriter(program)
    writer.follow(program.steps)
    return f"{_RESERVE}\ndefine void @control(ptr %frame, ptr %pool) {{\n{writer.body()}\n}}"
