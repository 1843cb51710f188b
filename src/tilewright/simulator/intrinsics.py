"""The intrinsics of one subgroup, and the asynchronous work that it has started."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.buffers import TensorMap
from tilewright.dtypes import Array, DType
from tilewright.indexing.expression import Index
from tilewright.indexing.layout import element_of
from tilewright.simulator import hopper, lane_matrices
from tilewright.simulator.cluster import Barrier, Waits
from tilewright.simulator.memory import SimulationError
from tilewright.simulator.subgroup import Subgroup
from tilewright.targets.records import DotInstruction
from tilewright.thread.ir import Address, Intrinsic, Value

# They change speed or register allocation. Kernels run one after another here, so dependent launch is among them.
_WITHOUT_EFFECT = {
    "hold_order",
    "set_registers",
    "start_dependents",
    "await_dependencies",
    "prefetch_line",
    "prefetch_map",
    "barrier_init_fence",
}
_WARPS_IN_A_GROUP, _ROWS_OF_A_WARP = 4, 16


class Intrinsics:
    """Each method is the intrinsic of its name. It gets the operands, and the attributes by keyword."""

    def __init__(self, subgroup: Subgroup) -> None:
        self.subgroup, self.cluster, self.clock, self.memory = (
            subgroup,
            subgroup.cluster,
            subgroup.clock,
            subgroup.memory,
        )
        self._stores: list[Callable[[], None]] = []
        # The committed groups, and last the open one. Each product has the registers that it holds.
        self._products: list[list[tuple[Callable[[], None], tuple[Value, ...]]]] = [[]]
        self._has_fenced = False
        self._copies: list[list[tuple[Array, Array]]] = [[]]  # in groups likewise, each with its addresses and values

    def run(self) -> Waits:
        yield from self.subgroup.run(self._call)
        if self._stores or any(self._products) or any(self._copies):
            raise SimulationError("a subgroup ends while asynchronous work still uses its staged memory")

    def _call(self, intrinsic: Intrinsic) -> Waits | None:
        if intrinsic.name in _WITHOUT_EFFECT:
            return None
        results: dict[str, Any] = {"results": intrinsic.results} if intrinsic.results else {}
        waits: Waits | None = getattr(self, intrinsic.name)(*intrinsic.operands, **intrinsic.attributes, **results)
        return waits

    def _require_lanes(self, count: int, name: str) -> None:
        if self.subgroup.active.sum() != count:
            raise SimulationError(f"{name} is run by {self.subgroup.active.sum()} lanes, not {count}")

    def _address(self, address: Address) -> int:
        return (
            self.subgroup.kernel.staged[address.buffer]
            + self.subgroup.uniform(address.offset) * address.buffer.dtype.bytes
        )

    def _barrier(self, address: Address, rank: int | None = None) -> Barrier:
        return self.cluster.barrier(self.subgroup.rank if rank is None else rank, self._address(address), self.clock)

    def subgroup_barrier(self) -> None:
        self._require_lanes(self.subgroup.lanes, "a subgroup barrier")

    def workgroup_barrier(self) -> Waits:
        self.subgroup_barrier()
        return self.cluster.workgroup_barriers[self.subgroup.rank].meet(self.clock, "the workgroup's barrier")

    def cluster_barrier(self, order: str) -> Waits:
        self.subgroup_barrier()
        return self.cluster.cluster_barrier.meet(self.clock, "the cluster's barrier")

    def elect(self, results: tuple[Value]) -> None:
        self.subgroup_barrier()
        self.subgroup.write(results[0], np.arange(self.subgroup.lanes)[:, None] == 0)

    def shuffle_xor(self, value: Value, mask: int, results: tuple[Value]) -> None:
        self.subgroup_barrier()
        lanes = np.arange(self.subgroup.lanes) ^ mask
        self.subgroup.write(results[0], self.subgroup.full(self.subgroup.read(value), value.width)[lanes])

    def barrier_init(self, address: Address, count: int) -> None:
        self.cluster.create_barrier(self.subgroup.rank, self._address(address), count, self.clock)

    def barrier_arrive(self, address: Address) -> None:
        self._barrier(address).arrive(self.clock, int(self.subgroup.active.sum()))

    def barrier_arrive_remote(self, address: Address, ranks: Index) -> None:
        for rank in self.subgroup.per_lane(ranks):
            self._barrier(address, rank).arrive(self.clock, 1)

    def barrier_expect(self, address: Address, bytes: int) -> None:  # noqa: A002
        self._require_lanes(1, "barrier_expect")
        barrier = self._barrier(address)
        barrier.arrive(self.clock, 1)
        barrier.expected_bytes += bytes

    def barrier_wait(self, address: Address, parity: Index) -> Waits:
        barrier, awaited = self._barrier(address), self.subgroup.uniform(parity)
        yield f"barrier {self.subgroup.uniform(address.offset)}", lambda: barrier.has_passed(awaited)
        self.clock.acquire(barrier.completed)

    def prefetch(self, start: Address, count: Index) -> None:
        elements = self.subgroup.uniform(count) // start.buffer.dtype.bytes
        self.subgroup.buffers[start.buffer].read(self.subgroup.uniform(start.offset) + np.arange(elements))

    def _whole(self, value: Value, width: int) -> Array:
        return np.ascontiguousarray(self.subgroup.full(self.subgroup.read(value), width))

    def as_words(self, value: Value, results: tuple[Value]) -> None:
        self.subgroup.write(results[0], self._whole(value, value.width).view(np.uint32))

    def interleave(self, *values: Value, results: tuple[Value, Value]) -> None:
        mixed = np.stack([self._whole(value, results[0].width) for value in values], -1).reshape(2, 1, -1)
        for result, half in zip(results, mixed, strict=True):
            self.subgroup.write(result, half)

    def dot(self, *words: Value, results: tuple[Value], instruction: DotInstruction) -> None:
        (sums,) = results
        left, right = (
            self._whole(word, sums.width).view(dtype.numpy).astype(sums.dtype.numpy).reshape(1, sums.width, -1)
            for word, dtype in zip(words, instruction.operand_types, strict=True)
        )
        with np.errstate(all="ignore"):
            self.subgroup.write(sums, self.subgroup.read(sums) + (left * right).sum(-1))

    def async_fence(self) -> None:
        self.memory.fence(self.clock)

    def _box(self, tensor_map: TensorMap, staged: Address, operands: tuple[Index, ...]) -> tuple[Any, Any, Any]:
        self._require_lanes(1, "a bulk copy")
        offsets, inside = hopper.box_elements(
            tensor_map, self.subgroup.uniform, list(map(self.subgroup.uniform, operands))
        )
        return offsets[inside], inside, hopper.box_addresses(tensor_map, self._address(staged), inside.size)

    def bulk_load(
        self, tensor_map: TensorMap, destination: Address, completes: Address, *operands: Index, multicast: int
    ) -> None:
        offsets, inside, addresses = self._box(tensor_map, destination, operands)
        values = np.zeros(inside.size, tensor_map.buffer.dtype.numpy)
        values[inside] = self.subgroup.buffers[tensor_map.buffer].read(offsets)
        ranks = [rank for rank in range(len(self.cluster.memories)) if multicast >> rank & 1] or [self.subgroup.rank]
        for rank in ranks:
            barrier, memory = self._barrier(completes, rank), self.cluster.memories[rank]
            barrier.settle()
            memory.claim(addresses, values.itemsize, self.clock, barrier.agent, barrier.phase + 1)
            barrier.copies.append((values.nbytes, functools.partial(memory.deposit, addresses, values)))

    def bulk_store(self, tensor_map: TensorMap, source: Address, *operands: Index) -> None:
        offsets, inside, addresses = self._box(tensor_map, source, operands)
        dtype = tensor_map.buffer.dtype
        self.memory.begin_read(addresses, dtype.bytes, self.clock)

        def complete() -> None:
            values = self.memory.end_read(addresses, dtype, self.clock)
            self.subgroup.buffers[tensor_map.buffer].write(offsets, values[inside], self.subgroup.identity)

        self._stores.append(complete)

    def bulk_store_wait(self, pending: int) -> None:
        while len(self._stores) > pending:
            self._stores.pop(0)()

    def _vectors(self, address: Address, width: int) -> Array:
        """For each active lane, the places of an aligned vector."""
        return self.subgroup.access(address.buffer, address.offset + element_of(width), (), width)[1].reshape(-1, width)

    def async_copy(self, destination: Address, source: Address, is_inside: Value, size: int) -> None:
        subgroup, dtype = self.subgroup, source.buffer.dtype
        addresses = self._vectors(destination, size // dtype.bytes)
        is_read = subgroup.full(subgroup.read(is_inside), 1)[subgroup.active]
        starts = np.array(subgroup.per_lane(source.offset))[is_read]
        if np.any(starts * dtype.bytes % size):
            raise SimulationError(f"a copy from {source.buffer.name} is not aligned")
        values = np.zeros(addresses.shape, dtype.numpy)
        values[is_read] = subgroup.buffers[source.buffer].read(starts[:, None] + np.arange(values.shape[1]))
        self.memory.begin_write(addresses, dtype.bytes, self.clock)
        self._copies[-1].append((addresses, values))

    def linear_copy(self, destination: Address, source: Address, is_inside: Value, size: int) -> None:
        first = self.subgroup.kernel.lane * (size // source.buffer.dtype.bytes) + self.subgroup.uniform(
            destination.offset
        )
        self.async_copy(destination._replace(offset=first), source, is_inside, size)

    def async_commit(self) -> None:
        self._copies.append([])

    def async_wait(self, pending: int) -> None:
        while len(self._copies) > pending + 1:
            for addresses, values in self._copies.pop(0):
                self.memory.end_write(addresses, values, self.clock)

    def load_blocks(self, rows: Address, transposed: bool, results: tuple[Value, ...]) -> None:
        self._require_lanes(self.subgroup.lanes, "load_blocks")
        values = self.memory.read(self._vectors(rows, 8), rows.buffer.dtype, self.clock)
        for result, register in zip(results, lane_matrices.block_registers(values, transposed), strict=True):
            self.subgroup.write(result, register)

    def lane_mma(self, *operands: Value, instruction: str, dtype: DType, results: tuple[Value, ...]) -> None:
        subgroup = self.subgroup
        self._require_lanes(subgroup.lanes, "mma")
        registers = np.hstack([subgroup.full(subgroup.read(x), x.width) for x in operands]).astype(np.float32)
        with np.errstate(all="ignore"):
            product = lane_matrices.multiply(instruction, registers)
            for value, part in zip(results, np.hsplit(product, len(results)), strict=True):
                subgroup.values[value] = subgroup.values[value] + part

    def mma_fence(self, results: tuple[Value, ...] = ()) -> None:
        self._has_fenced = True

    def mma(self, *low_words: Index, **attributes: Any) -> None:
        self._multiply((), low_words, **attributes)

    def mma_from_registers(self, *operands: Any, **attributes: Any) -> None:
        self._multiply(operands[:-1], operands[-1:], **attributes)

    def _multiply(
        self,
        held: tuple[Value, ...],
        low_words: tuple[Index, ...],
        high_words: tuple[int, ...],
        transposed: tuple[bool, ...],
        columns: int,
        dtype: DType,
        accumulates: bool,
        results: tuple[Value, ...],
    ) -> None:
        subgroup = self.subgroup
        self._require_lanes(subgroup.lanes, "mma")
        if not self._has_fenced:
            raise SimulationError("race: the matrix unit takes accumulators without a fence")
        rows = subgroup.number % _WARPS_IN_A_GROUP * _ROWS_OF_A_WARP + np.arange(_ROWS_OF_A_WARP)
        sides = (rows, np.arange(columns))[bool(held) :]
        addresses = [
            hopper.operand_addresses(high << 32 | subgroup.uniform(low), free, flag)
            for low, high, free, flag in zip(low_words, high_words, sides, transposed, strict=True)
        ]
        for operand in addresses:
            self.memory.begin_read(operand, dtype.bytes, self.clock)
        registers = [subgroup.full(subgroup.read(value), value.width) for value in held]
        subgroup.in_flight.update((*results, *held))

        def complete() -> None:
            operands = [hopper.left_operand(registers)] if held else []
            operands += (self.memory.end_read(operand, dtype, self.clock) for operand in addresses)
            with np.errstate(all="ignore"):
                product = hopper.accumulator_elements(operands[0].astype(np.float32) @ operands[1].astype(np.float32).T)
                for value, part in zip(results, np.hsplit(product, len(results)), strict=True):
                    subgroup.values[value] = subgroup.values[value] + part if accumulates else part

        self._products[-1].append((complete, (*results, *held)))

    def mma_commit(self) -> None:
        self._products.append([])

    def mma_wait(self, pending: int, results: tuple[Value, ...] = ()) -> None:
        while len(self._products) > pending + 1:
            for complete, _ in self._products.pop(0):
                complete()
        self.subgroup.in_flight = {value for group in self._products for _, values in group for value in values}
        self._has_fenced = self._has_fenced and any(self._products)
