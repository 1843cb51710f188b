"""AMD's driver, through ROCm's own bindings."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any

from tilewright.errors import Error
from tilewright.program import Kernel, Launch
from tilewright.runtime.binding import Binding
from tilewright.runtime.gpu_driver import Driver, Step, call
from tilewright.runtime.overlap import Overlap

try:
    from rocm.bindings import hip
except ImportError:
    raise Error("running on an AMD GPU needs ROCm's bindings: pip install 'tilewright[amd]'") from None


@functools.cache
def architecture() -> str:
    """Such as "gfx942"."""
    try:
        return str(call(hip.hipGetDeviceProperties, 0).gcnArchName).partition(":")[0]
    except (RuntimeError, OSError, Error) as error:
        raise Error(
            f"no AMD GPU can be used ({str(error).splitlines()[0]}); use target='cpu' or device='sim'"
        ) from None


@contextlib.contextmanager
def _current() -> Iterator[None]:
    previous = call(hip.hipGetDevice)
    call(hip.hipSetDevice, 0)
    try:
        yield
    finally:
        call(hip.hipSetDevice, previous)


class _Function:
    def __init__(self, kernel: Kernel) -> None:
        module = call(hip.hipModuleLoadData, kernel.code)
        open_driver().release_with(self, hip.hipModuleUnload, module)
        self.handle = call(hip.hipModuleGetFunction, module, kernel.name.encode())


class _Step(Step):
    """It asks for no staged memory, as a code object knows how much it needs."""

    def __init__(self, function: _Function, launch: Launch, binding: Binding, overlap: Overlap, previous: Any) -> None:
        super().__init__(function, launch, binding, overlap, previous)
        self.function = function.handle

    def launch(self, stream: Any) -> None:
        grid = self.workgroups, 1, 1, self.kernel.threads, 1, 1
        call(hip.hipModuleLaunchKernel, self.function, *grid, 0, stream, self.arguments, None)

    def node_parameters(self) -> Any:
        record: Any = hip.hipKernelNodeParams  # its stubs have no types
        parameters = record(func=self.function, kernelParams=self.arguments)
        for extents, count in (parameters.gridDim, self.workgroups), (parameters.blockDim, self.kernel.threads):
            extents.x, extents.y, extents.z = count, 1, 1
        return parameters


def _captured_node(stream: Any) -> int:
    dependencies = ctypes.POINTER(ctypes.c_size_t)()
    call(hip.hipStreamGetCaptureInfo_v2, stream, ctypes.addressof(dependencies))
    return int(dependencies[0])


@functools.cache
def open_driver() -> Driver:
    return Driver(
        current=_current,
        relaxed_capture=contextlib.nullcontext,  # no caller's stream reaches it
        load=_Function,
        step=_Step,
        captured_node=_captured_node,
        shares_arrays=False,  # PyTorch brings a copy of ROCm of its own
        allocate=hip.hipMalloc,
        free=hip.hipFree,
        allocate_host=hip.hipHostMalloc,
        mapped=hip.hipHostMallocMapped | hip.hipHostMallocCoherent,
        device_address=hip.hipHostGetDevicePointer,
        free_host=hip.hipHostFree,
        upload=hip.hipMemcpyHtoDAsync,
        download=hip.hipMemcpyDtoHAsync,
        copy=hip.hipMemcpyDtoDAsync,
        create_stream=hip.hipStreamCreateWithFlags,
        non_blocking=hip.hipStreamNonBlocking,
        wait=hip.hipStreamSynchronize,
        destroy_stream=hip.hipStreamDestroy,
        is_capturing=hip.hipStreamIsCapturing,
        begin_capture=hip.hipStreamBeginCapture,
        relaxed=hip.hipStreamCaptureMode.hipStreamCaptureModeRelaxed,
        end_capture=hip.hipStreamEndCapture,
        destroy_graph=hip.hipGraphDestroy,
        instantiate=hip.hipGraphInstantiateWithFlags,
        rebind_node=hip.hipGraphExecKernelNodeSetParams,
        launch_graph=hip.hipGraphLaunch,
        destroy_instance=hip.hipGraphExecDestroy,
    )
