"""Simulated memory, with bounds checks and a race detector.

An *agent* is a subgroup, or the copies that complete one barrier. Each subgroup has a vector clock: the latest time of
every agent that it is known to come after. Staged memory remembers who last wrote and read each pair of bytes, and an
access that does not come after a conflicting one is a race.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tilewright.arithmetic import OPERATIONS
from tilewright.dtypes import Array, DType
from tilewright.errors import Error

POISON = 0xFF  # NaN in every float type
_CELL_BYTES = 2
_NEVER = 2**62


class SimulationError(Error):
    """A kernel did something whose result the hardware does not define."""


class GlobalBuffer:
    def __init__(self, name: str, array: Array, dtype: DType, size: int) -> None:
        self.name = name
        self.data = array.reshape(-1).view(np.uint8)[: size * dtype.bytes].view(dtype.numpy)
        self._writers: Array | None = None

    def _check(self, verb: str, offsets: Array) -> None:
        if offsets.size and (offsets.min() < 0 or offsets.max() >= self.data.size):
            stray = offsets[(offsets < 0) | (offsets >= self.data.size)][0]
            raise SimulationError(f"out-of-bounds {verb}: element {stray} of {self.name}, which has {self.data.size}")

    def read(self, offsets: Array) -> Array:
        self._check("load", offsets)
        return self.data[offsets]

    def write(self, offsets: Array, values: Array, writer: int | None) -> None:
        """`writer` is None where any of several writers may win."""
        self._check("store", offsets)
        if writer is not None:
            if self._writers is None:
                self._writers = np.full(self.data.size, -1, np.int32)
            if np.any((self._writers[offsets] >= 0) & (self._writers[offsets] != writer)):
                raise SimulationError(f"race: two subgroups store to one element of {self.name}")
            self._writers[offsets] = writer
        self.data[offsets] = values

    def update(self, offsets: Array, values: Array, combiner: str) -> None:
        self._check("update", offsets)
        with np.errstate(all="ignore"):
            OPERATIONS[combiner].at(self.data, offsets, values)  # type: ignore[attr-defined]


class Clock:
    def __init__(self, agent: int, agents: int) -> None:
        self.agent, self.times = agent, np.zeros(agents, np.int64)
        self.times[agent] = 1

    def publish(self) -> Array:
        """What others come after once they have synchronised with us."""
        snapshot = self.times.copy()
        self.times[self.agent] += 1
        return snapshot

    def acquire(self, snapshot: Array) -> None:
        np.maximum(self.times, snapshot, out=self.times)


class Place(NamedTuple):
    cells: Array
    elements: Array


class StagedMemory:
    """One workgroup's. Addresses are in bytes."""

    def __init__(self, size: int, subgroups: int) -> None:
        self.bytes = np.full(-(-size // 8) * 8, POISON, np.uint8)
        cells = self.bytes.size // _CELL_BYTES
        self._writer, self._written_at = np.zeros(cells, np.int32), np.zeros(cells, np.int64)
        self._is_unfenced = np.zeros(cells, bool)
        self._read_at = np.zeros((subgroups, cells), np.int32)
        self._pending_reads = np.zeros(cells, np.int32)

    def _cells(self, addresses: Array, size: int) -> Array:
        if addresses.size and (addresses.min() < 0 or addresses.max() + size > self.bytes.size):
            raise SimulationError(f"out-of-bounds access to staged memory, which has {self.bytes.size} bytes")
        return np.ravel(addresses.reshape(-1, 1) // _CELL_BYTES + np.arange(max(1, size // _CELL_BYTES)))

    def _after_writes(self, cells: Array, clock: Clock, verb: str) -> None:
        if np.count_nonzero(self._written_at.take(cells) > clock.times.take(self._writer.take(cells))):
            raise SimulationError(f"race: staged memory is {verb} with no barrier after its last write")

    def locate(self, addresses: Array, dtype: DType) -> Place:
        return Place(self._cells(addresses, dtype.bytes), addresses // dtype.bytes)

    def read_at(self, place: Place, dtype: DType, clock: Clock) -> Array:
        self._after_writes(place.cells, clock, "read")
        self._read_at[clock.agent].put(place.cells, clock.times[clock.agent])
        return self.bytes.view(dtype.numpy).take(place.elements)

    def read(self, addresses: Array, dtype: DType, clock: Clock) -> Array:
        return self.read_at(self.locate(addresses, dtype), dtype, clock)

    def claim(self, addresses: Array, size: int, clock: Clock, agent: int, time: int) -> None:
        """Begin a write that `clock`'s owner starts, and that counts as done by `agent` at `time`."""
        cells = self._cells(addresses, size)
        self._after_writes(cells, clock, "written")
        if self._pending_reads[cells].any() or np.any(
            self._read_at[:, cells] > clock.times[: len(self._read_at), None]
        ):
            raise SimulationError("race: staged memory is written with no barrier after its last read")
        self._writer[cells], self._written_at[cells], self._is_unfenced[cells] = agent, time, agent == clock.agent

    def deposit(self, addresses: Array, values: Array) -> None:
        self.bytes.view(values.dtype)[addresses // values.itemsize] = values

    def write(self, addresses: Array, values: Array, clock: Clock) -> None:
        self.claim(addresses, values.itemsize, clock, clock.agent, clock.times[clock.agent])
        self.deposit(addresses, values)

    def begin_write(self, addresses: Array, size: int, clock: Clock) -> None:
        """Nothing comes after this write until `end_write`."""
        self.claim(addresses, size, clock, clock.agent, _NEVER)

    def end_write(self, addresses: Array, values: Array, clock: Clock) -> None:
        self._written_at[self._cells(addresses, values.itemsize)] = clock.times[clock.agent]
        self.deposit(addresses, values)

    def fence(self, clock: Clock) -> None:
        """Make a subgroup's stores visible to the copy engine and the matrix unit."""
        self._is_unfenced[self._writer == clock.agent] = False

    def begin_read(self, addresses: Array, size: int, clock: Clock) -> None:
        """An asynchronous unit may read these at any time until `end_read`."""
        cells = self._cells(addresses, size)
        self._after_writes(cells, clock, "read")
        if self._is_unfenced[cells].any():
            raise SimulationError("race: an asynchronous unit reads what lanes stored without a proxy fence")
        self._pending_reads[cells] += 1

    def end_read(self, addresses: Array, dtype: DType, clock: Clock) -> Array:
        self._pending_reads[self._cells(addresses, dtype.bytes)] -= 1
        return self.read(addresses, dtype, clock)
