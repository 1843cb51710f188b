"""The last stage: has kernels compiled, plans their memory, and writes the launch plan."""

from __future__ import annotations

import dataclasses
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple, Self

from tilewright import program
from tilewright.backends.compiler import CompileQueue, Job
from tilewright.backends.cpu_host import plan_module, pool_module
from tilewright.buffers import Buffer
from tilewright.config.schedules import Schedule
from tilewright.config.selection import Variant
from tilewright.dispatch.ir import Call, Dispatch
from tilewright.dispatch.memory import plan_memory
from tilewright.distribute.lowering import NARROW_INDEX_LIMIT
from tilewright.graph import scalar
from tilewright.graph.ir import Constant, Graph, Tensor
from tilewright.indexing.expression import Index, maximum, minimum
from tilewright.indexing.maps import trip_count
from tilewright.program import Launch, Program, Signature, fault_code
from tilewright.runtime.arrays import aligned
from tilewright.runtime.binding import Binding
from tilewright.targets import Target
from tilewright.thread.ir import STATUS, Kernel
from tilewright.tile.ir import Workgroup
from tilewright.trace import TEXT, Form, Trace

_STATUS_WORD = Tensor("status", STATUS.dtype, STATUS.shape)


class Lowering(NamedTuple):
    """How a kernel came about."""

    whole: Dispatch  # what the config was chosen for; a later sweep may have taken over the combining of its splits
    variant: Variant
    schedule: Schedule
    workgroup: Workgroup


@dataclass(frozen=True, eq=False)
class Part:
    """One kernel of a dispatch, on its way through LLVM."""

    name: str
    kernel: Kernel
    code: Future[bytes] | None
    conditions: tuple[Index, ...]
    assumptions: tuple[Index, ...]
    private: dict[Buffer, Index]  # the element counts of buffers that only this dispatch's kernels use
    streamed: set[Buffer]
    lowering: Lowering


class Linked(NamedTuple):
    """A program with what it was made of. It has one launch for each part of each call, in their order."""

    program: Program
    target: Target
    calls: list[Call]
    parts: dict[Dispatch, list[Part]]

    def running(self, dispatch: Dispatch, binding: Binding) -> list[Part]:
        """The kernels of the dispatch that have work at these sizes."""
        chosen = (part for part in self.parts[dispatch] if all(binding(x) >= 0 for x in part.conditions))
        return [part for part in chosen if binding(part.kernel.workgroup.extent) > 0]


class _Step(NamedTuple):
    name: str
    part: Part
    arguments: dict[Buffer, Tensor]


class Linker:
    def __init__(self, target: Target, simulated: bool, trace: Trace) -> None:
        self.target, self.simulated, self.trace = target, simulated, trace
        self.queue = CompileQueue()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.queue.close()

    def emit(self, kernel: Kernel, lowering: Lowering, dispatch: Dispatch) -> Part:
        name, code, variant, workgroup = "simulated", None, lowering.variant, lowering.workgroup
        if not self.simulated:
            name, code = self.queue.compile(kernel, self.target, lambda text: self.trace("llvm", TEXT, text))
        # A variant for few results never needs partial sums for more.
        results, private = trip_count(dispatch.loops), {}
        for buffer in workgroup.parameters:
            if buffer not in dispatch.parameters:
                private[buffer] = (
                    buffer.size if variant.limit is None else buffer.size // results * minimum(results, variant.limit)
                )
        reach = {private.get(buffer, buffer.size) for buffer in workgroup.parameters} | set(workgroup.extents)
        assumptions = tuple(NARROW_INDEX_LIMIT - extent for extent in sorted(reach, key=str) if kernel.index_bits == 32)
        return Part(name, kernel, code, variant.conditions(dispatch), assumptions, private, dispatch.streamed, lowering)

    def _finish(self, part: Part) -> program.Kernel:
        kernel = part.kernel
        code = part.code.result() if part.code else kernel
        if isinstance(code, bytes):
            self.trace("code", Form(lambda code: f"{len(code)} bytes" if b"\0" in code else code.decode()), code)
        maps = tuple((kernel.parameters.index(tensor_map.buffer), tensor_map) for tensor_map in kernel.tensor_maps)
        return program.Kernel(
            part.name,
            code,
            kernel.workgroup.extent,
            kernel.threads,
            kernel.cluster,
            kernel.staged_bytes,
            maps,
            kernel.sizes,
            self.target.has_dependent_launch,
        )

    def link(self, graph: Graph, calls: list[Call], parts: dict[Dispatch, list[Part]]) -> Program:
        steps = _steps(calls, parts)
        table, constants, slot_bytes = _lay_out_memory(graph, steps)
        kernels = {part: self._finish(part) for part in dict.fromkeys(step.part for step in steps)}
        checks = (node for x in parts for node in scalar.walk(*x.values) if isinstance(node, scalar.Check))
        assumptions = dict.fromkeys([*graph.assumptions, *(x for part in kernels for x in part.assumptions)])

        def launch(step: _Step) -> Launch:
            arguments = tuple(table[tensor] for tensor in step.arguments.values())
            written = frozenset(table[x] for buffer, x in step.arguments.items() if buffer in step.part.kernel.written)
            streamed = tuple(
                (table[x], y.size * y.dtype.bytes) for y, x in step.arguments.items() if y in step.part.streamed
            )
            return Launch(step.name, kernels[step.part], arguments, written, step.part.conditions, streamed)

        linked = Program(
            self.target.name,
            tuple(Signature(tensor.name, tensor.dtype, tensor.shape) for tensor in graph.inputs),
            tuple(Signature(name, tensor.dtype, tensor.shape) for name, tensor in graph.outputs.items()),
            tuple(aligned(constant.array) for constant in constants),
            tuple(slot_bytes),
            tuple(map(launch, steps)),
            tuple(assumption for assumption in assumptions if not assumption.is_nonnegative),
            {fault_code(check.message): check.message for check in checks},
        )
        linked = linked if self.simulated else with_host_code(linked, self.target, self.queue)
        self.trace.programs.append(Linked(linked, self.target, calls, parts))
        return self.trace("program", Form(format_program), linked)


def with_host_code(linked: Program, target: Target, queue: CompileQueue) -> Program:
    if not target.is_cpu:
        return linked
    plan = queue.submit(Job.of(plan_module(linked.launches, linked.sizes), target, level=0))
    pool = queue.submit(Job.of(pool_module(target.triple), target))
    return dataclasses.replace(linked, host_code=(plan.result(), pool.result()))


def _steps(calls: list[Call], parts: dict[Dispatch, list[Part]]) -> list[_Step]:
    steps = []
    for call in calls:
        tensors = {**call.arguments, STATUS: _STATUS_WORD}
        for part in parts[call.dispatch]:
            tensors |= {x: Tensor(x.name, x.dtype, x.shape) for x in part.private if x not in tensors}
            steps.append(_Step(call.name, part, {buffer: tensors[buffer] for buffer in part.kernel.parameters}))
    return steps


def _lay_out_memory(graph: Graph, steps: list[_Step]) -> tuple[dict[Tensor, int], list[Constant], list[Index]]:
    """Each tensor's position in the program's table, the constants, and the bytes of each workspace slot."""
    sizes: dict[Tensor, Index] = {}
    for step in steps:
        for buffer, tensor in step.arguments.items():
            needed = step.part.private.get(buffer, buffer.size) * buffer.dtype.bytes
            sizes[tensor] = maximum(sizes.get(tensor, needed), needed)
    constants = [tensor for tensor in sizes if isinstance(tensor, Constant)]
    table = {tensor: position for position, tensor in enumerate([*graph.inputs, *graph.outputs.values(), *constants])}
    intermediates = sizes.keys() - {*table, _STATUS_WORD}
    slots, slot_bytes = plan_memory(
        [{x: sizes[x] for x in step.arguments.values() if x in intermediates} for step in steps]
    )
    positions = {tensor: len(table) + slot for tensor, slot in slots.items()}
    return {**table, **positions, _STATUS_WORD: len(table) + len(slot_bytes)}, constants, slot_bytes


def format_program(linked: Program) -> str:
    lines = [f"assume {assumption} >= 0" for assumption in linked.assumptions]
    lines += (f"slot {number}: {size} bytes" for number, size in enumerate(linked.slot_bytes))
    for launch in linked.launches:
        conditions = "".join(f" if {condition} >= 0" for condition in launch.conditions)
        call = f"{launch.kernel.name}{list(launch.arguments)} x {launch.kernel.workgroup_count}"
        lines.append(f"launch {call}{conditions}  # {launch.name!r}")
    return "\n".join(lines)
