"""The last stage: has kernels compiled, plans their memory, and writes the launch plan."""

from __future__ import annotations

import dataclasses
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Self

from tilewright import program
from tilewright.backends.compiler import CompileQueue, Job
from tilewright.backends.cpu import CpuEmitter
from tilewright.backends.cpu_host import plan_module, pool_module
from tilewright.backends.nvidia import NvidiaEmitter
from tilewright.buffers import Buffer
from tilewright.config.selection import Variant
from tilewright.dispatch.ir import Call, Dispatch
from tilewright.dispatch.memory import plan_memory
from tilewright.distribute.lowering import NARROW_INDEX_LIMIT
from tilewright.graph import scalar
from tilewright.graph.ir import Constant, Graph, Tensor
from tilewright.indexing.expression import Index, maximum, minimum
from tilewright.indexing.maps import trip_count
from tilewright.program import Launch, Program, Signature, fault_code
from tilewright.runtime.arrays import aligned_copy
from tilewright.targets import Target
from tilewright.thread.ir import STATUS, Kernel
from tilewright.tile.ir import Workgroup
from tilewright.trace import TEXT, Form, Trace


@dataclass(frozen=True, eq=False)
class Part:
    """One kernel of a dispatch, on its way through LLVM."""

    name: str
    kernel: Kernel
    code: Future[bytes] | None
    conditions: tuple[Index, ...]
    assumptions: tuple[Index, ...]
    private: dict[Buffer, Index]  # the element counts of buffers that only this dispatch's kernels use


class Linker:
    def __init__(self, target: Target, simulated: bool, trace: Trace) -> None:
        self.target, self.simulated, self.trace = target, simulated, trace
        self._queue = CompileQueue()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._queue.close()

    def emit(self, kernel: Kernel, workgroup: Workgroup, variant: Variant, dispatch: Dispatch) -> Part:
        name, code = "simulated", None
        if not self.simulated:
            name, text = (CpuEmitter if self.target.is_cpu else NvidiaEmitter)(kernel, self.target).module()
            code = self._queue.submit(Job.of(self.trace("llvm", TEXT, text), self.target))
        # A variant for few results never needs partial sums for more.
        results, private = trip_count(dispatch.loops), {}
        for buffer in workgroup.parameters:
            if buffer not in dispatch.parameters:
                private[buffer] = (
                    buffer.size if variant.limit is None else buffer.size // results * minimum(results, variant.limit)
                )
        reach = {private.get(buffer, buffer.size) for buffer in workgroup.parameters} | set(workgroup.extents)
        assumptions = tuple(NARROW_INDEX_LIMIT - extent for extent in sorted(reach, key=str) if kernel.index_bits == 32)
        return Part(name, kernel, code, variant.conditions(dispatch), assumptions, private)

    def _finish(self, part: Part) -> program.Kernel:
        kernel = part.kernel
        code = part.code.result() if part.code else kernel
        if isinstance(code, bytes):
            self.trace("code", Form(lambda code: f"{len(code)} bytes" if self.target.is_cpu else code.decode()), code)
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
        )

    def link(self, graph: Graph, calls: list[Call], parts: dict[Dispatch, list[Part]]) -> Program:
        status = Tensor("status", STATUS.dtype, STATUS.shape)
        steps: list[tuple[str, Part, list[Tensor]]] = []
        sizes: dict[Tensor, Index] = {}
        for call in calls:
            arguments = {**call.arguments, STATUS: status}
            for part in parts[call.dispatch]:
                arguments |= {x: Tensor(x.name, x.dtype, x.shape) for x in part.private if x not in arguments}
                steps.append((call.name, part, [arguments[buffer] for buffer in part.kernel.parameters]))
                for buffer in part.kernel.parameters:
                    needed = part.private.get(buffer, buffer.size) * buffer.dtype.bytes
                    sizes[arguments[buffer]] = maximum(sizes.get(arguments[buffer], needed), needed)

        constants = [tensor for tensor in sizes if isinstance(tensor, Constant)]
        table = {
            tensor: position for position, tensor in enumerate([*graph.inputs, *graph.outputs.values(), *constants])
        }
        slots, slot_bytes = plan_memory(
            [{x: sizes[x] for x in tensors if x not in table and x is not status} for *_, tensors in steps]
        )
        table |= {status: len(table) + len(slot_bytes), **{tensor: len(table) + slot for tensor, slot in slots.items()}}

        kernels = {part: self._finish(part) for part in dict.fromkeys(part for _, part, _ in steps)}
        checks = (
            node for dispatch in parts for node in scalar.walk(*dispatch.values) if isinstance(node, scalar.Check)
        )
        assumptions = dict.fromkeys([*graph.assumptions, *(x for part in kernels for x in part.assumptions)])
        linked = Program(
            self.target.name,
            tuple(Signature(tensor.name, tensor.dtype, tensor.shape) for tensor in graph.inputs),
            tuple(Signature(name, tensor.dtype, tensor.shape) for name, tensor in graph.outputs.items()),
            tuple(aligned_copy(constant.array) for constant in constants),
            tuple(slot_bytes),
            tuple(
                Launch(name, kernels[part], tuple(map(table.__getitem__, tensors)), part.conditions)
                for name, part, tensors in steps
            ),
            tuple(assumption for assumption in assumptions if not assumption.is_nonnegative),
            {fault_code(check.message): check.message for check in checks},
        )
        if self.target.is_cpu and not self.simulated:
            jobs = (
                Job.of(plan_module(linked.launches, linked.sizes), self.target, level=0),
                Job.of(pool_module(self.target.triple), self.target),
            )
            linked = dataclasses.replace(
                linked, host_code=tuple(job.result() for job in list(map(self._queue.submit, jobs)))
            )
        return self.trace("program", Form(format_program), linked)


def format_program(linked: Program) -> str:
    lines = [f"assume {assumption} >= 0" for assumption in linked.assumptions]
    lines += (f"slot {number}: {size} bytes" for number, size in enumerate(linked.slot_bytes))
    for launch in linked.launches:
        conditions = "".join(f" if {condition} >= 0" for condition in launch.conditions)
        call = f"{launch.kernel.name}{list(launch.arguments)} x {launch.kernel.workgroup_count}"
        lines.append(f"launch {call}{conditions}  # {launch.name!r}")
    return "\n".join(lines)
