"""NVIDIA's driver, through cuda-bindings."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tilewright.buffers import TensorMap
from tilewright.errors import Error
from tilewright.indexing.expression import Index
from tilewright.program import Kernel, Launch
from tilewright.runtime.binding import Binding
from tilewright.runtime.gpu_driver import Driver, Step, call
from tilewright.runtime.overlap import Overlap

try:
    from cuda.bindings import driver
except ImportError:
    raise Error("running on an NVIDIA GPU needs cuda-bindings: pip install 'tilewright[cuda]'") from None

__all__ = ["Device", "driver", "open_device", "open_driver"]

_MOST_SPREAD = 4  # with more workgroups than this for each unit, crowding hardly matters
_RESERVED_BYTES = 1024  # of shared memory, for each workgroup
_TENSOR_MAP_BYTES = 128
_ELEMENT_TYPES = {1: "UINT8", 2: "UINT16", 4: "UINT32", 8: "UINT64"}  # a copy only moves bits


class Device:
    """The first GPU, through its primary context, which PyTorch shares."""

    def __init__(self) -> None:
        try:
            call(driver.cuInit, 0)
        except (RuntimeError, OSError, Error) as error:
            raise Error(
                f"no NVIDIA GPU can be used ({str(error).splitlines()[0]}); use target='cpu' or device='sim'"
            ) from None
        self.handle = call(driver.cuDeviceGet, 0)
        self.capability = self._attribute("COMPUTE_CAPABILITY_MAJOR"), self._attribute("COMPUTE_CAPABILITY_MINOR")
        self.multiprocessors = self._attribute("MULTIPROCESSOR_COUNT")
        self.shared_bytes, self.registers, self.threads = (
            self._attribute(f"MAX_{name}_PER_MULTIPROCESSOR") for name in ("SHARED_MEMORY", "REGISTERS", "THREADS")
        )
        self.name: str = call(driver.cuDeviceGetName, 128, self.handle).split(b"\0")[0].decode()

    def _attribute(self, name: str) -> int:
        return int(
            call(
                driver.cuDeviceGetAttribute,
                getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"),
                self.handle,
            )
        )

    @functools.cached_property
    def context(self) -> Any:
        return call(driver.cuDevicePrimaryCtxRetain, self.handle)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        call(driver.cuCtxPushCurrent, self.context)
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()


@functools.cache
def open_device() -> Device:
    return Device()


@contextlib.contextmanager
def _relaxed_capture() -> Iterator[None]:
    exchange = driver.cuThreadExchangeStreamCaptureMode
    mode = call(exchange, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        yield
    finally:
        exchange(mode)


class _Function:
    """A kernel, which the driver compiles from PTX."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        module = call(driver.cuModuleLoadData, kernel.code + b"\0")
        open_driver().release_with(self, driver.cuModuleUnload, module)
        self.handle = call(driver.cuModuleGetFunction, module, kernel.name.encode())
        # Neighbouring kernels that divide the on-chip memory differently cannot share a multiprocessor.
        settings = {
            "MAX_DYNAMIC_SHARED_SIZE_BYTES": open_device().shared_bytes - _RESERVED_BYTES,
            "PREFERRED_SHARED_MEMORY_CARVEOUT": 100,
        }
        for name, value in settings.items():
            attribute = getattr(driver.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
            call(driver.cuFuncSetAttribute, self.handle, attribute, value)

    @functools.cached_property
    def footprint(self) -> list[float]:
        """The shares of a multiprocessor's shared memory, registers and threads that one workgroup takes."""
        kernel, device = self.kernel, open_device()
        registers = call(driver.cuFuncGetAttribute, driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NUM_REGS, self.handle)
        shared = (kernel.staged_bytes + _RESERVED_BYTES) / device.shared_bytes
        return [shared, -(-registers // 8) * 8 * kernel.threads / device.registers, kernel.threads / device.threads]


class _Step(Step):
    def __init__(
        self, function: _Function, launch: Launch, binding: Binding, overlap: Overlap, previous: _Step | None
    ) -> None:
        super().__init__(function, launch, binding, overlap, previous)
        self.function, kernel = function.handle, launch.kernel
        previous = previous if kernel.awaits_dependencies else None
        self.config = driver.CUlaunchConfig()
        self.config.gridDimX, self.config.gridDimY, self.config.gridDimZ = self.workgroups, 1, 1
        self.config.blockDimX, self.config.blockDimY, self.config.blockDimZ = kernel.threads, 1, 1
        self.footprint = function.footprint
        self.per_unit = -(-self.workgroups // open_device().multiprocessors)
        self.config.sharedMemBytes = max(kernel.staged_bytes, self._spreading_bytes(previous))
        attributes = []
        if previous:  # the first kernel must wait for whatever the caller put on the stream
            attributes.append(attribute := driver.CUlaunchAttribute())
            attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
        if kernel.cluster > 1:
            attributes.append(attribute := driver.CUlaunchAttribute())
            attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            cluster = attribute.value.clusterDim
            cluster.x, cluster.y, cluster.z = kernel.cluster, 1, 1
        self.config.attrs, self.config.numAttrs = attributes, len(attributes)

    def _spreading_bytes(self, previous: _Step | None) -> int:
        """Shared memory to ask for only so that the workgroups spread over the chip.

        Workgroups that cannot wait beside the kernel before them would crowd onto the first units that it leaves.
        """
        if previous is None or self.per_unit > _MOST_SPREAD:
            return 0
        shares = zip(previous.footprint, self.footprint, strict=True)
        if all(theirs * previous.per_unit + ours * self.per_unit <= 1 for theirs, ours in shares):
            return 0
        return open_device().shared_bytes // (self.per_unit + 1)

    def tensor_maps(self, addresses: Sequence[int]) -> list[bytes]:
        return [_encode_tensor_map(x, addresses[position], self.binding) for position, x in self.kernel.tensor_maps]

    def launch(self, stream: Any) -> None:
        self.config.hStream = stream
        call(driver.cuLaunchKernelEx, self.config, self.function, self.arguments, 0)

    def node_parameters(self) -> Any:
        parameters = driver.CUDA_KERNEL_NODE_PARAMS()
        parameters.func, parameters.kernelParams = self.function, self.arguments
        for name in ("gridDimX", "gridDimY", "gridDimZ", "blockDimX", "blockDimY", "blockDimZ", "sharedMemBytes"):
            setattr(parameters, name, getattr(self.config, name))
        return parameters


def _encode_tensor_map(tensor_map: TensorMap, address: int, value: Callable[[Index], int]) -> bytes:
    size = tensor_map.buffer.dtype.bytes
    # The driver refuses an empty tensor, whose map no copy would use.
    tensor = (
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{_ELEMENT_TYPES[size]}"),
        len(tensor_map.extents),
        address + value(tensor_map.start) * size,
        [driver.cuuint64_t(max(1, value(extent))) for extent in tensor_map.extents],
        [driver.cuuint64_t(max(16, value(stride) * size)) for stride in tensor_map.strides[1:]],
    )
    manner = (
        list(map(driver.cuuint32_t, tensor_map.steps)),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{tensor_map.swizzle_bytes}B"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if tensor_map.corners:
        corners = (list(map(value, corner)) for corner in tensor_map.corners)
        encoded = call(driver.cuTensorMapEncodeIm2col, *tensor, *corners, *tensor_map.box, *manner)
    else:
        encoded = call(driver.cuTensorMapEncodeTiled, *tensor, list(map(driver.cuuint32_t, tensor_map.box)), *manner)
    return ctypes.string_at(encoded.getPtr(), _TENSOR_MAP_BYTES)


def _captured_node(stream: Any) -> Any:
    (node,) = call(driver.cuStreamGetCaptureInfo, stream)[3]
    return driver.CUgraphNode(int(node))


@functools.cache
def open_driver() -> Driver:
    return Driver(
        current=open_device().current,
        relaxed_capture=_relaxed_capture,
        load=_Function,
        step=_Step,
        captured_node=_captured_node,
        shares_arrays=True,
        allocate=driver.cuMemAlloc,
        free=driver.cuMemFree,
        allocate_host=driver.cuMemHostAlloc,
        mapped=driver.CU_MEMHOSTALLOC_DEVICEMAP,
        device_address=driver.cuMemHostGetDevicePointer,
        free_host=driver.cuMemFreeHost,
        upload=driver.cuMemcpyHtoDAsync,
        download=driver.cuMemcpyDtoHAsync,
        copy=driver.cuMemcpyDtoDAsync,
        create_stream=driver.cuStreamCreate,
        non_blocking=driver.CUstream_flags.CU_STREAM_NON_BLOCKING,
        wait=driver.cuStreamSynchronize,
        destroy_stream=driver.cuStreamDestroy,
        is_capturing=driver.cuStreamIsCapturing,
        begin_capture=driver.cuStreamBeginCapture,
        relaxed=driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED,
        end_capture=driver.cuStreamEndCapture,
        destroy_graph=driver.cuGraphDestroy,
        instantiate=driver.cuGraphInstantiate,
        rebind_node=driver.cuGraphExecKernelNodeSetParams,
        launch_graph=driver.cuGraphLaunch,
        destroy_instance=driver.cuGraphExecDestroy,
    )
