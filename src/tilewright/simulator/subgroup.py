"""Runs Thread IR for the lanes of one subgroup. Every value is an array of lanes by elements, or broadcasts to one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from tilewright.arithmetic import calculate
from tilewright.buffers import Buffer, Space
from tilewright.dtypes import Array
from tilewright.graph.ir import REPLACE
from tilewright.indexing.expression import Index, Symbol
from tilewright.indexing.layout import element_of
from tilewright.indexing.maps import Bounds
from tilewright.simulator.cluster import Cluster, Waits
from tilewright.simulator.memory import Clock, GlobalBuffer, Place, SimulationError
from tilewright.thread import ir
from tilewright.thread.ir import Kernel, Value


class _Symbols(dict[Symbol, Any]):
    def __missing__(self, symbol: Symbol) -> Array:
        assert symbol is element_of(symbol.extent.offset), symbol
        return np.arange(symbol.extent.offset)


class Subgroup:
    def __init__(
        self,
        kernel: Kernel,
        buffers: Mapping[Buffer, GlobalBuffer],
        sizes: Mapping[Symbol, int],
        places: dict[Hashable, Place],
        cluster: Cluster,
        workgroup: int,
        number: int,
    ) -> None:
        """`places` are those of staged loads, which a launch's steps and workgroups mostly repeat."""
        self._places = places
        self.kernel, self.buffers, self.cluster, self.number = kernel, buffers, cluster, number
        self.lanes, subgroups = kernel.lane.extent.offset, kernel.subgroup.extent.offset
        self.rank, self.identity = workgroup % kernel.cluster, workgroup * subgroups + number
        self.memory = cluster.memories[self.rank]
        self.clock = Clock(self.rank * subgroups + number, cluster.agents)
        builtins = {
            kernel.workgroup: workgroup,
            kernel.subgroup: number,
            kernel.lane: np.arange(self.lanes)[:, None],
            ir.STAGED_BASE: 0,
            ir.IS_INDEPENDENT: 0,
            ir.AHEAD_SHARE: 0,
        }
        self.symbols = _Symbols({**sizes, **builtins})
        self.values: dict[Value, Array] = {}
        self.in_flight: set[Value] = set()  # accumulators that the matrix unit has not handed back
        self.active = self._all = np.ones((self.lanes, 1), bool)

    def run(self, intrinsic: Callable[[ir.Intrinsic], Waits | None]) -> Waits:
        self._intrinsic = intrinsic
        yield from self._block(self.kernel.body)
        self.cluster.running[self.rank] -= 1

    def per_lane(self, index: Index) -> list[int]:
        """For the active lanes."""
        values: list[int] = np.broadcast_to(index.evaluate(self.symbols), self.active.shape)[self.active].tolist()
        return values

    def uniform(self, index: Index) -> int:
        first, *others = set(self.per_lane(index))
        if others:
            raise SimulationError(f"{index} must be the same in all lanes")
        return first

    def read(self, value: Value) -> Array:
        if value in self.in_flight:
            raise SimulationError("race: an accumulator is used while the matrix unit still has it")
        return self.values[value]

    def write(self, value: Value, array: Any) -> None:
        array = np.asarray(array, value.dtype.numpy)
        if value.mutable and value in self.values:
            earlier = self.read(value)
            array = array if self.active is self._all else np.where(self.active, array, earlier)
        self.values[value] = array

    def full(self, array: Any, width: int) -> Array:
        return np.broadcast_to(array, (self.lanes, width))

    def _holds(self, bounds: Bounds) -> Any:
        return functools.reduce(np.logical_and, (bound.evaluate(self.symbols) for bound in bounds), np.True_)

    def _block(self, block: ir.Block) -> Waits:
        for operation in block:
            match operation:
                case ir.Compute(result, "move", operands):
                    self.write(result, self.read(operands[0]))
                case ir.Compute(result, "join", operands):
                    self.write(
                        result, np.hstack([self.full(self.read(operand), operand.width) for operand in operands])
                    )
                case ir.Compute(result, name, operands):
                    self.write(result, calculate(name, result.dtype, *map(self.read, operands)))
                case ir.Constant(result, bits):
                    self.write(result, np.frombuffer(bits, result.dtype.numpy))
                case ir.IndexOf(result, index):
                    self.write(result, index.evaluate(self.symbols))
                case ir.Test(result, bounds):
                    self.write(result, self._holds(bounds))
                case ir.Extract(result, vector, start):
                    self.write(result, self.full(self.read(vector), vector.width)[:, start : start + result.width])
                case ir.Load(_, buffer, _, ()) if buffer.space is Space.STAGED and self.active is self._all:
                    self._load_staged(operation)
                case ir.Load():
                    self._load(operation)
                case ir.Store():
                    self._store(operation)
                case ir.Let(symbol, value):
                    self.symbols[symbol] = (
                        self.read(value).astype(np.int64) if isinstance(value, Value) else value.evaluate(self.symbols)
                    )
                case ir.For():
                    for counter in range(*map(self.uniform, (operation.start, operation.stop, operation.step))):
                        self.symbols[operation.variable] = counter
                        yield from self._block(operation.body)
                case ir.If():
                    yield from self._if(operation)
                case ir.Intrinsic():
                    yield from self._intrinsic(operation) or ()

    def _if(self, branch: ir.If) -> Waits:
        outer, condition = self.active, self.read(branch.condition)
        for block, taken in (branch.body, outer & condition), (branch.otherwise, outer & ~condition):
            if block and taken.any():
                self.active = outer if taken.all() else taken
                yield from self._block(block)
        self.active = outer

    def access(self, buffer: Buffer, offset: Index, bounds: Bounds, width: int) -> tuple[Array, Array]:
        """Which elements are touched, and their offsets: in bytes for staged memory."""
        mask, offsets = (
            self.full(self.active & self._holds(bounds), width),
            self.full(offset.evaluate(self.symbols), width),
        )
        if (
            self.lanes > 1
            and width > 1
            and np.any(mask & (offsets != offsets[:, :1] // width * width + np.arange(width)))
        ):
            raise SimulationError(f"a vector access to {buffer.name} is not contiguous and aligned")
        offsets = offsets[mask]
        if buffer.space is Space.GLOBAL:
            return mask, offsets
        if offsets.size and not 0 <= offsets.min() <= offsets.max() < buffer.size.offset:
            raise SimulationError(f"out-of-bounds access to {buffer.name}")
        return mask, self.kernel.staged[buffer] + offsets * buffer.dtype.bytes

    def _load_staged(self, load: ir.Load) -> None:
        """Most of the time goes here, so where all lanes read without a mask, their addresses are worked out once."""
        buffer, width = load.buffer, load.result.width
        values = (self.symbols.get(x) for x in load.offset.symbols if x is not self.kernel.lane)
        key = id(load), *(x.tobytes() if isinstance(x, np.ndarray) else x for x in values)
        if not (place := self._places.get(key)):
            addresses = self.access(buffer, load.offset, (), width)[1].reshape(self.lanes, width)
            place = self._places[key] = self.memory.locate(addresses, buffer.dtype)
        self.write(load.result, self.memory.read_at(place, buffer.dtype, self.clock))

    def _load(self, load: ir.Load) -> None:
        buffer = load.buffer
        mask, offsets = self.access(buffer, load.offset, load.bounds, load.result.width)
        result = np.zeros(mask.shape, buffer.dtype.numpy)
        is_global = buffer.space is Space.GLOBAL
        result[mask] = (
            self.buffers[buffer].read(offsets) if is_global else self.memory.read(offsets, buffer.dtype, self.clock)
        )
        self.write(load.result, result)

    def _store(self, store: ir.Store) -> None:
        mask, offsets = self.access(store.buffer, store.offset, store.bounds, store.value.width)
        values = self.full(self.read(store.value), store.value.width)[mask]
        if store.buffer.space is Space.STAGED:
            self.memory.write(offsets, values, self.clock)
        elif store.combiner and store.combiner != REPLACE:
            self.buffers[store.buffer].update(offsets, values, store.combiner)
        else:
            may_collide = store.combiner or store.buffer is ir.STATUS
            self.buffers[store.buffer].write(offsets, values, None if may_collide else self.identity)
