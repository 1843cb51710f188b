"""Runs a program's launch plan in the simulator."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from tilewright.buffers import Buffer
from tilewright.dtypes import Array
from tilewright.indexing.expression import Symbol
from tilewright.plan import PlannedProgram
from tilewright.program import Launch, Program
from tilewright.runtime import arrays
from tilewright.runtime.binding import Binding
from tilewright.runtime.control import Follower
from tilewright.simulator.cluster import Cluster
from tilewright.simulator.intrinsics import Intrinsics
from tilewright.simulator.memory import POISON, GlobalBuffer, Place, SimulationError
from tilewright.simulator.subgroup import Subgroup
from tilewright.thread.ir import Kernel


class SimulatedExecutable:
    def __init__(self, program: Program) -> None:
        self.program = program

    def run(self, binding: Binding, inputs: Sequence[Any]) -> list[Any]:
        outputs = binding.empty_outputs()
        _run(binding, [*map(arrays.to_host, inputs), *outputs])
        return outputs


class PlannedSimulatedExecutable:
    def __init__(self, program: PlannedProgram) -> None:
        self.program = program

    def run(self, binding: Binding, inputs: Sequence[Any]) -> list[Any]:
        results = Follower(self.program, _Host()).run(binding, [_bytes(arrays.to_host(x)) for x in inputs])
        return [
            block[: math.prod(shape) * x.dtype.bytes].view(x.dtype.numpy).reshape(shape).copy()
            for (block, shape), x in zip(results, self.program.outputs, strict=True)
        ]


class _Host:
    def allocate(self, size: int) -> Array:
        return arrays.aligned_bytes(size)

    def copy(self, source: Array, destination: Array, offset: int, count: int) -> None:
        destination[offset : offset + count] = source[:count]

    def run(self, segment: int, binding: Binding, tensors: list[Array]) -> None:
        _run(binding, tensors)

    def read(self, source: Array, count: int) -> Sequence[int]:
        return list(map(int, source[: 8 * count].view(np.int64)))


def _bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def _run(binding: Binding, tensors: list[Array]) -> None:
    """`tensors` are the inputs and the outputs."""
    program = binding.program
    slots = [arrays.aligned_bytes(binding(size)) for size in program.slot_bytes]
    for array in tensors[len(program.inputs) :] + slots:
        _bytes(array).fill(POISON)
    status = np.zeros(1, np.uint32)
    for launch in binding.launches:
        try:
            _launch(launch, binding, [*tensors, *program.constants, *slots, status])
        except SimulationError as error:
            raise SimulationError(f"the kernel for {launch.name!r}: {error}") from None
    program.raise_fault(int(status[0]))


def _launch(launch: Launch, binding: Binding, table: list[Array]) -> None:
    kernel: Kernel = launch.kernel.code
    buffers = {
        buffer: GlobalBuffer(buffer.name, table[position], buffer.dtype, binding(buffer.size))
        for buffer, position in zip(kernel.parameters, launch.arguments, strict=True)
    }
    run_kernel(kernel, buffers, binding.values, binding(launch.kernel.workgroup_count))


def run_kernel(kernel: Kernel, buffers: dict[Buffer, GlobalBuffer], sizes: dict[Symbol, int], workgroups: int) -> None:
    subgroups, places = kernel.subgroup.extent.offset, dict[Hashable, Place]()
    for first in range(0, workgroups, kernel.cluster):
        cluster = Cluster(kernel.cluster, subgroups, kernel.staged_bytes)
        members = [(first + rank, number) for rank in range(kernel.cluster) for number in range(subgroups)]
        cluster.run(
            [Intrinsics(Subgroup(kernel, buffers, sizes, places, cluster, *member)).run() for member in members]
        )
