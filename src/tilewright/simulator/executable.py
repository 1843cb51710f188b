"""Runs a program's launch plan in the simulator."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.dtypes import Array
from tilewright.program import Launch, Program
from tilewright.runtime import arrays
from tilewright.runtime.binding import Binding
from tilewright.simulator.cluster import Cluster
from tilewright.simulator.intrinsics import Intrinsics
from tilewright.simulator.memory import POISON, GlobalBuffer, SimulationError
from tilewright.simulator.subgroup import Subgroup
from tilewright.thread.ir import Kernel


class SimulatedExecutable:
    def __init__(self, program: Program) -> None:
        self.program = program

    def run(self, binding: Binding, inputs: Sequence[Any]) -> list[Any]:
        program = self.program
        outputs = binding.empty_outputs()
        slots = [arrays.aligned_bytes(binding(size)) for size in program.slot_bytes]
        for array in outputs + slots:
            array.reshape(-1).view(np.uint8).fill(POISON)
        status = np.zeros(1, np.uint32)
        table = [*map(arrays.to_host, inputs), *outputs, *program.constants, *slots, status]
        for launch in binding.launches:
            try:
                _launch(launch, binding, table)
            except SimulationError as error:
                raise SimulationError(f"the kernel for {launch.name!r}: {error}") from None
        binding.raise_fault(int(status[0]))
        return outputs


def _launch(launch: Launch, binding: Binding, table: list[Array]) -> None:
    kernel: Kernel = launch.kernel.code
    buffers = {
        buffer: GlobalBuffer(buffer.name, table[position], buffer.dtype, binding(buffer.size))
        for buffer, position in zip(kernel.parameters, launch.arguments, strict=True)
    }
    subgroups = kernel.subgroup.extent.offset
    for first in range(0, binding(launch.kernel.workgroup_count), kernel.cluster):
        cluster = Cluster(kernel.cluster, subgroups, kernel.staged_bytes)
        members = [(first + rank, number) for rank in range(kernel.cluster) for number in range(subgroups)]
        cluster.run(
            [Intrinsics(Subgroup(kernel, buffers, binding.values, cluster, *member)).run() for member in members]
        )
