"""Runs a program with control flow on an NVIDIA or AMD GPU.

Each straight segment replays as a graph, and the host waits only where it reads a size or a condition back. The call as
a whole always waits, so it cannot be part of a caller's own graph.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright.plan import PlannedProgram
from tilewright.runtime import arrays
from tilewright.runtime.binding import Binding
from tilewright.runtime.control import Follower
from tilewright.runtime.gpu import Allocation, GpuExecutable, Session, borrow, torch_inputs
from tilewright.runtime.gpu_driver import Driver, call


class _Block(NamedTuple):
    address: int
    owner: object  # keeps the memory alive


class _Stream:
    def __init__(self, driver: Driver, program: PlannedProgram, segments: Sequence[GpuExecutable]) -> None:
        self.driver, self.program, self.segments = driver, program, segments
        self.session, self._workspace = Session(driver), Allocation(driver, 0)

    def allocate(self, size: int) -> _Block:
        return _Block((allocation := Allocation(self.driver, size)).address, allocation)

    def copy(self, source: _Block, destination: _Block, offset: int, count: int) -> None:
        if count:
            call(self.driver.copy, destination.address + offset, source.address, count, self.session.stream)

    def run(self, segment: int, binding: Binding, tensors: list[_Block]) -> None:
        if (size := binding.slot_offsets[-1]) > self._workspace.size:
            self.wait()
            self._workspace = Allocation(self.driver, max(size, 2 * self._workspace.size))
        addresses, session = [block.address for block in tensors], self.session
        self.segments[segment].launch(binding, addresses, self._workspace.address, session.status, session.stream)

    def read(self, source: _Block, count: int) -> Sequence[int]:
        self.session.download([source.address], [words := np.empty(count, np.int64)])
        self.wait()
        return list(map(int, words))

    def wait(self) -> None:
        self.session.wait()
        self.program.raise_fault(self.session.status.take())


class PlannedGpuExecutable:
    def __init__(self, driver: Driver, program: PlannedProgram, segments: Sequence[Any]) -> None:
        self.driver, self.program, self._segments = driver, program, segments
        self._idle: list[tuple[_Stream, Follower[_Block]]] = []

    def run(self, binding: Binding, inputs: Sequence[Any]) -> list[Any]:
        inputs = inputs if self.driver.shares_arrays else list(map(arrays.to_host, inputs))
        with self.driver.current():
            try:
                stream, follower = self._idle.pop()
            except IndexError:
                follower = Follower(self.program, stream := _Stream(self.driver, self.program, self._segments))
            try:
                is_torch = any(arrays.is_torch(value) and value.is_cuda for value in inputs)
                return (self._run_on_torch if is_torch else self._run_on_host)(stream, follower, binding, inputs)
            finally:
                stream.wait()
                self._idle.append((stream, follower))

    def _run_on_host(
        self, stream: _Stream, follower: Follower[_Block], binding: Binding, inputs: Sequence[Any]
    ) -> list[Any]:
        hosted = {n: arrays.to_host(value) for n, value in enumerate(inputs) if not arrays.is_on_gpu(value)}
        addresses = stream.session.reserve([array.nbytes for array in hosted.values()])
        stream.session.upload(addresses, list(hosted.values()))
        blocks = {n: _Block(address, None) for n, address in zip(hosted, addresses, strict=True)}
        for n in range(len(inputs)):
            if n not in hosted:
                borrowed = borrow(self.driver, inputs[n], self.program.inputs[n].name)
                blocks[n] = _Block(borrowed.address, borrowed)
        results = follower.run(binding, [blocks[n] for n in range(len(inputs))])
        outputs = [arrays.empty(shape, x.dtype) for (_, shape), x in zip(results, self.program.outputs, strict=True)]
        stream.session.download([block.address for block, _ in results], outputs)
        stream.wait()
        return outputs

    def _run_on_torch(
        self, stream: _Stream, follower: Follower[_Block], binding: Binding, inputs: Sequence[Any]
    ) -> list[Any]:
        torch, tensors = sys.modules["torch"], torch_inputs(inputs, self.program.inputs)
        torch.cuda.current_stream(tensors[0].device).synchronize()
        results = follower.run(binding, [_Block(tensor.data_ptr(), tensor) for tensor in tensors])
        outputs = []
        for (block, shape), x in zip(results, self.program.outputs, strict=True):
            outputs.append(output := torch.empty(shape, dtype=getattr(torch, str(x.dtype)), device=tensors[0].device))
            stream.copy(block, _Block(output.data_ptr(), output), 0, output.nbytes)
        stream.wait()
        return outputs
