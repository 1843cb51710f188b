"""Finds out what this machine has, and resolves the names that users give to a target and a device."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import os
import platform
from typing import TYPE_CHECKING

import llvmlite.binding as llvm

from tilewright.errors import Error
from tilewright.plan import PlannedProgram
from tilewright.program import Program
from tilewright.runtime.binding import Executable
from tilewright.runtime.cpu import CpuExecutable
from tilewright.runtime.cpu_control import PlannedCpuExecutable
from tilewright.runtime.pool import thread_count
from tilewright.targets import AVX2, AVX512, NEON, SM_90A, TARGETS, Target
from tilewright.targets.amd import GFX942
from tilewright.targets.nvidia import NVIDIA_GPUS, card_problem

if TYPE_CHECKING:
    from tilewright.runtime.cuda import Device
    from tilewright.runtime.gpu_driver import Driver

ALIASES = {
    "auto": "the best device present",
    "cpu": "this machine's CPU",
    "cuda": "the NVIDIA GPU present",
    "hip": "the AMD GPU present",
}
SIMULATOR = "sim"
_DEVICES = tuple(dict.fromkeys(target.device for target in TARGETS.values()))
_X86_64_V3 = "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"
_NEEDED_FEATURES = {
    AVX512.name: ("avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512cd", *_X86_64_V3),
    AVX2.name: _X86_64_V3,
}


@functools.cache
def _host_features() -> llvm.FeatureMap:
    return llvm.get_host_cpu_features()


def _card() -> Device:
    from tilewright.runtime.cuda import open_device

    return open_device()


def _amd_card() -> Target:
    from tilewright.runtime.hip import architecture

    if not (target := TARGETS.get(architecture())):
        raise Error(f"no target serves this AMD GPU, a {architecture()}; use target='vulkan' or 'cpu'")
    return target


def _gpu_driver(device: str) -> Driver:
    """Of "cuda" or "hip"."""
    driver: Driver = importlib.import_module(f"tilewright.runtime.{device}").open_driver()
    return driver


def _gpu_problem(target: Target) -> str | None:
    """Raises an error if there is no such device at all."""
    if target.device == "cuda":
        return card_problem(target, _card().capability, _card().shared_bytes)
    if target.device == "hip":
        return None if _amd_card().name == target.name else f"this AMD GPU is a {_amd_card().name}"
    from tilewright.runtime.vulkan_adapter import open_adapter

    open_adapter()
    return None


def hardware_problem(target: Target) -> str | None:
    """Why this machine cannot run the target's code."""
    if not target.is_cpu:
        try:
            return _gpu_problem(target)
        except Error as error:
            return str(error)
    if not target.triple.startswith(platform.machine()):
        return f"this machine is {platform.machine()}"
    # On Arm the name of a processor switches on features that LLVM does not detect.
    if target.name == NEON.name and target.processor not in (NEON.processor, llvm.get_host_cpu_name()):
        return f"this CPU is no {target.processor}"
    needed = *_NEEDED_FEATURES.get(target.name, ()), *(x[1:] for x in target.features.split(",") if x[:1] == "+")
    missing = [feature for feature in dict.fromkeys(needed) if not _host_features().get(feature)]
    return f"this CPU lacks {', '.join(missing)}" if missing else None


def _host_cpu() -> Target:
    for target in (AVX512, AVX2, NEON):
        if not hardware_problem(target):
            return dataclasses.replace(target, processor=llvm.get_host_cpu_name(), features=_host_features().flatten())
    raise Error("this CPU has none of AVX-512, AVX2 and NEON")


def _present_card() -> Target:
    for target in NVIDIA_GPUS:
        if not (problem := _gpu_problem(target)):
            return dataclasses.replace(target, units=_card().multiprocessors)
    raise Error(f"no target serves {_card().name}: {problem}; use target='cpu'")


def with_defaults(target_name: str | None, device: str | None) -> tuple[str, str | None]:
    name = target_name or os.environ.get("TILEWRIGHT_TARGET") or "auto"
    return name, device or os.environ.get("TILEWRIGHT_DEVICE") or None


def resolve(target_name: str | None, device: str | None) -> tuple[Target, str]:
    name, device = with_defaults(target_name, device)
    if name not in TARGETS and name not in ALIASES:
        raise Error(f"there is no target {name!r}; use one of {', '.join([*ALIASES, *TARGETS])}")
    if device not in (None, *_DEVICES, SIMULATOR):
        raise Error(f"there is no device {device!r}; use {', '.join(_DEVICES)} or {SIMULATOR}")
    if name == "auto" and device in _DEVICES:
        name = device
    elif name == "auto":  # never Vulkan, whose adapter may be software, or slower than the CPU beside it
        name = "cpu" if device is None and all(map(hardware_problem, NVIDIA_GPUS)) else "cuda"
    if name == "cuda" and device != SIMULATOR:
        target = _present_card()
    elif name == "hip":
        target = GFX942 if device == SIMULATOR else _amd_card()
    else:
        target = _host_cpu() if name == "cpu" else TARGETS.get(name, SM_90A)
    if target.is_cpu:
        target = dataclasses.replace(target, units=thread_count())
    if (grouping := os.environ.get("TILEWRIGHT_GROUP_LOADS")) in ("0", "1"):
        target = dataclasses.replace(target, groups_loads=grouping == "1")
    elif grouping:
        raise Error(f"TILEWRIGHT_GROUP_LOADS is {grouping!r}; use 0 or 1")
    if device not in (None, target.device, SIMULATOR):
        raise Error(f"target {target.name} does not run on device {device!r}; use {target.device} or {SIMULATOR}")
    return target, device or target.device


def load(device: str, program: Program) -> Executable:
    if device == SIMULATOR:
        from tilewright.simulator.executable import PlannedSimulatedExecutable, SimulatedExecutable

        return (
            PlannedSimulatedExecutable(program) if isinstance(program, PlannedProgram) else SimulatedExecutable(program)
        )
    if problem := hardware_problem(TARGETS[program.target]):
        raise Error(f"cannot run {program.target} code here: {problem}")
    if not isinstance(program, PlannedProgram):
        return _load_straight(device, program)
    segments = [_load_straight(device, segment) for segment in program.segments]
    if device == "cpu":
        return PlannedCpuExecutable(program, segments)
    if device == "vulkan":
        from tilewright.runtime.vulkan import PlannedVulkanExecutable

        return PlannedVulkanExecutable(program, segments)
    from tilewright.runtime.gpu_control import PlannedGpuExecutable

    return PlannedGpuExecutable(_gpu_driver(device), program, segments)


def _load_straight(device: str, program: Program) -> Executable:
    if device == "cpu":
        return CpuExecutable(program)
    if device == "vulkan":
        from tilewright.runtime.vulkan import VulkanExecutable

        return VulkanExecutable(program)
    from tilewright.runtime.gpu import GpuExecutable

    return GpuExecutable(_gpu_driver(device), program)
