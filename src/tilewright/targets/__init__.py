"""Hardware as data. The passes read these records and never ask which chip they describe."""

from tilewright.targets.amd import AMD_GPUS
from tilewright.targets.cpu import AVX2, AVX512, CPUS, NEON
from tilewright.targets.nvidia import NVIDIA_GPUS, SM_90A
from tilewright.targets.records import CopyEngine, MatrixInstruction, Target
from tilewright.targets.vulkan import VULKAN

__all__ = ["AVX2", "AVX512", "NEON", "SM_90A", "TARGETS", "VULKAN", "CopyEngine", "MatrixInstruction", "Target"]

TARGETS = {target.name: target for target in (*CPUS, *NVIDIA_GPUS, *AMD_GPUS, VULKAN)}
