"""The little of the CUDA driver that we use, with errors as exceptions."""

import contextlib
import ctypes
import functools
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from tilewright.buffers import TensorMap
from tilewright.errors import Error
from tilewright.indexing.expression import Index

try:
    from cuda.bindings import driver
except ImportError:
    raise Error("running on an NVIDIA GPU needs cuda-bindings: pip install 'tilewright[cuda]'") from None

__all__ = ["Device", "call", "driver", "encode_tensor_map", "open_device", "relaxed_capture", "release_with"]

_TENSOR_MAP_BYTES = 128
_ELEMENT_TYPES = {1: "UINT8", 2: "UINT16", 4: "UINT32", 8: "UINT64"}  # a copy only moves bits


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise Error(f"{function.__name__} failed with {status.name}")
    return results[0] if len(results) == 1 else results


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
def relaxed_capture() -> Iterator[None]:
    """Lets this thread allocate and free while some stream is being captured."""
    exchange = driver.cuThreadExchangeStreamCaptureMode
    mode = call(exchange, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        yield
    finally:
        exchange(mode)


def release_with(owner: object, release: Callable[[Any], Any], handle: Any) -> None:
    """The collector may run on any thread, in a forked child, or during somebody's stream capture."""
    process, device = os.getpid(), open_device()

    def finalize() -> None:
        if os.getpid() == process:
            with contextlib.suppress(Error), device.current(), relaxed_capture():
                release(handle)

    weakref.finalize(owner, finalize).atexit = False


def encode_tensor_map(tensor_map: TensorMap, address: int, value: Callable[[Index], int]) -> bytes:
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
