"""A program at given sizes, and what every device does with one."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Protocol

from tilewright.dtypes import Array
from tilewright.indexing.expression import Index, Symbol
from tilewright.program import Launch, Program
from tilewright.runtime import arrays

SLOT_ALIGNMENT = 256


class Binding:
    def __init__(self, program: Program, sizes: tuple[int, ...]) -> None:
        self.program, self.sizes = program, sizes
        self.values = dict(zip(program.sizes, sizes, strict=True))
        self._known: dict[Index, int] = {}
        self.applies = all(self(assumption) >= 0 for assumption in program.assumptions)

    def __call__(self, index: Index) -> int:
        if index not in self._known:
            self._known[index] = int(index.evaluate(self.values))
        return self._known[index]

    @cached_property
    def suspects(self) -> list[Symbol]:
        """The sizes in the assumptions that are broken."""
        broken = [assumption for assumption in self.program.assumptions if self(assumption) < 0]
        return [size for size in self.program.sizes if any(size in assumption.symbols for assumption in broken)]

    @cached_property
    def output_shapes(self) -> list[tuple[int, ...]]:
        return [tuple(map(self, output.shape)) for output in self.program.outputs]

    @cached_property
    def _allocators(self) -> list[Callable[[], Array]]:
        return [
            arrays.allocator(shape, x.dtype) for shape, x in zip(self.output_shapes, self.program.outputs, strict=True)
        ]

    def empty_outputs(self) -> list[Array]:
        """Uninitialised, in host memory."""
        return list(map(operator.call, self._allocators))

    @cached_property
    def slot_offsets(self) -> list[int]:
        """Where each slot starts in the workspace, and last where the workspace ends."""
        sizes = (-(-self(size) // SLOT_ALIGNMENT) * SLOT_ALIGNMENT for size in self.program.slot_bytes)
        return list(itertools.accumulate(sizes, initial=0))

    @cached_property
    def launches(self) -> list[Launch]:
        """Those that have work at these sizes."""
        chosen = (launch for launch in self.program.launches if all(self(x) >= 0 for x in launch.conditions))
        return [launch for launch in chosen if self(launch.kernel.workgroup_count) > 0]

    def slot_addresses(self, workspace: int) -> list[int]:
        return [workspace + offset for offset in self.slot_offsets[:-1]]


class Executable(Protocol):
    """A program loaded on a device."""

    def run(self, binding: Binding, inputs: Sequence[Any]) -> list[Any]: ...
