"""Cuts a graph at its controls, has each straight segment compiled, and joins them with a plan.

A tensor is computed in the first segment that needs it, and becomes an output of that segment if a later one needs it
too. Views and what follows from constants alone are instead built again, so that they still fuse, fold and pack.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from tilewright import plan
from tilewright.backends.compiler import Job, compile_job
from tilewright.backends.cpu_control import control_module
from tilewright.backends.cpu_host import pool_module
from tilewright.dtypes import DType
from tilewright.graph.control import Branch, Control, Loop, Read, Region
from tilewright.graph.ir import Assembled, Graph, Input, Structured, Tensor, in_order
from tilewright.indexing.expression import ZERO, Index, Symbol
from tilewright.plan import PlannedProgram, Step, Steps
from tilewright.program import Program, Signature
from tilewright.targets import Target

_LARGEST_READ = 2**31 - 1  # kernels may hold sizes in 32 bits


@dataclass(eq=False)
class _Segment:
    sizes: tuple[Symbol, ...]
    inputs: dict[Tensor, int] = field(default_factory=dict)
    outputs: dict[Tensor, int] = field(default_factory=dict)
    assumptions: list[Index] = field(default_factory=list)  # those that its kernels turn out to make

    @property
    def returned(self) -> tuple[int, ...]:
        """An output whose value is that of an input overwrites it instead."""
        return tuple(value for value in self.outputs.values() if value not in self.inputs.values())

    def graph(self) -> Graph:
        stand_ins = {x: x if isinstance(x, Input) else Input(x.name, x.dtype, x.shape) for x in self.inputs}
        carrier = Input("sizes", DType.BOOL, (*self.sizes, ZERO))  # a program takes the sizes of its inputs
        outputs = {f"%{value}": x for x, value in self.outputs.items()}
        overwrites = {
            f"%{value}": x for x, value in self.inputs.items() if f"%{value}" in outputs and isinstance(x, Input)
        }
        return Graph((*stand_ins.values(), carrier), outputs, overwrites=overwrites).replace(stand_ins)


@dataclass
class _Scope:
    """What a place in the plan can see."""

    homes: ChainMap[Tensor, _Segment]
    sizes: list[Symbol]
    known: list[Symbol]  # the computed sizes that keep one value throughout a call
    is_in_loop: bool = False

    def nested(self, is_loop: bool = False) -> _Scope:
        return _Scope(self.homes.new_child(), list(self.sizes), list(self.known), self.is_in_loop or is_loop)

    def define(self, sizes: Iterable[Symbol]) -> None:
        for size in sizes:
            self.sizes.append(size)
            if not self.is_in_loop:
                self.known.append(size)


def _bytes_of(x: Tensor) -> Index:
    return x.size * x.dtype.bytes


class _Cutter:
    def __init__(self, inputs: Sequence[Input]) -> None:
        self.values: dict[Tensor, int] = {x: number for number, x in enumerate(inputs)}
        self.value_count = len(inputs)
        self.segments: list[_Segment] = []
        self._from_constants: dict[Tensor, bool] = {}

    def _new_value(self) -> int:
        self.value_count += 1
        return self.value_count - 1

    def _is_rebuilt(self, x: Tensor) -> bool:
        known = self._from_constants
        for y in in_order([x], skipped=known):
            known[y] = not isinstance(y, Input) and all(known[operand] for operand in y.operands)
        return known[x] or (isinstance(x, Structured) and x.is_view)

    def _export(self, segment: _Segment, x: Tensor) -> int:
        if x not in segment.outputs:
            segment.outputs[x] = self._new_value()
        return segment.outputs[x]

    def _stored(self, tensors: Iterable[Tensor]) -> Iterator[Tensor]:
        for x in tensors:
            if not self._is_rebuilt(x):
                yield x
            elif not self._from_constants[x]:
                yield from self._stored(x.operands)

    def compute(
        self, scope: _Scope, steps: list[Step], wanted: Sequence[Tensor], captured: Iterable[Tensor] = ()
    ) -> list[int]:
        """The values of `wanted`, after a segment for whatever is missing."""
        segment = _Segment(tuple(scope.sizes))

        def earlier_value(x: Tensor) -> int | None:
            home = scope.homes.get(x, segment)
            return self.values.get(x) if home is segment else self._export(home, x)

        waiting = [x for x in (*wanted, *self._stored(captured)) if x not in self.values and x not in scope.homes]
        for x in waiting:
            self._export(segment, x)
        seen = set(waiting)
        while waiting:
            if (value := earlier_value(x := waiting.pop())) is not None:
                segment.inputs[x] = value
                continue
            if not self._is_rebuilt(x):
                scope.homes[x] = segment
            waiting += (operand for operand in x.operands if operand not in seen)
            seen.update(x.operands)
        if segment.outputs:
            steps += plan.Require(segment.assumptions, tuple(scope.known)), plan.Run(len(self.segments))
            self.segments.append(segment)
        return [self._export(segment, x) if (value := earlier_value(x)) is None else value for x in wanted]

    def controls(self, scope: _Scope, controls: Iterable[Control], assumptions: Iterable[Index]) -> list[Step]:
        """Each assumption is checked as soon as its sizes are there."""
        steps: list[Step] = []
        pending = list(assumptions)
        for control in (None, *controls):
            match control:
                case Read():
                    (value,) = self.compute(scope, steps, [control.source])
                    steps.append(plan.Read(value, control.sizes))
                    scope.define(control.sizes)
                    pending[:0] = (x for size in control.sizes for x in (size, _LARGEST_READ - size))
                case Branch():
                    self._branch(scope, steps, control)
                case Loop():
                    self._loop(scope, steps, control)
            defined = set(scope.sizes)
            if due := [x for x in pending if x.symbols <= defined]:
                steps.append(plan.Require(due, tuple(scope.known)))
                pending = [x for x in pending if x not in due]
        return steps

    def _region(
        self, scope: _Scope, region: Region, targets: Sequence[Input], stacks: Sequence[Input] = (), row: Index = ZERO
    ) -> Steps:
        first_own = self.value_count
        steps = self.controls(scope, region.controls, region.assumptions)
        values = self.compute(scope, steps, region.results)
        if steps and isinstance(steps[-1], plan.Run):
            self._update_in_place(self.segments[-1], targets, region.results, values)
        for stack, x, value in zip(stacks, region.results[len(targets) :], values[len(targets) :], strict=True):
            steps.append(plan.Copy(value, self.values[stack], row * _bytes_of(x), _bytes_of(x)))
        # The region's own values are dead after it, so each can be handed over once without a copy.
        outer = {value for home in scope.homes.parents.values() for value in home.outputs.values()}
        swaps: dict[int, int] = {}
        for target, x, value in zip(targets, region.results, values, strict=False):
            if value == self.values[target]:
                continue
            if value < first_own or value in outer or value in swaps:
                steps.append(plan.Copy(value, value := self._new_value(), ZERO, _bytes_of(x)))
            swaps[value] = self.values[target]
        return (*steps, *itertools.starmap(plan.Swap, swaps.items()), plan.Assign(region.sizes))

    def _update_in_place(
        self, last: _Segment, state: Sequence[Input], results: list[Tensor], values: list[int]
    ) -> None:
        """A scatter into a loop's state then touches only what it updates."""
        for number, (old, new) in enumerate(zip(state, results, strict=False)):
            is_update = isinstance(new, Assembled) and new.pieces[0].tensor is old and new.shape == old.shape
            is_alone = old not in results and results.count(new) == 1
            if is_update and is_alone and new in last.outputs and old in last.inputs:
                values[number] = last.outputs[new] = self.values[old]

    def _branch(self, scope: _Scope, steps: list[Step], branch: Branch) -> None:
        self.compute(scope, steps, [], branch.captured)
        self.values |= {x: self._new_value() for x in branch.results}
        arms = tuple(self._region(scope.nested(), arm, branch.results) for arm in branch.arms)
        steps.append(plan.Branch(branch.selector, arms))
        scope.sizes += branch.arms[0].sizes

    def _loop(self, scope: _Scope, steps: list[Step], loop: Loop) -> None:
        values = self.compute(scope, steps, loop.initial, loop.captured)
        self.values |= {x: self._new_value() for x in (*loop.state, *loop.stacks)}
        for x, state, value in zip(loop.initial, loop.state, values, strict=True):
            steps.append(plan.Copy(value, self.values[state], ZERO, _bytes_of(x)))
        visible = [size for size in loop.sizes if size not in loop.hidden]
        inner = scope.nested(is_loop=True)
        inner.define(visible)
        body = self._region(inner, loop.body, loop.state, loop.stacks, loop.iteration)
        steps += plan.Assign(loop.sizes), plan.Loop(loop.condition, body)
        scope.define(visible)


def plan_program(
    graph: Graph, controls: list[Control], compile_segment: Callable[[Graph], Program], target: Target, is_native: bool
) -> PlannedProgram:
    inputs = tuple(Signature(x.name, x.dtype, x.shape) for x in graph.inputs)
    sizes = dict.fromkeys(extent for x in inputs for extent in x.shape if isinstance(extent, Symbol))
    cutter, scope = _Cutter(graph.inputs), _Scope(ChainMap(), list(sizes), [])
    steps = cutter.controls(scope, controls, [x for x in graph.assumptions if not x.symbols.issubset(sizes)])
    results = cutter.compute(scope, steps, list(graph.outputs.values()))
    segments = tuple(
        plan.Segment(compile_segment(x.graph()), (*x.inputs.values(), 0), x.returned) for x in cutter.segments
    )
    for cut, segment in zip(cutter.segments, segments, strict=True):
        cut.assumptions += segment.program.assumptions
    program = PlannedProgram(
        target.name,
        inputs,
        tuple(Signature(name, x.dtype, x.shape) for name, x in graph.outputs.items()),
        constants=(),
        slot_bytes=(),
        launches=(),
        assumptions=tuple(x for x in graph.assumptions if x.symbols.issubset(sizes)),
        faults={code: message for x in segments for code, message in x.program.faults.items()},
        steps=tuple(steps),
        straight=segments,
        value_count=cutter.value_count,
        results=tuple(results),
    )
    if is_native:
        jobs = Job.of(control_module(program), target, level=0), Job.of(pool_module(target.triple), target)
        return dataclasses.replace(program, host_code=tuple(map(compile_job, jobs)))
    return program
