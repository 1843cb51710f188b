"""Runs a program on a Vulkan adapter. A call takes host arrays, waits, and returns host arrays.

Each entry of the program's table is a buffer of its own, as only a tensor then has to fit the adapter's limit.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright.errors import Error
from tilewright.plan import PlannedProgram
from tilewright.program import Launch, Program, fault_code
from tilewright.runtime import arrays
from tilewright.runtime import vulkan_interface as interface
from tilewright.runtime.binding import Binding
from tilewright.runtime.control import Follower
from tilewright.runtime.vulkan_adapter import Block, Pipeline, open_adapter

_FAULTS = {fault_code(message): message for message in (interface.LOOP_CUT_SHORT, interface.SCATTERED_SUBGROUPS)}
_LARGEST_SIZE = 2**31 - 1
_SUBMITTED_TOGETHER = 16  # wgpu cannot replay commands, so the adapter starts on some while the next are recorded


class _Dispatch(NamedTuple):
    pipeline: Any
    bound: Any
    workgroups: int


class _Status:
    def __init__(self, program: Program) -> None:
        self.program, self.adapter = program, open_adapter()
        self.block = self.adapter.allocate(4)

    def check(self) -> None:
        if status := int(self.adapter.download(self.block, np.empty(1, np.uint32))[0]):
            self.adapter.upload(self.block, np.zeros(1, np.uint32))
            if status in _FAULTS:
                raise Error(_FAULTS[status])
            self.program.raise_fault(status)


class VulkanExecutable:
    def __init__(self, program: Program) -> None:
        self.program, self.adapter = program, open_adapter()
        with self.adapter.in_use():
            self._status = _Status(program)
            self._constants = [self.adapter.upload(self.adapter.allocate(x.nbytes), x) for x in program.constants]
        self._updated = {n for launch in program.launches for n in launch.written if n < len(program.inputs)}
        self._pipelines: dict[tuple[str, int], Pipeline] = {}
        self._memory = functools.lru_cache(1)(lambda sizes: tuple(map(self.adapter.allocate, sizes)))
        self._slots = functools.lru_cache(1)(lambda x: [self.adapter.allocate(x(size)) for size in program.slot_bytes])
        self._dispatches = functools.lru_cache(2)(self._bind)  # a loop's state alternates between two blocks

    def run(self, binding: Binding, inputs: Sequence[Any]) -> list[Any]:
        adapter, inputs, outputs = self.adapter, list(map(arrays.to_host, inputs)), binding.empty_outputs()
        with adapter.in_use():
            tensors = self._memory(tuple(array.nbytes for array in (*inputs, *outputs)))
            for block, array in zip(tensors, inputs, strict=False):
                adapter.upload(block, array)
            self.launch(binding, tensors, self._status.block)
            self._status.check()
            for position in self._updated:
                adapter.download(tensors[position], inputs[position])
            return list(map(adapter.download, tensors[len(inputs) :], outputs))

    def launch(self, binding: Binding, tensors: tuple[Block, ...], status: Block) -> None:
        """`tensors` are the inputs and the outputs."""
        dispatches = self._dispatches(binding, tensors, status)
        for first in range(0, len(dispatches), _SUBMITTED_TOGETHER):
            commands = self.adapter.device.create_command_encoder()
            work = commands.begin_compute_pass()
            for dispatch in dispatches[first : first + _SUBMITTED_TOGETHER]:
                work.set_pipeline(dispatch.pipeline)
                work.set_bind_group(0, dispatch.bound)
                work.dispatch_workgroups(dispatch.workgroups)
            work.end()
            self.adapter.device.queue.submit([commands.finish()])

    def _bind(self, binding: Binding, tensors: tuple[Block, ...], status: Block) -> list[_Dispatch]:
        if max(binding.sizes, default=0) > _LARGEST_SIZE:
            raise Error(f"a size of {max(binding.sizes)} is too great for Vulkan; use another target")
        table = [*tensors, *self._constants, *self._slots(binding), status]
        return [dispatch for launch in binding.launches for dispatch in self._bind_launch(launch, binding, table)]

    def _bind_launch(self, launch: Launch, binding: Binding, table: list[Block]) -> list[_Dispatch]:
        """More workgroups than the adapter takes at once become several dispatches."""
        kernel, device = launch.kernel, self.adapter.device
        blocks = [*(table[position] for position in launch.arguments if position != len(table) - 1), table[-1]]
        if (key := (kernel.name, len(blocks))) not in self._pipelines:
            self._pipelines[key] = self.adapter.pipeline(kernel, len(blocks), launch.name)
        pipeline, dispatches = self._pipelines[key], []
        count, most = binding(kernel.workgroup_count), self.adapter.limits["max-compute-workgroups-per-dimension"]
        for first in range(0, count, most):
            words = [0, first, *map(binding, kernel.sizes)]
            data = np.array(words + [0] * (-len(words) % 4), np.uint32)
            bound = enumerate([device.create_buffer_with_data(data=data, usage="UNIFORM"), *blocks])
            entries = [{"binding": number, "resource": block} for number, block in bound]
            group = device.create_bind_group(layout=pipeline.bindings, entries=entries)
            dispatches.append(_Dispatch(pipeline.compute, group, min(most, count - first)))
        return dispatches


class PlannedVulkanExecutable:
    def __init__(self, program: PlannedProgram, segments: Sequence[Any]) -> None:
        self.program, self.adapter = program, open_adapter()
        with self.adapter.in_use():
            self._queue = _Queue(program, segments)
            self._follower = Follower(program, self._queue)

    def run(self, binding: Binding, inputs: Sequence[Any]) -> list[Any]:
        adapter = self.adapter
        with adapter.in_use():
            blocks = [adapter.upload(adapter.allocate(x.nbytes), x) for x in map(arrays.to_host, inputs)]
            try:
                results = self._follower.run(binding, blocks)
            finally:
                self._queue.status.check()
            outputs = zip(results, self.program.outputs, strict=True)
            return [adapter.download(block, arrays.empty(shape, x.dtype)) for (block, shape), x in outputs]


class _Queue:
    def __init__(self, program: PlannedProgram, segments: Sequence[VulkanExecutable]) -> None:
        self.segments, self.adapter, self.status = segments, open_adapter(), _Status(program)

    def allocate(self, size: int) -> Block:
        return self.adapter.allocate(size)

    def copy(self, source: Block, destination: Block, offset: int, count: int) -> None:
        """Vulkan copies whole words, so what starts within one goes through the host."""
        if kept := offset % 4:
            before = self.adapter.download(destination, np.empty(kept, np.uint8), offset - kept)
            joined = np.concatenate([before, self.adapter.download(source, np.empty(count, np.uint8))])
            self.adapter.upload(destination, joined, offset - kept)
        elif count:
            commands = self.adapter.device.create_command_encoder()
            commands.copy_buffer_to_buffer(source, 0, destination, offset, count + -count % 4)
            self.adapter.device.queue.submit([commands.finish()])

    def run(self, segment: int, binding: Binding, tensors: list[Block]) -> None:
        self.segments[segment].launch(binding, tuple(tensors), self.status.block)

    def read(self, source: Block, count: int) -> Sequence[int]:
        self.status.check()
        return list(map(int, self.adapter.download(source, np.empty(count, np.int64))))
