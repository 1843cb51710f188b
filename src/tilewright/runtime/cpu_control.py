"""Runs a program with control flow on the CPU. The whole plan is one native call."""

import ctypes
import enum
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.plan import PlannedProgram
from tilewright.runtime import arrays
from tilewright.runtime.binding import Binding
from tilewright.runtime.control import BrokenAssumptionError
from tilewright.runtime.cpu import CpuExecutable, link
from tilewright.runtime.pool import on_pool

_free = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(("free", ctypes.CDLL(None)))


class Stop(enum.IntEnum):
    """The first words of a frame. All are zero after a call that ran to its end."""

    FAULT = 0  # the status word
    REQUIREMENT = 1  # the number of the one that failed, from 1
    MISSING_BYTES = 2


class FrameLayout:
    """The 64-bit words of one call: why it stopped; sizes; each value's address and capacity, and the workspace's; and
    for each segment the address of its plan, and then its table."""

    def __init__(self, program: PlannedProgram) -> None:
        self.sizes = {size: word for word, size in enumerate(program.all_sizes, len(Stop))}
        *self.values, self.workspace, end = range(len(Stop) + len(self.sizes), 1 << 62, 2)[: program.value_count + 2]
        lengths = (
            sum(map(len, (x.sizes, x.inputs, x.outputs, x.constants, x.slot_bytes))) + 2 for x in program.segments
        )
        *self.segments, self.length = itertools.accumulate(lengths, initial=end)


class _Frame:
    """It owns the memory that the plan has allocated, which the next call uses again."""

    def __init__(self, words: Array, owned: list[int]) -> None:
        self.words = words
        weakref.finalize(self, lambda: list(map(_free, words[owned].tolist())))


class PlannedCpuExecutable:
    def __init__(self, program: PlannedProgram, segments: Sequence[Any]) -> None:
        self.program, self._layout = program, FrameLayout(program)
        self._control = on_pool(link(program.host_code, "control", "pool_work"), "control")
        self._segments: Sequence[CpuExecutable] = segments
        self._blank = np.zeros(self._layout.length, np.int64)
        for start, segment in zip(self._layout.segments, self._segments, strict=True):
            x = segment.program
            first = start + 1 + len(x.sizes) + len(x.inputs) + len(x.outputs)
            self._blank[start] = segment.plan_address
            self._blank[first : first + len(x.constants)] = segment.constants
        self._frames: list[_Frame] = []  # not in use; concurrent calls each take their own

    def run(self, binding: Binding, inputs: Sequence[Any]) -> list[Any]:
        layout, inputs = self._layout, list(map(arrays.to_host, inputs))
        try:
            frame = self._frames.pop()
        except IndexError:
            frame = _Frame(self._blank.copy(), [*layout.values[len(inputs) :], layout.workspace])
        words = frame.words
        words[: len(Stop) + len(binding.sizes)] = (*[0] * len(Stop), *binding.sizes)
        words[layout.values[: len(inputs)]] = list(map(arrays.address_of, inputs))
        self._control(arrays.address_of(words))
        try:
            return self._outputs(binding, words.tolist())
        finally:
            self._frames.append(frame)

    def _outputs(self, binding: Binding, words: list[int]) -> list[Array]:
        sizes = {size: words[word] for size, word in self._layout.sizes.items()}
        self.program.raise_fault(words[Stop.FAULT])
        if words[Stop.REQUIREMENT]:
            raise BrokenAssumptionError(self.program.requirements[words[Stop.REQUIREMENT] - 1], sizes)
        if words[Stop.MISSING_BYTES]:
            raise Error(f"there is not enough memory for {words[Stop.MISSING_BYTES]} bytes; use smaller inputs")
        outputs = [arrays.empty(tuple(int(n.evaluate(sizes)) for n in x.shape), x.dtype) for x in self.program.outputs]
        for array, value in zip(outputs, self.program.results, strict=True):
            ctypes.memmove(arrays.address_of(array), words[self._layout.values[value]], array.nbytes)
        return outputs
