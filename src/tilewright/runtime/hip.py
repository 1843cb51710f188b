"""Runs a program on the first AMD GPU, through ROCm's own bindings.

A call takes host arrays, launches its kernels in order on the default stream, waits, and returns host arrays.
"""

from __future__ import annotations

import ctypes
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.plan import PlannedProgram
from tilewright.program import Kernel, Program
from tilewright.runtime import arrays
from tilewright.runtime.arguments import argument_words, table_positions
from tilewright.runtime.binding import Binding
from tilewright.runtime.control import Follower
from tilewright.runtime.overlap import Overlap

try:
    from rocm.bindings import hip
except ImportError:
    raise Error("running on an AMD GPU needs ROCm's bindings: pip install 'tilewright[amd]'") from None

_IN_ORDER = Overlap(is_independent=False)


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status != hip.hipError_t.hipSuccess:
        raise Error(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None


@functools.cache
def architecture() -> str:
    """Such as "gfx942"."""
    try:
        return str(_call(hip.hipGetDeviceProperties, 0).gcnArchName).partition(":")[0]
    except (RuntimeError, OSError, Error) as error:
        raise Error(
            f"no AMD GPU can be used ({str(error).splitlines()[0]}); use target='cpu' or device='sim'"
        ) from None


class _Block:
    def __init__(self, size: int) -> None:
        self.size, self.address = size, int(_call(hip.hipMalloc, max(size, 1)))
        weakref.finalize(self, hip.hipFree, self.address).atexit = False

    @staticmethod
    def holding(array: Array) -> _Block:
        block = _Block(array.nbytes)
        if array.nbytes:
            _call(hip.hipMemcpyHtoD, block.address, arrays.address_of(array), array.nbytes)
        return block

    def copied_to(self, array: Array) -> Array:
        """Waits for all launches so far."""
        if array.nbytes:
            _call(hip.hipMemcpyDtoH, arrays.address_of(array), self.address, array.nbytes)
        return array


class _Queue:
    """What one call needs to itself. It is the `Device` that a plan with control flow is followed on."""

    def __init__(self, program: Program, segments: Sequence[HipExecutable]) -> None:
        self.program, self.segments = program, segments
        self._workspace, self._status = _Block(0), _Block.holding(np.zeros(1, np.uint32))

    def allocate(self, size: int) -> _Block:
        return _Block(size)

    def copy(self, source: _Block, destination: _Block, offset: int, count: int) -> None:
        if count:
            _call(hip.hipMemcpyDtoD, destination.address + offset, source.address, count)

    def run(self, segment: int, binding: Binding, tensors: list[_Block]) -> None:
        if binding.slot_offsets[-1] > self._workspace.size:
            self._workspace = _Block(binding.slot_offsets[-1])  # freeing the old one waits for its users
        self.segments[segment].launch(binding, tensors, self._workspace, self._status)

    def read(self, source: _Block, count: int) -> Sequence[int]:
        self.wait()
        return list(map(int, source.copied_to(np.empty(count, np.int64))))

    def wait(self) -> None:
        if status := int(self._status.copied_to(np.empty(1, np.uint32))[0]):
            self._status = _Block.holding(np.zeros(1, np.uint32))
            self.program.raise_fault(status)


class HipExecutable:
    def __init__(self, program: Program) -> None:
        self._functions = {name: self._load(x) for name, x in {x.name: x for x in program.kernels}.items()}
        self._constants = list(map(_Block.holding, program.constants))
        self._queue, self._in_use = _Queue(program, [weakref.proxy(self)]), threading.Lock()

    def _load(self, kernel: Kernel) -> Any:
        module = _call(hip.hipModuleLoadData, kernel.code)
        weakref.finalize(self, hip.hipModuleUnload, module).atexit = False
        return _call(hip.hipModuleGetFunction, module, kernel.name.encode())

    def launch(self, binding: Binding, tensors: list[_Block], workspace: _Block, status: _Block) -> None:
        """`tensors` are the inputs and the outputs. A code object knows how much staged memory it needs."""
        table = [block.address for block in tensors + self._constants]
        table += *binding.slot_addresses(workspace.address), status.address
        for launch in binding.launches:
            kernel, addresses = launch.kernel, [table[x] for x in table_positions(launch, _IN_ORDER)]
            words = tuple(map(ctypes.c_uint64, argument_words(launch, _IN_ORDER, binding, addresses)))
            grid = binding(kernel.workgroup_count), 1, 1, kernel.threads, 1, 1
            _call(hip.hipModuleLaunchKernel, self._functions[kernel.name], *grid, 0, None, None, words)

    def run(self, binding: Binding, inputs: Sequence[Any]) -> list[Any]:
        outputs = binding.empty_outputs()
        sources, results = _uploaded(inputs), [_Block(array.nbytes) for array in outputs]
        with self._in_use:
            self._queue.run(0, binding, sources + results)
            self._queue.wait()
        return list(map(_Block.copied_to, results, outputs))


class PlannedHipExecutable:
    def __init__(self, program: PlannedProgram, segments: Sequence[Any]) -> None:
        self.program, self._queue, self._in_use = program, _Queue(program, segments), threading.Lock()
        self._follower = Follower(program, self._queue)

    def run(self, binding: Binding, inputs: Sequence[Any]) -> list[Any]:
        with self._in_use:
            try:
                results = self._follower.run(binding, _uploaded(inputs))
            finally:
                self._queue.wait()
            outputs = zip(results, self.program.outputs, strict=True)
            return [block.copied_to(arrays.empty(shape, x.dtype)) for (block, shape), x in outputs]


def _uploaded(inputs: Sequence[Any]) -> list[_Block]:
    return [_Block.holding(arrays.to_host(value)) for value in inputs]
