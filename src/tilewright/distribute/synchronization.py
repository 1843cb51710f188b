"""Derives every barrier from the rings and the roles.

Each slot has two barriers. The producer waits for `empty`, writes, and completes `full`; consumers wait for `full`,
read, and arrive at `empty`. Both sides count the slots that they have passed, and the parity of the lap tells a
barrier's current phase from its last. Arrival counts come from the roles, so they cannot disagree with the code. A ring
that goes round only once has no use for `empty`.

With a single subgroup, program order is all the synchronisation that a ring needs. Several in one role work in
lockstep: each drain starts with a barrier, after which its slot is full and the one drained before it is free.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from tilewright.buffers import Buffer, Space
from tilewright.distribute.products import Products
from tilewright.dtypes import DType
from tilewright.indexing.expression import ONE, ZERO, Index, Symbol, as_index, variable
from tilewright.indexing.maps import Bound
from tilewright.thread import ir as thread
from tilewright.thread.builder import Builder
from tilewright.thread.ir import Address, Value
from tilewright.tile import ir as tile
from tilewright.tile.ir import Ring, Role, Workgroup


def _find(role: Role, kind: type[tile.Fill | tile.Drain]) -> list[tile.Fill | tile.Drain]:
    return [statement for statement in tile.statements(role.body) if isinstance(statement, kind)]


def _bulk_loads(fill: tile.Fill | tile.Drain) -> list[tile.BulkLoad]:
    return [statement for statement in fill.body if isinstance(statement, tile.BulkLoad)]


def _has_lane_stores(block: tile.Block) -> bool:
    return any(isinstance(statement, tile.Store) for statement in tile.statements(block))


def _most_drains(block: tile.Block, ring: Ring) -> float:
    total = 0.0
    for statement in block:
        count = _most_drains(statement.body, ring) if isinstance(statement, tile.Nested) else 0
        if count and isinstance(statement, tile.Loop):
            extent, step = statement.variable.extent.constant, statement.step.constant
            count *= -(-extent // step) if extent and step else math.inf
        total += count + (isinstance(statement, tile.Drain) and statement.ring == ring)
    return total


def needs_one_lane(role: Role) -> bool:
    """Whether the role only starts bulk copies."""
    return bool(_find(role, tile.Fill)) and not _has_lane_stores(role.body)


class Synchronizer:
    def __init__(self, builder: Builder, workgroup: Workgroup, lane: Index, lanes: int) -> None:
        self.builder, self.workgroup, self.lane, self.lanes = builder, workgroup, lane, lanes
        self.fills: dict[Ring, list[tuple[Role, tile.Fill | tile.Drain]]] = {}  # one of each role that fills it
        for role in workgroup.roles:
            for ring, fill in {x.ring: x for x in _find(role, tile.Fill)}.items():
                self.fills.setdefault(ring, []).append((role, fill))
        products = (x for role in workgroup.roles for x in tile.statements(role.body) if isinstance(x, tile.Mma))
        self.operands = {x.buffer for mma in products for x in (mma.left, mma.right) if isinstance(x, tile.View)}
        self.drainers = {drain.ring: role for role in workgroup.roles for drain in _find(role, tile.Drain)}
        rings = list(self.fills) if len(workgroup.roles) > 1 else []
        self.first_barrier = {ring: sum(2 * earlier.slots for earlier in rings[:n]) for n, ring in enumerate(rings)}
        self.barriers = Buffer("barriers", DType.UINT64, as_index(sum(2 * ring.slots for ring in rings)), Space.STAGED)
        self.refilled = {ring for ring in rings if _most_drains(self.drainers[ring].body, ring) > ring.slots}
        self.counts: dict[Ring, Value] = {}
        self.unreleased: dict[Ring, Value] = {}

    def full(self, ring: Ring, slot: Index) -> Address:
        return Address(self.barriers, slot + self.first_barrier[ring])

    def _empty(self, ring: Ring, slot: Index) -> Address:
        return self.full(ring, slot + ring.slots)

    def _sharers(self, ring: Ring) -> int:
        """How many workgroups must be done with a slot before it is filled again."""
        is_shared = any(load.multicast for _, fill in self.fills[ring] for load in _bulk_loads(fill))
        return self.workgroup.cluster if is_shared else 1

    def set_up(self, subgroup: Index) -> None:
        if not self.first_barrier:
            return
        with self.builder.in_one_lane(Bound(subgroup, ONE)):
            for ring in self.first_barrier:
                writers = sum(
                    bool(_bulk_loads(fill)) + _has_lane_stores(fill.body) * role.subgroups * self.lanes
                    for role, fill in self.fills[ring]
                )
                readers = self.drainers[ring].subgroups * self._sharers(ring)
                for slot in map(as_index, range(ring.slots)):
                    self.builder.call("barrier_init", self.full(ring, slot), count=writers)
                    if ring in self.refilled:
                        self.builder.call("barrier_init", self._empty(ring, slot), count=readers)
            self.builder.call("barrier_init_fence")
        if self.workgroup.cluster > 1:
            self.builder.call("cluster_barrier", order="relaxed")  # the fence has released all that there is
        else:
            self.builder.call("workgroup_barrier")
        for ring in self.first_barrier:
            self.counts[ring] = self.builder.move(Value(DType.INT32, mutable=True), self.builder.index(ZERO))
            self.unreleased[ring] = self.builder.move(
                Value(DType.INT32, mutable=True), self.builder.index(as_index(ring.slots))
            )

    def finish(self) -> None:
        if self.workgroup.cluster > 1:  # a workgroup must outlive its neighbours' arrivals at its barriers
            self.builder.call("cluster_barrier", order="release")

    def _advance(self, ring: Ring) -> Index:
        """Bind the ring's next slot, and return the parity of the lap that it is on."""
        count = variable(f"{ring.name}_count", ring.slots * (2 if ring in self.refilled else 1))
        self.builder.add(thread.Let(count, self.counts[ring]))
        self.builder.add(thread.Let(ring.slot, count % ring.slots))
        following = (count + 1) % count.extent if ring in self.refilled else count + 1
        self.builder.move(self.counts[ring], self.builder.index(following))
        return count // ring.slots

    @contextlib.contextmanager
    def fill(self, fill: tile.Fill, in_one_lane: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
        ring = fill.ring
        if ring not in self.first_barrier:
            yield
            return
        parity = self._advance(ring)
        if ring in self.refilled:
            # A new barrier counts as having completed the phase before its first, so the first lap does not wait.
            self.builder.call("barrier_wait", self._empty(ring, ring.slot), 1 - parity)
        if loads := _bulk_loads(fill):
            sizes = (_box_bytes(load) * (self.workgroup.cluster if load.multicast else 1) for load in loads)
            with in_one_lane():
                self.builder.call("barrier_expect", self.full(ring, ring.slot), bytes=sum(sizes))
        yield
        if stored := {x.buffer for x in tile.statements(fill.body) if isinstance(x, tile.Store)}:
            if stored & self.operands:
                self.builder.call("async_fence")  # the matrix unit does not see a lane's stores without it
            self.builder.call("barrier_arrive", self.full(ring, ring.slot))

    @contextlib.contextmanager
    def drain(self, drain: tile.Drain, products: Products) -> Iterator[None]:
        ring, earlier = drain.ring, list(products.running)
        if ring not in self.first_barrier:
            yield
            return
        parity = self._advance(ring)
        self.builder.call("barrier_wait", self.full(ring, ring.slot), parity)
        yield
        if drain.runs_on:
            self.builder.call("mma_commit")
        if ring not in self.refilled:
            return
        if drain.runs_on:  # this step's products run on while the last step's slot is handed back
            self.builder.call("mma_wait", pending=1)
            self._release_previous(ring, ring.slot)
        else:
            products.once_done(earlier, functools.partial(self._release_current, ring))

    def _release_current(self, ring: Ring) -> None:
        self.builder.call("subgroup_barrier")
        self._release(ring, ring.slot)

    def end_loop(self, loop: tile.Loop, accumulators: list[Value]) -> None:
        for drain in loop.body:
            if isinstance(drain, tile.Drain) and drain.runs_on:
                self.builder.call("mma_wait", results=accumulators, pending=0)
                if drain.ring in self.refilled:
                    self._release_previous(drain.ring, as_index(drain.ring.slots))

    def _release_previous(self, ring: Ring, current: Index) -> None:
        """One past the last slot stands for none."""
        previous = variable(f"{ring.name}_previous", ring.slots + 1)
        self.builder.add(thread.Let(previous, self.unreleased[ring]))
        self._release(ring, previous, Bound(previous, as_index(ring.slots)))
        self.builder.move(self.unreleased[ring], self.builder.index(current))

    def _release(self, ring: Ring, slot: Index, *conditions: Bound) -> None:
        sharers = self._sharers(ring)
        with self.builder.when(Bound(self.lane, ONE * sharers), *conditions):
            if sharers == 1:
                self.builder.call("barrier_arrive", self._empty(ring, slot))
            else:
                self.builder.call("barrier_arrive_remote", self._empty(ring, slot), self.lane)


class Lockstep(Synchronizer):
    """For one role whose rings have a lead."""

    def set_up(self, subgroup: Index) -> None:
        (role,) = self.workgroup.roles
        self.has_copies = any(isinstance(statement, tile.Copy) for statement in tile.statements(role.body))
        slots = (slot for ring in self.fills for slot in (ring.slot, ring.filled_slot))
        self.next = {x: self.builder.move(Value(DType.INT32, mutable=True), self.builder.index(ZERO)) for x in slots}

    def _take(self, slot: Symbol) -> None:
        self.builder.add(thread.Let(slot, self.next[slot]))
        self.builder.move(self.next[slot], self.builder.index((slot + 1) % slot.extent))

    def _meet(self, pending: int) -> None:
        if self.has_copies:
            self.builder.call("async_wait", pending=pending)
        self.builder.call("workgroup_barrier")

    @contextlib.contextmanager
    def fill(self, fill: tile.Fill, in_one_lane: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
        self._take(fill.ring.filled_slot)
        yield
        if self.has_copies:
            self.builder.call("async_commit")

    @contextlib.contextmanager
    def drain(self, drain: tile.Drain, products: Products) -> Iterator[None]:
        self._take(drain.ring.slot)
        self._meet(drain.ring.lead - 1)
        yield

    def end_loop(self, loop: tile.Loop, accumulators: list[Value]) -> None:
        """What was filled ahead is dropped."""
        for drain in loop.body:
            if isinstance(drain, tile.Drain):
                self._meet(0)
                self.builder.move(self.next[drain.ring.filled_slot], self.next[drain.ring.slot])


def _box_bytes(load: tile.BulkLoad) -> int:
    tensor_map = load.tensor_map
    steps = 1 if tensor_map.corners else math.prod(tensor_map.steps)
    return math.prod(tensor_map.box) // steps * load.buffer.dtype.bytes
