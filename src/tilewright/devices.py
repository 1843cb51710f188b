"""Finds out what this machine has, and resolves the names that users give to a target and a device."""

from __future__ import annotations

import dataclasses
import functools
import os
import platform
from typing import TYPE_CHECKING

import llvmlite.binding as llvm

from tilewright.errors import Error
from tilewright.program import Program
from tilewright.runtime.binding import Executable
from tilewright.runtime.cpu import CpuExecutable
from tilewright.runtime.pool import thread_count
from tilewright.simulator.executable import SimulatedExecutable
from tilewright.targets import AVX2, AVX512, NEON, SM_90A, TARGETS, Target

if TYPE_CHECKING:
    from tilewright.runtime.cuda_driver import Device

ALIASES = {"auto": "the best device present", "cpu": "this machine's CPU", "cuda": "the NVIDIA GPU present"}
SIMULATOR = "sim"
_NEEDED_FEATURES = {
    AVX512.name: ("avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512cd"),
    AVX2.name: ("avx2", "fma", "f16c", "bmi2"),
}


@functools.cache
def _host_features() -> llvm.FeatureMap:
    return llvm.get_host_cpu_features()


def _hopper() -> Device:
    from tilewright.runtime.cuda_driver import open_device

    if (device := open_device()).capability != (9, 0):
        raise Error(f"{device.name} is not a Hopper GPU, which {SM_90A.name} needs; use target='cpu'")
    return device


def hardware_problem(target: Target) -> str | None:
    """Why this machine cannot run the target's code."""
    if not target.is_cpu:
        try:
            _hopper()
        except Error as error:
            return str(error)
        return None
    if not target.triple.startswith(platform.machine()):
        return f"this machine is {platform.machine()}"
    missing = [feature for feature in _NEEDED_FEATURES.get(target.name, ()) if not _host_features().get(feature)]
    return f"this CPU lacks {', '.join(missing)}" if missing else None


def _host_cpu() -> Target:
    for target in (AVX512, AVX2, NEON):
        if not hardware_problem(target):
            return dataclasses.replace(target, processor=llvm.get_host_cpu_name(), features=_host_features().flatten())
    raise Error("this CPU has none of AVX-512, AVX2 and NEON")


def resolve(target_name: str | None, device: str | None) -> tuple[Target, str]:
    name = target_name or os.environ.get("TILEWRIGHT_TARGET") or "auto"
    device = device or os.environ.get("TILEWRIGHT_DEVICE") or None
    if name not in TARGETS and name not in ALIASES:
        raise Error(f"there is no target {name!r}; use one of {', '.join([*ALIASES, *TARGETS])}")
    if device not in (None, "cpu", "cuda", SIMULATOR):
        raise Error(f"there is no device {device!r}; use cpu, cuda or {SIMULATOR}")
    if name == "auto":
        name = "cpu" if device == "cpu" or (device is None and hardware_problem(SM_90A)) else "cuda"
    if name == "cuda" and device != SIMULATOR:
        target = dataclasses.replace(SM_90A, units=_hopper().multiprocessors)
    else:
        target = _host_cpu() if name == "cpu" else TARGETS.get(name, SM_90A)
    if target.is_cpu:
        target = dataclasses.replace(target, units=thread_count())
    native = "cpu" if target.is_cpu else "cuda"
    if device not in (None, native, SIMULATOR):
        raise Error(f"target {target.name} does not run on device {device!r}; use {native} or {SIMULATOR}")
    return target, device or native


def load(device: str, program: Program) -> Executable:
    if device == SIMULATOR:
        return SimulatedExecutable(program)
    if problem := hardware_problem(TARGETS[program.target]):
        raise Error(f"cannot run {program.target} code here: {problem}")
    if device == "cpu":
        return CpuExecutable(program)
    from tilewright.runtime.cuda import CudaExecutable

    return CudaExecutable(program)
