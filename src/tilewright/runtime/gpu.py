"""Runs a program on an NVIDIA or AMD GPU.

A call waits, and returns host arrays. Where the driver shares other libraries' arrays, inputs that are on the GPU
already are read where they lie. With PyTorch's, the call is then instead queued on PyTorch's current stream, takes its
memory from PyTorch's allocator, and works inside the caller's own graph.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.program import Kernel, Program, Signature
from tilewright.runtime import arrays, dlpack
from tilewright.runtime.binding import Binding
from tilewright.runtime.gpu_driver import Driver, Step, call
from tilewright.runtime.gpu_launch import Replay
from tilewright.runtime.overlap import plan_overlap

_MOST_GRAPHS = 32
_MOST_LOADERS = 8
_ALIGNMENT = 256
_ACCESS_ALIGNMENT = 16
_LEGACY_STREAM = 1  # its handle


class Allocation:
    def __init__(self, driver: Driver, size: int) -> None:
        try:
            self.size, self.address = size, int(call(driver.allocate, max(size, 1)))
        except (Error, OverflowError) as error:
            raise Error(f"the GPU cannot give {size} bytes of memory; use smaller inputs ({error})") from None
        driver.release_with(self, driver.free, self.address)


class Status:
    """A word of host memory that kernels can write, so that reading it needs no copy."""

    def __init__(self, driver: Driver) -> None:
        host = call(driver.allocate_host, 4, driver.mapped)
        driver.release_with(self, driver.free_host, host)
        self.address = int(call(driver.device_address, host, 0))
        self._word = ctypes.c_uint32.from_address(int(host))
        self._word.value = 0

    def take(self) -> int:
        if value := self._word.value:
            self._word.value = 0
        return value


class Session:
    """What one waiting call needs to itself."""

    def __init__(self, driver: Driver) -> None:
        self.driver, self.stream = driver, call(driver.create_stream, driver.non_blocking)
        driver.release_with(self, driver.destroy_stream, self.stream)
        self.status, self.memory = Status(driver), Allocation(driver, 0)

    def reserve(self, sizes: Sequence[int]) -> list[int]:
        *offsets, total = _offsets(sizes)
        if total > self.memory.size:
            self.memory = Allocation(self.driver, 0)  # free the old block first
            self.memory = Allocation(self.driver, total)
        return [self.memory.address + offset for offset in offsets]

    def upload(self, addresses: Sequence[int], sources: Sequence[Array]) -> None:
        for address, array in zip(addresses, sources, strict=True):
            if array.nbytes:
                call(self.driver.upload, address, arrays.address_of(array), array.nbytes, self.stream)

    def download(self, addresses: Sequence[int], destinations: Sequence[Array]) -> None:
        for address, array in zip(addresses, destinations, strict=True):
            if array.nbytes:
                call(self.driver.download, arrays.address_of(array), address, array.nbytes, self.stream)

    def wait(self) -> None:
        call(self.driver.wait, self.stream)


def _offsets(sizes: Sequence[int]) -> list[int]:
    return list(itertools.accumulate((-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes), initial=0))


def borrow(driver: Driver, value: Any, name: str) -> dlpack.Borrowed:
    borrowed = dlpack.borrow(value)
    if not borrowed.is_row_major or borrowed.address % _ACCESS_ALIGNMENT or borrowed.device_number:
        raise Error(f"input {name!r} must be row-major, 16-byte aligned and on the first GPU; pass a copy of it")
    call(driver.wait, _LEGACY_STREAM)
    return borrowed


def torch_inputs(inputs: Sequence[Any], signatures: Sequence[Signature]) -> list[Any]:
    tensors = []
    for value, signature in zip(inputs, signatures, strict=True):
        if not arrays.is_torch(value) or not value.is_cuda or value.device.index != 0:
            raise Error(f"input {signature.name!r} is not on cuda:0; put all inputs there, or all on the host")
        value = value.resolve_neg().contiguous()
        tensors.append(value.clone() if value.data_ptr() % _ACCESS_ALIGNMENT else value)
    return tensors


class GpuExecutable:
    def __init__(self, driver: Driver, program: Program) -> None:
        self.driver, self.program = driver, program

        def load(kernel: Kernel) -> Any:
            with driver.current(), driver.relaxed_capture():
                return driver.load(kernel)

        kernels = {kernel.name: kernel for kernel in program.kernels}
        with ThreadPoolExecutor(_MOST_LOADERS) as loaders:  # the driver compiles without the interpreter's lock
            functions = dict(zip(kernels, loaders.map(load, kernels.values()), strict=True))
        with driver.current():
            self._queued_status = Status(driver)
        self._sessions: list[Session] = []
        self._launching = threading.Lock()

        @functools.lru_cache(maxsize=_MOST_GRAPHS)
        def replay(binding: Binding) -> Replay:
            steps: list[Step] = []
            for launch, overlap in zip(binding.launches, plan_overlap(binding), strict=True):
                previous = steps[-1] if steps else None
                steps.append(driver.step(functions[launch.kernel.name], launch, binding, overlap, previous))
            return Replay(driver, steps)

        self._replay = replay

    @functools.cached_property
    def _constants(self) -> list[int]:
        """Uploaded on first use, as the callers of `run_at` have copies of their own."""
        with self.driver.relaxed_capture():
            self._weights = Session(self.driver)
            addresses = self._weights.reserve([array.nbytes for array in self.program.constants])
            self._weights.upload(addresses, self.program.constants)
            self._weights.wait()
        return addresses

    def run(self, binding: Binding, inputs: Sequence[Any]) -> list[Any]:
        inputs = inputs if self.driver.shares_arrays else list(map(arrays.to_host, inputs))
        with self.driver.current():
            if any(arrays.is_torch(value) and value.is_cuda for value in inputs):
                return self._queue(binding, inputs)
            return self._run_and_wait(binding, inputs)

    def launch(self, binding: Binding, tensors: list[int], workspace: int, status: Status, stream: Any) -> None:
        with self._launching:
            table = [*tensors, *self._constants, *binding.slot_addresses(workspace), status.address]
            self._replay(binding).run(table, stream)

    def run_at(self, binding: Binding, addresses: list[int], stream: int) -> None:
        """Queue a run on the caller's memory, unchecked. `addresses` are the program's table, up to the status word."""
        self.program.raise_fault(self._queued_status.take())
        table = [*addresses, self._queued_status.address]
        with self.driver.current(), self._launching:
            self._replay(binding).run(table, stream)

    def _run_and_wait(self, binding: Binding, inputs: Sequence[Any]) -> list[Array]:
        named = enumerate(zip(inputs, self.program.inputs, strict=True))
        borrowed = {n: borrow(self.driver, value, x.name) for n, (value, x) in named if arrays.is_on_gpu(value)}
        inputs = [np.empty(0) if n in borrowed else arrays.to_host(value) for n, value in enumerate(inputs)]
        outputs = binding.empty_outputs()
        with self._launching:
            session = self._sessions.pop() if self._sessions else Session(self.driver)
        workspace, *addresses = session.reserve(
            [binding.slot_offsets[-1], *(array.nbytes for array in (*inputs, *outputs))]
        )
        session.upload(addresses[: len(inputs)], inputs)
        addresses = [borrowed[n].address if n in borrowed else address for n, address in enumerate(addresses)]
        self.launch(binding, addresses, workspace, session.status, session.stream)
        session.download(addresses[len(inputs) :], outputs)
        session.wait()
        status = session.status.take()
        self._sessions.append(session)
        self.program.raise_fault(status)
        return outputs

    def _queue(self, binding: Binding, inputs: Sequence[Any]) -> list[Any]:
        self.program.raise_fault(self._queued_status.take())
        torch = sys.modules["torch"]
        tensors = torch_inputs(inputs, self.program.inputs)
        device = tensors[0].device
        shapes = zip(binding.output_shapes, self.program.outputs, strict=True)
        outputs = [torch.empty(shape, dtype=getattr(torch, str(x.dtype)), device=device) for shape, x in shapes]
        workspace = torch.empty(binding.slot_offsets[-1], dtype=torch.uint8, device=device)
        stream = torch.cuda.current_stream(device).cuda_stream
        self.launch(
            binding,
            [tensor.data_ptr() for tensor in tensors + outputs],
            workspace.data_ptr(),
            self._queued_status,
            stream,
        )
        return outputs
