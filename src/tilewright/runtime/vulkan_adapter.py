"""The Vulkan adapter, through wgpu: its limits, its memory and its pipelines."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.program import Kernel
from tilewright.runtime import vulkan_interface as interface
from tilewright.runtime.vulkan_interface import Capability

try:
    import wgpu
except ImportError:
    raise Error("the vulkan target needs wgpu: pip install 'tilewright[vulkan]'") from None

Block: TypeAlias = Any  # a wgpu buffer

_GRAIN_BYTES = 16  # of the widest access
_KINDS = "DiscreteGPU", "IntegratedGPU", "unknown", "Unknown", "CPU"  # the best first
_FEATURES = {
    Capability.FLOAT64: ("shader-f64", "float64, which sines and cosines use too"),
    Capability.INT64: ("shader-int64", "64-bit integers"),
    Capability.GROUP_NON_UNIFORM_SHUFFLE: ("subgroup", "subgroup shuffles"),
}


class Pipeline(NamedTuple):
    compute: Any
    bindings: Any


class Adapter:
    def __init__(self, adapter: Any) -> None:
        self.name: str = adapter.info["device"]
        self.features = {name for name, _ in _FEATURES.values() if name in adapter.features}
        self.limits: dict[str, int] = dict(adapter.limits)
        self.device = adapter.request_device_sync(required_features=sorted(self.features))
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """There is one queue, so calls take turns."""
        with self._lock:
            try:
                yield
            except wgpu.GPUError as error:
                raise Error(f"Vulkan failed on {self.name}: {error}") from None

    def require(self, limit: str, needed: int, what: str) -> None:
        if needed > self.limits[limit]:
            raise Error(f"{what}: {needed}, and {self.name} allows {self.limits[limit]}; use another target")

    def allocate(self, size: int) -> Block:
        size = -(-max(size, 1) // _GRAIN_BYTES) * _GRAIN_BYTES
        self.require("max-storage-buffer-binding-size", size, "a tensor has too many bytes")
        return self.device.create_buffer(size=size, usage="STORAGE|COPY_SRC|COPY_DST")

    def upload(self, block: Block, array: Array, offset: int = 0) -> Block:
        data = array.reshape(-1).view(np.uint8)
        if size := data.size:
            self.device.queue.write_buffer(block, offset, np.pad(data, (0, -size % 4)) if size % 4 else data)
        return block

    def download(self, block: Block, array: Array, offset: int = 0) -> Array:
        """Waits for all work so far."""
        if size := array.nbytes:
            data = self.device.queue.read_buffer(block, offset, size + -size % 4)
            array.reshape(-1).view(np.uint8)[:] = np.frombuffer(data, np.uint8, size)
        return array

    def pipeline(self, kernel: Kernel, buffers: int, name: str) -> Pipeline:
        """`name` is that of a launch, for errors."""
        for capability in interface.capabilities_of(kernel.code):
            if capability in _FEATURES and _FEATURES[capability][0] not in self.features:
                raise Error(f"{name!r} needs {_FEATURES[capability][1]}; {self.name} has none, so use another target")
        staged_bytes = kernel.staged_bytes + interface.SHUFFLE_BYTES * kernel.threads
        self.require("max-storage-buffers-per-shader-stage", buffers, f"{name!r} takes too many buffers")
        self.require("max-compute-invocations-per-workgroup", kernel.threads, f"{name!r} needs too many threads")
        self.require("max-compute-workgroup-storage-size", staged_bytes, f"{name!r} stages too many bytes")
        # wgpu lets no dispatch both read and write a buffer unless all its bindings are writable.
        kinds = enumerate(["uniform", *["storage"] * buffers], interface.LAUNCH_BINDING)
        bindings = self.device.create_bind_group_layout(
            entries=[{"binding": n, "visibility": "COMPUTE", "buffer": {"type": kind}} for n, kind in kinds]
        )
        stage = {"module": self.device.create_shader_module(code=kernel.code), "entry_point": interface.ENTRY_POINT}
        layout = self.device.create_pipeline_layout(bind_group_layouts=[bindings])
        return Pipeline(self.device.create_compute_pipeline(layout=layout, compute=stage), bindings)


@functools.cache
def open_adapter() -> Adapter:
    adapters = [x for x in wgpu.gpu.enumerate_adapters_sync() if x.info["backend_type"] == "Vulkan"]
    if not adapters:
        raise Error("there is no Vulkan adapter; install the Vulkan loader and a driver")
    return Adapter(min(adapters, key=lambda adapter: _KINDS.index(adapter.info["adapter_type"])))
