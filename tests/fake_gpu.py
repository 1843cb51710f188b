"""A GPU behind the real bindings of CUDA or HIP. Its memory is the host's, and its kernels run in the simulator.

Streams do their work as late as they may, so that a missing wait gives a wrong result.
"""

import collections
import ctypes
import functools
import importlib
import itertools
import types

import numpy as np
import pytest

from tilewright.backends.compiler import CompileQueue
from tilewright.runtime import arrays
from tilewright.simulator.executable import run_kernel
from tilewright.simulator.memory import POISON, GlobalBuffer

_OVERLAP_WORDS = 3


class FakeGpu:
    def __init__(self, monkeypatch, target):
        self.monkeypatch, self.target, self.calls = monkeypatch, target, collections.Counter()
        self.memory, self.kernels, self.queues, self.captures = {}, {}, {}, {}
        self.objects = dict.fromkeys(range(3))  # the lowest handles have meanings of their own
        self._handles = itertools.count(len(self.objects))

        def compile_kernel(queue, kernel, *_):
            self.kernels[name := f"kernel{len(self.kernels)}"] = kernel
            return name, types.SimpleNamespace(result=name.encode)

        monkeypatch.setattr(CompileQueue, "compile", compile_kernel)
        (self._as_cuda if target.device == "cuda" else self._as_hip)()

    def new(self, content):
        self.objects[handle := next(self._handles)] = content
        return handle

    def destroy(self, handle):
        del self.objects[int(handle)]

    def allocate(self, size, *_):
        (block := arrays.aligned_bytes(size)).fill(POISON)
        self.memory[arrays.address_of(block)] = block
        return arrays.address_of(block)

    def free(self, address):
        for stream in list(self.queues):
            self.wait(stream)
        del self.memory[address]

    def bytes_from(self, address):
        return next(x[address - start :] for start, x in list(self.memory.items()) if 0 <= address - start <= x.size)

    def queue(self, stream, work):
        self.captures.get(int(stream), self.queues.setdefault(int(stream), [])).append(work)

    def wait(self, stream):
        for work in self.queues.pop(int(stream), []):
            work()

    def upload(self, destination, source, count, stream):
        data = np.frombuffer(ctypes.string_at(source, count), np.uint8)
        self.queue(stream, lambda: np.copyto(self.bytes_from(destination)[:count], data))

    def download(self, destination, source, count, stream):
        self.queue(stream, lambda: ctypes.memmove(destination, self.bytes_from(source)[:count].ctypes.data, count))

    def copy(self, destination, source, count, stream):
        self.queue(stream, lambda: np.copyto(self.bytes_from(destination)[:count], self.bytes_from(source)[:count]))

    def kernel_run(self, function, grid, block, arguments):
        kernel = self.objects[int(function)]
        assert (*grid[1:], *block) == (1, 1, kernel.threads, 1, 1)
        count = len(kernel.parameters) + len(kernel.sizes) + _OVERLAP_WORDS
        words = [ctypes.c_uint64.from_address(x).value for x in (ctypes.c_size_t * count).from_address(int(arguments))]

        def run():
            blocks = {x: self.bytes_from(address) for x, address in zip(kernel.parameters, words, strict=False)}
            buffers = {x: GlobalBuffer(x.name, y, x.dtype, y.size // x.dtype.bytes) for x, y in blocks.items()}
            run_kernel(kernel, buffers, dict(zip(kernel.sizes, words[len(buffers) :], strict=False)), grid[0])

        return run

    def last_node(self, stream):
        """A node's handle is its place in the graph, from 1."""
        return len(self.captures[int(stream)])

    def rebind(self, instance, node, *launch):
        self.objects[instance][int(node) - 1] = self.kernel_run(*launch)

    def _install(self, bindings, entries):
        def answer(name, function, *arguments):
            self.calls[name] += 1
            results = function(*arguments)
            return 0, *(() if results is None else results if isinstance(results, tuple) else [results])

        for name, function in entries.items():
            self.monkeypatch.setattr(bindings, name, functools.partial(answer, name, function))
        runtime = importlib.import_module(f"tilewright.runtime.{self.target.device}")
        for name, cached in list(vars(runtime).items()):
            if hasattr(cached, "cache_clear"):  # so that nothing of the fake outlives the test
                self.monkeypatch.setattr(runtime, name, functools.cache(cached.__wrapped__))

    def _shared(self):
        """Each with its names in CUDA and in HIP."""
        return {
            ("cuMemAlloc", "hipMalloc"): self.allocate,
            ("cuMemFree", "hipFree"): self.free,
            ("cuMemHostAlloc", "hipHostMalloc"): self.allocate,
            ("cuMemHostGetDevicePointer", "hipHostGetDevicePointer"): lambda host, _: host,
            ("cuMemFreeHost", "hipHostFree"): self.free,
            ("cuMemcpyHtoDAsync", "hipMemcpyHtoDAsync"): self.upload,
            ("cuMemcpyDtoHAsync", "hipMemcpyDtoHAsync"): self.download,
            ("cuMemcpyDtoDAsync", "hipMemcpyDtoDAsync"): self.copy,
            ("cuStreamCreate", "hipStreamCreateWithFlags"): self.new,
            ("cuStreamSynchronize", "hipStreamSynchronize"): self.wait,
            ("cuStreamDestroy", "hipStreamDestroy"): self.destroy,
            ("cuStreamIsCapturing", "hipStreamIsCapturing"): lambda stream: int(stream) in self.captures,
            ("cuStreamBeginCapture", "hipStreamBeginCapture"): lambda stream, _: self.captures.update({stream: []}),
            ("cuStreamEndCapture", "hipStreamEndCapture"): lambda stream: self.new(self.captures.pop(stream)),
            ("cuGraphInstantiate", "hipGraphInstantiateWithFlags"): lambda graph, _: self.new([*self.objects[graph]]),
            ("cuGraphLaunch", "hipGraphLaunch"): self._launch_graph,
            ("cuGraphDestroy", "hipGraphDestroy"): self.destroy,
            ("cuGraphExecDestroy", "hipGraphExecDestroy"): self.destroy,
            ("cuModuleLoadData", "hipModuleLoadData"): lambda code: self.new(self.kernels[code.decode().strip("\0")]),
            ("cuModuleGetFunction", "hipModuleGetFunction"): lambda module, _: module,
            ("cuModuleUnload", "hipModuleUnload"): self.destroy,
        }

    def _launch_graph(self, instance, stream):
        for work in self.objects[instance]:
            self.queue(stream, work)

    def _as_cuda(self):
        from cuda.bindings import driver

        def extents(x):
            return (x.gridDimX, x.gridDimY, x.gridDimZ), (x.blockDimX, x.blockDimY, x.blockDimZ)

        def launch(config, function, arguments, _):
            assert config.sharedMemBytes >= self.objects[function].staged_bytes
            self.queue(config.hStream, self.kernel_run(function, *extents(config), arguments))

        def rebind(instance, node, x):
            self.rebind(instance, node, x.func, *extents(x), x.kernelParams)

        attributes = {"MAJOR": 8, "MINOR": 0, "COUNT": 4}
        ignored = "cuInit", "cuCtxPushCurrent", "cuCtxPopCurrent", "cuFuncSetAttribute"
        constant = "cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuThreadExchangeStreamCaptureMode", "cuFuncGetAttribute"
        entries = {
            **{names[0]: function for names, function in self._shared().items()},
            **dict.fromkeys(ignored, lambda *_: None),
            **dict.fromkeys(constant, lambda *_: 1),
            "cuDeviceGetName": lambda *_: b"A100\0",
            "cuDeviceGetAttribute": lambda x, _: attributes.get(x.name.rpartition("_")[2], 164 << 10),
            "cuLaunchKernelEx": launch,
            "cuStreamGetCaptureInfo": lambda stream: (1, 0, None, [self.last_node(stream)], None, 1),
            "cuGraphExecKernelNodeSetParams": rebind,
        }
        self._install(driver, entries)

    def _as_hip(self):
        hip = pytest.importorskip("rocm.bindings.hip")

        def launch(function, *arguments):
            *extents, _, stream, pointers, _ = arguments
            self.queue(stream, self.kernel_run(function, extents[:3], extents[3:], pointers))

        def capture_info(stream, dependencies):
            self._dependencies = ctypes.c_size_t(self.last_node(stream))
            ctypes.c_size_t.from_address(dependencies).value = ctypes.addressof(self._dependencies)

        def rebind(instance, node, x):
            self.rebind(instance, node, x.func, *((y.x, y.y, y.z) for y in (x.gridDim, x.blockDim)), x.kernelParams)

        entries = {
            **{names[1]: function for names, function in self._shared().items()},
            "hipGetDeviceProperties": lambda _: types.SimpleNamespace(
                gcnArchName=f"{self.target.name}:sramecc+:xnack-"
            ),
            "hipGetDevice": lambda: 0,
            "hipSetDevice": lambda _: None,
            "hipModuleLaunchKernel": launch,
            "hipStreamGetCaptureInfo_v2": capture_info,
            "hipGraphExecKernelNodeSetParams": rebind,
        }
        self._install(hip, entries)
