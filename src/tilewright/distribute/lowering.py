"""Lowers Tile IR to Thread IR, statement by statement."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable

from tilewright.buffers import Buffer
from tilewright.config.staged import STAGING_ALIGNMENT
from tilewright.distribute.combining import emit_combine, emit_fold
from tilewright.distribute.functions import expand_functions
from tilewright.distribute.matrix import emit_mma
from tilewright.distribute.products import Products
from tilewright.distribute.stores import emit_staged_store, emit_store
from tilewright.distribute.synchronization import Synchronizer, needs_one_lane
from tilewright.distribute.vectors import Evaluator, Lane
from tilewright.indexing.expression import ONE, ZERO, Index, as_index, variable
from tilewright.indexing.maps import Bound
from tilewright.targets import Target
from tilewright.thread import ir as thread
from tilewright.thread.builder import Builder
from tilewright.thread.ir import STATUS, Address, Kernel
from tilewright.tile import ir as tile
from tilewright.tile.ir import Role, Workgroup

NARROW_INDEX_LIMIT = 2**31 - 2**24  # leaves room for the overhang of a last tile


def index_reach(workgroup: Workgroup) -> list[Index]:
    """What must stay below the limit for 32-bit indices to be right."""
    return [*(buffer.size for buffer in workgroup.parameters), *workgroup.extents]


def distribute(workgroup: Workgroup, target: Target) -> Kernel:
    return _Distributor(workgroup, target).kernel()


class _Distributor:
    def __init__(self, workgroup: Workgroup, target: Target) -> None:
        self.workgroup, self.target, self.builder = workgroup, target, Builder()
        self.subgroup = variable("subgroup", sum(role.subgroups for role in workgroup.roles))
        self.lane_number = variable("lane", target.lanes)
        self.synchronizer = Synchronizer(self.builder, workgroup, self.lane_number, target.lanes)
        self.placement: dict[Buffer, int] = {}
        self.staged_bytes = 0
        for buffer in (*workgroup.staged, self.synchronizer.barriers):
            self._place(buffer)
        self.lane = Lane(self.builder, target, ZERO, ZERO)
        self.in_one_lane: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        self.products = Products(self.lane)
        self.ring: tile.Ring | None = None

    def _place(self, buffer: Buffer) -> None:
        if buffer not in self.placement and buffer.size is not ZERO:
            self.placement[buffer] = -(-self.staged_bytes // STAGING_ALIGNMENT) * STAGING_ALIGNMENT
            self.staged_bytes = self.placement[buffer] + buffer.size.offset * buffer.dtype.bytes

    def kernel(self) -> Kernel:
        builder, workgroup = self.builder, self.workgroup
        statements = [statement for role in workgroup.roles for statement in tile.statements(role.body)]
        if not self.target.is_cpu:
            # Everything before the wait overlaps the kernel before this one.
            copies = (x.box if isinstance(x, tile.StagedStore) else x for x in statements)
            if maps := dict.fromkeys(x.tensor_map for x in copies if isinstance(x, tile.BulkLoad | tile.Box)):
                with builder.in_one_lane(Bound(self.subgroup - 1, ONE)):
                    for tensor_map in maps:
                        builder.call("prefetch_map", tensor_map)
            self.synchronizer.set_up(self.subgroup)
            # The launch plan takes two writers of a buffer to be independent, but an update is not.
            updates = any(isinstance(x, tile.Store) and x.combiner for x in statements)
            with builder.when(Bound(ZERO if updates else thread.IS_INDEPENDENT, ONE)):
                builder.call("await_dependencies")
            builder.call("start_dependents")  # only now, as the next kernel may not wait at all
        self._roles(workgroup.roles, 0)
        self.synchronizer.finish()
        if not self.target.is_cpu:  # whoever waits for this kernel has then waited for all before it
            with builder.when(Bound(workgroup.number, ONE)):
                builder.call("await_dependencies")

        body = tuple(builder.block)
        reports = any(isinstance(x, thread.Store) and x.buffer is STATUS for x in thread.operations(body))
        is_wide = self.target.is_cpu or any(
            as_index(NARROW_INDEX_LIMIT).is_below(x + 1) for x in index_reach(workgroup)
        )
        return Kernel(
            (*workgroup.parameters, *[STATUS] * reports),
            self.placement,
            self.staged_bytes,
            workgroup.number,
            self.subgroup,
            self.lane_number,
            workgroup.cluster,
            workgroup.occupancy,
            body,
            64 if is_wide else 32,
        )

    def _roles(self, roles: tuple[Role, ...], first: int) -> None:
        """One chain of if and else, as registers can be shared out only between such branches."""
        role, others = roles[0], roles[1:]
        if not others:
            self._role(role, first)
            return
        condition = self.builder.test(Bound(self.subgroup, as_index(first + role.subgroups)))
        with self.builder.nested() as body:
            self._role(role, first)
        with self.builder.nested() as otherwise:
            self._roles(others, first + role.subgroups)
        self.builder.add(thread.If(condition, tuple(body), tuple(otherwise)))

    def _role(self, role: Role, first: int) -> None:
        builder = self.builder
        if role.registers:
            most = max(other.registers or 0 for other in self.workgroup.roles)
            builder.call("set_registers", count=role.registers, increase=role.registers == most)
        member = variable("member", role.subgroups)
        builder.add(thread.Let(member, self.subgroup - first))
        self.lane = Lane(builder, self.target, member % role.subgroups, self.lane_number % self.target.lanes)
        self.products = Products(self.lane)
        in_one_lane = functools.partial(builder.in_one_lane, Bound(member, ONE))
        self.in_one_lane = contextlib.nullcontext if needs_one_lane(role) else in_one_lane
        with in_one_lane() if needs_one_lane(role) else contextlib.nullcontext():
            self._block(role.body)
        self.products.await_all()
        if any(isinstance(statement, tile.StagedStore) and statement.box for statement in tile.statements(role.body)):
            with builder.in_one_lane():  # staged memory must outlive the copies that read it
                builder.call("bulk_store_wait", pending=0)

    def _block(self, block: tile.Block, runs_on: bool = False) -> None:
        shared = Evaluator(self.lane)
        for statement in block:
            if not isinstance(statement, tile.Assign):
                shared = Evaluator(self.lane)
            self.products.await_for(statement)
            match statement:
                case tile.Loop():
                    self._loop(statement)
                case tile.Let():
                    self.builder.add(thread.Let(statement.variable, statement.value))
                case tile.Fill():
                    self.ring = statement.ring
                    with self.synchronizer.fill(statement, self.in_one_lane):
                        self._block(statement.body)
                case tile.Drain():
                    with self.synchronizer.drain(statement, self.products):
                        self._block(statement.body, statement.runs_on)
                case tile.When():
                    with self.builder.when(*statement.bounds):
                        self._block(statement.body)
                case tile.Fold():
                    emit_fold(self.lane, statement)
                case tile.Assign():
                    self._assign(statement, shared)
                case tile.Combine():
                    emit_combine(self.lane, statement, self.subgroup.extent, self._place)
                case tile.Mma():
                    emit_mma(self.lane, statement, self.placement)
                    if not runs_on:
                        self.products.commit(statement)
                case tile.Store():
                    emit_store(self.lane, statement)
                case tile.BulkLoad():
                    self._bulk_load(statement)
                case tile.StagedStore():
                    emit_staged_store(self.lane, statement)

    def _loop(self, loop: tile.Loop) -> None:
        with self.builder.loop(loop.variable, loop.start, loop.stop, loop.step, loop.unroll):
            self._block(loop.body)
            self.products.await_all()
        products = (statement for statement in tile.statements(loop.body) if isinstance(statement, tile.Mma))
        self.synchronizer.end_loop(loop, [value for mma in products for value in self.lane.registers(mma.accumulator)])

    def _assign(self, assign: tile.Assign, evaluate: Evaluator) -> None:
        """Consecutive assignments share their loads."""
        value = expand_functions(assign.value)
        for register, point in zip(
            self.lane.registers(assign.fragment), self.lane.points(assign.fragment.layout), strict=True
        ):
            self.builder.move(register, evaluate(value, point))
        evaluate.forget(assign.fragment)

    def _bulk_load(self, load: tile.BulkLoad) -> None:
        assert self.ring
        operands = load.tensor_map, Address(load.buffer, load.offset), self.synchronizer.full(self.ring, self.ring.slot)
        mask = (1 << self.workgroup.cluster) - 1 if load.multicast else 0
        with self.in_one_lane():
            self.builder.call("bulk_load", *operands, *load.coordinates, *load.window_offsets, multicast=mask)
