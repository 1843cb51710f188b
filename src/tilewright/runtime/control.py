"""Follows a plan with control flow from Python, for devices that queue their work."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Generic, Protocol, TypeVar

from tilewright import plan
from tilewright.indexing.expression import Index, Symbol
from tilewright.plan import PlannedProgram, Steps
from tilewright.runtime.binding import Binding

Block = TypeVar("Block")
_MOST_BINDINGS = 1024


class BrokenAssumptionError(Exception):
    """A plan has stopped, and needs compiling for the computed sizes that it has met."""

    def __init__(self, requirement: plan.Require, sizes: Mapping[Symbol, int]) -> None:
        self.sizes = {size.name: sizes[size] for size in requirement.known}
        broken = [x for x in requirement.conditions if x.evaluate(sizes) < 0] or requirement.conditions
        values = (f"{size} = {sizes[size]}" for size in sorted(broken[0].symbols, key=str))
        super().__init__(f"it needs {broken[0]} >= 0, but meets {', '.join(values)}")


class Device(Protocol[Block]):
    """What one call needs of a device. Its work happens in the order of these requests."""

    def allocate(self, size: int) -> Block: ...
    def copy(self, source: Block, destination: Block, offset: int, count: int) -> None: ...
    def run(self, segment: int, binding: Binding, tensors: list[Block]) -> None: ...
    def read(self, source: Block, count: int) -> Sequence[int]:
        """Waits for that many int64, and raises any fault so far."""


class Follower(Generic[Block]):
    """Serves one call at a time, and keeps its memory for the next."""

    def __init__(self, program: PlannedProgram, device: Device[Block]) -> None:
        self.program, self.device = program, device
        self._values = [(device.allocate(0), 0)] * program.value_count  # each with its capacity
        self._sizes: dict[Symbol, int] = {}
        self._outgrown: list[Block] = []  # queued work may still use them, so they last until the next call
        self._binding = functools.lru_cache(_MOST_BINDINGS)(Binding)

    def run(self, binding: Binding, inputs: Sequence[Block]) -> list[tuple[Block, tuple[int, ...]]]:
        """Each output's block and shape."""
        self._outgrown.clear()
        self._sizes, spare = dict(binding.values), self._values[: len(inputs)]
        self._values[: len(inputs)] = ((block, 0) for block in inputs)
        try:
            self._follow(self.program.steps)
            outputs = zip(self.program.results, self.program.outputs, strict=True)
            return [(self._values[value][0], tuple(map(self._evaluate, x.shape))) for value, x in outputs]
        finally:
            self._values[: len(inputs)] = spare

    def _evaluate(self, index: Index) -> int:
        return int(index.evaluate(self._sizes))

    def _reserve(self, value: int, size: int, kept: int = 0) -> Block:
        block, capacity = self._values[value]
        if size > capacity:
            capacity = max(size, 2 * capacity)
            self._outgrown.append(block)
            self._values[value] = self.device.allocate(capacity), capacity
            self.device.copy(block, self._values[value][0], 0, kept)
        return self._values[value][0]

    def _follow(self, steps: Steps) -> None:
        values, evaluate = self._values, self._evaluate
        for step in steps:
            match step:
                case plan.Run():
                    self._run(step.segment)
                case plan.Read():
                    self._sizes |= zip(
                        step.sizes, self.device.read(values[step.value][0], len(step.sizes)), strict=True
                    )
                case plan.Assign():
                    self._sizes |= {size: evaluate(index) for size, index in step.sizes.items()}
                case plan.Copy():
                    offset, count = evaluate(step.offset_bytes), evaluate(step.count_bytes)
                    destination = self._reserve(step.destination, offset + count, offset)
                    self.device.copy(values[step.source][0], destination, offset, count)
                case plan.Swap():
                    values[step.first], values[step.second] = values[step.second], values[step.first]
                case plan.Require():
                    if any(evaluate(condition) < 0 for condition in step.conditions):
                        raise BrokenAssumptionError(step, self._sizes)
                case plan.Branch():
                    self._follow(step.arms[min(evaluate(step.selector), len(step.arms) - 1)])
                case plan.Loop():
                    while evaluate(step.condition) > 0:
                        self._follow(step.body)

    def _run(self, number: int) -> None:
        program, inputs, outputs = self.program.straight[number]
        binding = self._binding(program, tuple(self._sizes[size] for size in program.sizes))
        sizes = (
            math.prod(shape) * x.dtype.bytes for shape, x in zip(binding.output_shapes, program.outputs, strict=True)
        )
        self.device.run(number, binding, [*(self._values[x][0] for x in inputs), *map(self._reserve, outputs, sizes)])
