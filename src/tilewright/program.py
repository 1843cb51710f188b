"""A compiled program: kernels, their workgroup-count functions, and the plan that launches them.

The plan names memory by position in one table: the inputs, the outputs, the constants, the workspace slots, and last
the status word. Every size in it is an `Index` over the sizes that the inputs' shapes give.
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tilewright.buffers import TensorMap
from tilewright.dtypes import Array, DType
from tilewright.errors import Error
from tilewright.indexing.expression import Index, Symbol
from tilewright.indexing.maps import Shape

# A program that draws random numbers has this last input, which callers do not see: the call's number, and entropy.
CALL_SEED = "@seed"


@dataclass(frozen=True)
class Signature:
    """The name, type and shape of an input or output. A dynamic size is symbolic."""

    name: str
    dtype: DType
    shape: Shape
    # What callers see instead of `dtype`: "complex", whose two parts are the last axis here, or a type of ml_dtypes
    # that is stored as uint8. A "sequence" output counts the outputs that follow as its elements; -1 is None.
    outer_type: str = ""

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype if self.outer_type in ('', 'complex') else self.outer_type}{list(self.shape)}"


@dataclass(frozen=True, eq=False)
class Kernel:
    """It takes its tensor maps, then its buffers, then its sizes, and on a GPU the three words of its `Overlap`."""

    name: str
    code: Any  # an object file, PTX, or Thread IR for the simulator
    workgroup_count: Index
    threads: int
    cluster: int
    staged_bytes: int
    tensor_maps: tuple[tuple[int, TensorMap], ...]  # each with the position of its buffer
    sizes: tuple[Symbol, ...]
    awaits_dependencies: bool  # only then may it be started while the kernel before it runs


@dataclass(frozen=True)
class Launch:
    name: str
    kernel: Kernel
    arguments: tuple[int, ...]
    written: frozenset[int]  # it only reads the other arguments
    conditions: tuple[Index, ...]  # it runs if all are nonnegative
    streamed: tuple[tuple[int, Index], ...]  # the arguments that it goes through, as against looks up, and their bytes


@dataclass(frozen=True, eq=False)
class Program:
    target: str
    inputs: tuple[Signature, ...]
    outputs: tuple[Signature, ...]
    constants: tuple[Array, ...]
    slot_bytes: tuple[Index, ...]
    launches: tuple[Launch, ...]
    assumptions: tuple[Index, ...]  # the program is right only for sizes that make all of these nonnegative
    faults: dict[int, str]  # what each value of the status word means
    host_code: tuple[bytes, ...] = ()  # on a CPU, the plan and the thread pool as object files

    @cached_property
    def sizes(self) -> tuple[Symbol, ...]:
        return tuple(dict.fromkeys(extent for x in self.inputs for extent in x.shape if isinstance(extent, Symbol)))

    @property
    def segments(self) -> tuple[Program, ...]:
        """Its straight parts. See `plan` for a program that has several."""
        return (self,)

    @cached_property
    def kernels(self) -> tuple[Kernel, ...]:
        return tuple(dict.fromkeys(launch.kernel for segment in self.segments for launch in segment.launches))

    @property
    def all_constants(self) -> list[Array]:
        return [constant for segment in self.segments for constant in segment.constants]

    def raise_fault(self, status: int) -> None:
        if status:
            raise Error(self.faults.get(status, "an earlier call reported a fault"))

    def with_outer_types(self, types: Mapping[str, str]) -> Program:
        inputs, outputs = (
            tuple(replace(x, outer_type=types.get(x.name, "")) for x in side) for side in (self.inputs, self.outputs)
        )
        return replace(self, inputs=inputs, outputs=outputs)


def fault_code(message: str) -> int:
    """Derived from the message, so that a kernel's code does not depend on the program around it."""
    return zlib.crc32(message.encode()) or 1
