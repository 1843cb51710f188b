"""Launches a plan's kernels on a stream, directly or as a replayed graph."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.program import Kernel, Launch
from tilewright.runtime.arguments import argument_words, table_positions
from tilewright.runtime.binding import Binding
from tilewright.runtime.cuda_driver import call, driver, encode_tensor_map, open_device, relaxed_capture, release_with
from tilewright.runtime.overlap import Overlap

_MOST_SPREAD = 4  # with more workgroups than this for each unit, crowding hardly matters
_RESERVED_BYTES = 1024  # of shared memory, for each workgroup


class Function:
    """A kernel, which the driver compiles from PTX."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.awaits_dependencies = b"griddepcontrol.wait" in kernel.code  # only then may it be started early
        with open_device().current(), relaxed_capture():
            self.handle = self._load()

    def _load(self) -> Any:
        module = call(driver.cuModuleLoadData, self.kernel.code + b"\0")
        release_with(self, driver.cuModuleUnload, module)
        handle = call(driver.cuModuleGetFunction, module, self.kernel.name.encode())
        # Neighbouring kernels that divide the on-chip memory differently cannot share a multiprocessor.
        settings = {
            "MAX_DYNAMIC_SHARED_SIZE_BYTES": open_device().shared_bytes - _RESERVED_BYTES,
            "PREFERRED_SHARED_MEMORY_CARVEOUT": 100,
        }
        for name, value in settings.items():
            call(
                driver.cuFuncSetAttribute,
                handle,
                getattr(driver.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}"),
                value,
            )
        return handle

    @functools.cached_property
    def footprint(self) -> list[float]:
        """The shares of a multiprocessor's shared memory, registers and threads that one workgroup takes."""
        kernel, device = self.kernel, open_device()
        registers = call(driver.cuFuncGetAttribute, driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NUM_REGS, self.handle)
        shared = (kernel.staged_bytes + _RESERVED_BYTES) / device.shared_bytes
        return [shared, -(-registers // 8) * 8 * kernel.threads / device.registers, kernel.threads / device.threads]


class Step:
    """One launch at given sizes, with the arguments that it was last given."""

    def __init__(
        self, launch: Launch, function: Function, binding: Binding, previous: Step | None, overlap: Overlap
    ) -> None:
        self.overlap = overlap
        self.positions = table_positions(launch, overlap)
        self.launch_record, self.function, self.binding = launch, function.handle, binding
        kernel, previous = launch.kernel, previous if function.awaits_dependencies else None
        self.config = driver.CUlaunchConfig()
        self.config.gridDimX, self.config.gridDimY, self.config.gridDimZ = binding(kernel.workgroup_count), 1, 1
        self.config.blockDimX, self.config.blockDimY, self.config.blockDimZ = kernel.threads, 1, 1
        self.footprint = function.footprint
        self.per_unit = -(-binding(kernel.workgroup_count) // open_device().multiprocessors)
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
        self.addresses: list[int] = []
        self._fields: list[ctypes.Array[ctypes.c_char]] = []
        self._pointers = (ctypes.c_void_p * 0)()

    def _spreading_bytes(self, previous: Step | None) -> int:
        """Shared memory to ask for only so that the workgroups spread over the chip.

        Workgroups that cannot wait beside the kernel before them would crowd onto the first units that it leaves.
        """
        if previous is None or self.per_unit > _MOST_SPREAD:
            return 0
        shares = zip(previous.footprint, self.footprint, strict=True)
        if all(theirs * previous.per_unit + ours * self.per_unit <= 1 for theirs, ours in shares):
            return 0
        return open_device().shared_bytes // (self.per_unit + 1)

    def bind(self, table: Sequence[int]) -> None:
        kernel, addresses = self.launch_record.kernel, [table[position] for position in self.positions]
        if addresses == self.addresses:
            return
        fields = [
            encode_tensor_map(tensor_map, addresses[position], self.binding)
            for position, tensor_map in kernel.tensor_maps
        ]
        words = argument_words(self.launch_record, self.overlap, self.binding, addresses)
        fields += (struct.pack("Q", word) for word in words)
        self.addresses, self._fields = addresses, list(map(ctypes.create_string_buffer, fields))
        self._pointers = (ctypes.c_void_p * len(fields))(*map(ctypes.addressof, self._fields))

    def launch(self, stream: Any) -> None:
        self.config.hStream = stream
        call(driver.cuLaunchKernelEx, self.config, self.function, ctypes.addressof(self._pointers), 0)

    def node_parameters(self) -> Any:
        parameters = driver.CUDA_KERNEL_NODE_PARAMS()
        parameters.func, parameters.kernelParams = self.function, ctypes.addressof(self._pointers)
        for name in ("gridDimX", "gridDimY", "gridDimZ", "blockDimX", "blockDimY", "blockDimZ", "sharedMemBytes"):
            setattr(parameters, name, getattr(self.config, name))
        return parameters


class Graph:
    """What `record` puts on the stream that it is given, ready to be launched."""

    def __init__(self, record: Callable[[Any], None]) -> None:
        stream = call(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        call(driver.cuStreamBeginCapture, stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            record(stream)
        finally:
            graph = driver.cuStreamEndCapture(stream)[1]
            driver.cuStreamDestroy(stream)
        release_with(self, driver.cuGraphDestroy, graph)
        self.executable = call(driver.cuGraphInstantiate, graph, 0)
        release_with(self, driver.cuGraphExecDestroy, self.executable)

    def launch(self, stream: Any) -> None:
        call(driver.cuGraphLaunch, self.executable, stream)


class Replay:
    """The steps at one set of sizes. From their second run on they are a graph, rebound where addresses changed."""

    def __init__(self, steps: list[Step]) -> None:
        self.steps = steps
        self._has_run = False
        self._graph: Graph | None = None
        self._table: Sequence[int] = ()  # what the graph is bound to
        self._nodes: dict[Step, tuple[Any, list[int]]] = {}
        self._users: dict[int, list[Step]] = defaultdict(list)  # of each position in the table
        for step in steps:
            for position in step.positions:
                self._users[position].append(step)

    def run(self, table: Sequence[int], stream: Any) -> None:
        status = call(driver.cuStreamIsCapturing, stream)
        is_captured = status != driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE
        if is_captured or not self._has_run or len(self.steps) < 2:
            self._has_run = True
            for step in self.steps:
                step.bind(table)
                step.launch(stream)
            return
        if self._graph is None:
            self._graph = Graph(functools.partial(self._record, table))
        elif table != self._table:
            moved = {position for position, address in enumerate(table) if address != self._table[position]}
            for step in dict.fromkeys(step for position in moved for step in self._users[position]):
                node, addresses = self._nodes[step]
                step.bind(table)
                if step.addresses != addresses:
                    call(driver.cuGraphExecKernelNodeSetParams, self._graph.executable, node, step.node_parameters())
                    self._nodes[step] = node, step.addresses
        self._table = table
        self._graph.launch(stream)

    def _record(self, table: Sequence[int], stream: Any) -> None:
        for step in self.steps:
            step.bind(table)
            step.launch(stream)
            (node,) = call(driver.cuStreamGetCaptureInfo, stream)[3]
            self._nodes[step] = driver.CUgraphNode(int(node)), step.addresses
