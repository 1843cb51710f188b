"""Times each launch of a program where it stands, with the caches as the launches before it leave them.

A copy of the program gets a tiny kernel after every launch, which appends the device's clock to one more output. So no
runtime knows of profiling, and no Python runs between the launches. On a GPU they no longer overlap.
"""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright import devices
from tilewright.backends.compiler import CompileQueue, Job, compile_job
from tilewright.dtypes import Array, DType
from tilewright.errors import Error
from tilewright.indexing.expression import ONE
from tilewright.linking import with_host_code
from tilewright.plan import PlannedProgram
from tilewright.program import Kernel, Launch, Program, Signature
from tilewright.runtime.binding import Binding
from tilewright.targets import TARGETS, Target

_LEAST_RUNS, _MOST_RUNS, _SECONDS = 5, 200, 1.0
_CPU_CLOCK = """declare i32 @clock_gettime(i32, ptr)
define void @{name}(ptr %arguments, i64 %workgroup, ptr %scratch) {{
%marks = load ptr, ptr %arguments
%time = alloca [2 x i64]
call i32 @clock_gettime(i32 {clock}, ptr %time)
%rest = getelementptr i64, ptr %time, i64 1
%seconds = load i64, ptr %time
%part = load i64, ptr %rest
%whole = mul i64 %seconds, 1000000000
%now = add i64 %whole, %part
"""
_GPU_CLOCK = """declare i64 @llvm.nvvm.read.ptx.sreg.globaltimer()
define ptx_kernel void @{name}(ptr %marks, i64 %independent, ptr %ahead, i64 %share) {{
%now = call i64 @llvm.nvvm.read.ptx.sreg.globaltimer()
"""
_APPEND = """%earlier = {earlier}
%count = add i64 %earlier, 1
store i64 %count, ptr %marks
%place = getelementptr i64, ptr %marks, i64 %count
store i64 %now, ptr %place
ret void
}}"""


def refuse_untimed(device: str) -> None:
    if device == devices.SIMULATOR:
        raise Error("the simulator says nothing about time; run on hardware to measure")
    if device not in ("cpu", "cuda"):
        raise Error(f"single dispatches are timed on the CPU and on CUDA, but not on {device}")


class Profiler:
    def __init__(self, binding: Binding, device: str) -> None:
        refuse_untimed(device)
        if isinstance(program := binding.program, PlannedProgram):
            raise Error("the launches of a model with control flow, or with sizes from data, cannot be timed in place")
        clocked = _with_clocks(program)
        self._binding, self._executable = Binding(clocked, binding.sizes), devices.load(device, clocked)

    def sample(self, inputs: Sequence[Array]) -> Array:
        """The seconds of each of the program's launches in one run."""
        *gaps, idle = np.diff(self._executable.run(self._binding, inputs)[-1][1:]) / 1e9
        seconds: Array = np.maximum(np.array(gaps) - idle, 1e-9)
        return seconds


def launch_seconds(binding: Binding, device: str, inputs: Sequence[Array]) -> list[float | None]:
    """The median for each of the program's launches, or None if it has no work at these sizes."""
    profiler = Profiler(binding, device)
    profiler.sample(inputs)
    samples: list[Array] = []
    deadline = time.perf_counter() + _SECONDS
    while len(samples) < _LEAST_RUNS or (len(samples) < _MOST_RUNS and time.perf_counter() < deadline):
        samples.append(profiler.sample(inputs))
    running = set(map(id, binding.launches))
    medians = zip(binding.program.launches, np.median(samples, axis=0).tolist(), strict=True)
    return [seconds if id(launch) in running else None for launch, seconds in medians]


def _with_clocks(program: Program) -> Program:
    """The last two readings have nothing between them, and so give the cost of one."""
    target, marks = TARGETS[program.target], len(program.inputs) + len(program.outputs)

    def moved(position: int) -> int:
        return position + (position >= marks)

    first, tick = (Launch("clock", _clock(target, x), (marks,), frozenset([marks]), (), ()) for x in (True, False))
    launches = [first]
    for launch in program.launches:
        places: dict[str, Any] = {
            "arguments": tuple(map(moved, launch.arguments)),
            "written": frozenset(map(moved, launch.written)),
            "streamed": tuple((moved(position), size) for position, size in launch.streamed),
        }
        launches += dataclasses.replace(launch, **places), tick
    outputs = *program.outputs, Signature("marks", DType.INT64, (ONE * (len(program.launches) + 3),))
    with contextlib.closing(CompileQueue()) as queue:
        return with_host_code(dataclasses.replace(program, outputs=outputs, launches=(*launches, tick)), target, queue)


@functools.cache
def _clock(target: Target, is_first: bool) -> Kernel:
    """Its argument holds the count of readings, and then each one in nanoseconds."""
    name, earlier = ("first_clock", "add i64 0, 0") if is_first else ("next_clock", "load i64, ptr %marks")
    text = (_CPU_CLOCK if target.is_cpu else _GPU_CLOCK) + _APPEND
    code = compile_job(Job.of(text.format(name=name, earlier=earlier, clock=time.CLOCK_MONOTONIC), target))
    return Kernel(
        name, code, ONE, threads=1, cluster=1, staged_bytes=0, tensor_maps=(), sizes=(), awaits_dependencies=False
    )
