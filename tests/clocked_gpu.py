"""A fake GPU that has a clock. A kernel takes 20 microseconds, over the workgroups that must share a unit."""

import ctypes
import types

import numpy as np
from fake_gpu import FakeGpu

from tilewright.measurement import gpu_timing
from tilewright.targets import TARGETS


class ClockedGpu(FakeGpu):
    def __init__(self, monkeypatch):
        self.nanoseconds, self._is_timing = 0, False
        super().__init__(monkeypatch, TARGETS["sm_80"])
        monkeypatch.setattr(gpu_timing, "_COLD_BYTES", 0)

    def kernel_run(self, function, grid, block, arguments):
        kernel = self.objects[int(function)]
        if hasattr(kernel, "is_first"):
            return self._clock(kernel, ctypes.c_uint64.from_address(ctypes.c_size_t.from_address(int(arguments)).value))
        simulate = super().kernel_run(function, grid, block, arguments)

        def run():
            self.nanoseconds += 20_000 // (kernel.occupancy or 1)
            if not self._is_timing:  # nothing looks at the results of timed runs
                simulate()

        return run

    def _clock(self, kernel, argument):
        marks = self.bytes_from(argument.value).view(np.int64)

        def run():
            self.nanoseconds += 700
            marks[0] = 1 if kernel.is_first else marks[0] + 1
            marks[marks[0]] = self.nanoseconds

        return run

    def _load(self, code):
        if b"%globaltimer" in code:
            return self.new(types.SimpleNamespace(is_first=b"first_clock" in code, staged_bytes=0))
        return self.new(self.kernels[code.decode().strip("\0")])

    def _record(self, event, stream):
        def run():
            self.objects[event], self._is_timing = self.nanoseconds, not self._is_timing

        self.queue(stream, run)
        self._last_stream = stream

    def _shared(self):
        return {names: x for names, x in super()._shared().items() if names[0] != "cuModuleLoadData"} | {
            ("cuModuleLoadData",): self._load,
            ("cuEventCreate",): self.new,
            ("cuEventDestroy",): self.destroy,
            ("cuEventRecord",): self._record,
            ("cuEventSynchronize",): lambda _: self.wait(self._last_stream),
            ("cuEventElapsedTime",): lambda start, end: (self.objects[end] - self.objects[start]) / 1e6,
        }
