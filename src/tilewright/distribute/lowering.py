"""Lowers Tile IR to Thread IR, statement by statement."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from tilewright.buffers import Buffer, Space
from tilewright.config.staged import STAGING_ALIGNMENT
from tilewright.dispatch.ir import buffer_of
from tilewright.distribute.combining import emit_combine, emit_fold
from tilewright.distribute.functions import expand_functions
from tilewright.distribute.head_start import HeadStart, lane_loads, prefetch, with_early_copies
from tilewright.distribute.lane_matrix import emit_lane_mma
from tilewright.distribute.matrix import emit_mma
from tilewright.distribute.products import Products
from tilewright.distribute.registers import emit_dot, emit_transpose
from tilewright.distribute.stores import emit_copy, emit_staged_store, emit_stores
from tilewright.distribute.synchronization import Lockstep, Synchronizer, needs_one_lane
from tilewright.distribute.vectors import Evaluator, Lane, early_loads
from tilewright.graph.scalar import Load
from tilewright.indexing.expression import ONE, ZERO, Index, as_index, minimum, variable
from tilewright.indexing.layout import Layout, Level
from tilewright.indexing.maps import Bound
from tilewright.targets import Target
from tilewright.thread import ir as thread
from tilewright.thread.builder import Builder
from tilewright.thread.ir import STATUS, Address, Kernel
from tilewright.tile import ir as tile
from tilewright.tile.ir import Role, Workgroup

_LOADS_AHEAD = 24
_SPARE_BYTES = 2 << 10  # of staged memory; so little costs no occupancy
NARROW_INDEX_LIMIT = 2**31 - 2**24  # leaves room for the overhang of a last tile


def index_reach(workgroup: Workgroup) -> list[Index]:
    """What must stay below the limit for 32-bit indices to be right."""
    return [*(buffer.size for buffer in workgroup.parameters), *workgroup.extents]


def distribute(workgroup: Workgroup, target: Target, fixed: Collection[Buffer] = ()) -> Kernel:
    """No kernel of the program writes the `fixed` buffers."""
    workgroup = with_early_copies(workgroup, fixed) if target.has_dependent_launch else workgroup
    return _Distributor(workgroup, target, fixed).kernel()


def _is_global_store(statement: tile.Statement | None, layout: Layout | None = None) -> bool:
    if not isinstance(statement, tile.Store):
        return False
    return statement.buffer.space is Space.GLOBAL and layout in (None, statement.layout)


def _is_straight(statement: tile.Statement) -> bool:
    """Whether it may share values with its neighbours."""
    return isinstance(statement, tile.Assign | tile.Combine | tile.Store)


def _loads_to_issue(statements: Iterable[tile.Statement]) -> Iterator[list[tuple[Load, Layout]]]:
    """For each of them, the loads to issue before it: its own and the next few, so that their latencies overlap."""
    loads: dict[tuple[Load, Layout], None] = {}
    needed = []
    for statement in statements:
        if isinstance(statement, tile.Assign | tile.Store):
            layout = statement.layout if isinstance(statement, tile.Store) else statement.fragment.layout
            if layout.count(Level.REGISTER) == 1:  # a larger tile would need too many more
                loads |= {(load, layout): None for load in early_loads([statement.value]) if not load.lookups}
        needed.append(len(loads) + _LOADS_AHEAD)
    return (list(loads)[start:stop] for start, stop in itertools.pairwise([0, *needed]))


class _Distributor:
    def __init__(self, workgroup: Workgroup, target: Target, fixed: Collection[Buffer]) -> None:
        self.workgroup, self.target, self.fixed, self.builder = workgroup, target, fixed, Builder()
        self.subgroup = variable("subgroup", sum(role.subgroups for role in workgroup.roles))
        self.lane_number = variable("lane", target.lanes)
        self.synchronizer = (Lockstep if target.works_in_lockstep else Synchronizer)(
            self.builder, workgroup, self.lane_number, target.lanes
        )
        self.placement: dict[Buffer, int] = {}
        self.staged_bytes = 0
        for buffer in (*workgroup.staged, self.synchronizer.barriers):
            self._place(buffer)
        self.lane = Lane(self.builder, target, ZERO, ZERO)
        self.in_one_lane: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        self.products = Products(self.lane)
        self.ring: tile.Ring | None = None
        self.loops = 0  # around the current statement

    def _place(self, buffer: Buffer) -> None:
        if buffer not in self.placement and buffer.size is not ZERO:
            self.placement[buffer] = -(-self.staged_bytes // STAGING_ALIGNMENT) * STAGING_ALIGNMENT
            self.staged_bytes = self.placement[buffer] + buffer.size.offset * buffer.dtype.bytes

    def kernel(self) -> Kernel:
        builder, workgroup = self.builder, self.workgroup
        statements = [statement for role in workgroup.roles for statement in tile.statements(role.body)]
        if self.target.has_dependent_launch:
            # Everything before the wait overlaps the kernel before this one.
            copies = (x.box if isinstance(x, tile.StagedStore) else x for x in statements)
            maps = dict.fromkeys(x.tensor_map for x in copies if isinstance(x, tile.BulkLoad | tile.Box))
            loads = (load for role in workgroup.roles for load in lane_loads(role))
            read = dict.fromkeys(buffer_of(x) for x in loads if x.source in self.fixed and not x.lookups)
            with builder.in_one_lane(Bound(self.subgroup - minimum(self.subgroup.extent - 1, 1), ONE)):
                for tensor_map in maps:
                    builder.call("prefetch_map", tensor_map)
                prefetch(builder, workgroup, read, self.target)
        self.synchronizer.set_up(self.subgroup)
        alike = [list(roles) for _, roles in itertools.groupby(workgroup.roles, lambda role: role.registers)]
        self._branches(alike, 0, self._alike_roles)
        self.synchronizer.finish()
        if self.target.has_dependent_launch:  # whoever waits for this kernel has then waited for all before it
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

    def _branches(
        self, parts: Sequence[Sequence[Role]], first: int, emit: Callable[[Sequence[Role], int], None]
    ) -> None:
        """One chain of if and else, as registers can be shared out only between such branches."""
        if not parts[1:]:
            emit(parts[0], first)
            return
        end = first + sum(role.subgroups for role in parts[0])
        condition = self.builder.test(Bound(self.subgroup, as_index(end)))
        with self.builder.nested() as body:
            emit(parts[0], first)
        with self.builder.nested() as otherwise:
            self._branches(parts[1:], end, emit)
        self.builder.add(thread.If(condition, tuple(body), tuple(otherwise)))

    def _alike_roles(self, roles: Sequence[Role], first: int) -> None:
        """Neighbours that want as many registers must ask for them together."""
        if count := roles[0].registers:
            most = max(other.registers or 0 for other in self.workgroup.roles)
            self.builder.call("set_registers", count=count, increase=count == most)
        self._branches([[role] for role in roles], first, lambda part, start: self._role(part[0], start))

    def _role(self, role: Role, first: int) -> None:
        builder = self.builder
        member = variable("member", role.subgroups)
        builder.add(thread.Let(member, self.subgroup - first))
        self.lane = Lane(builder, self.target, member % role.subgroups, self.lane_number % self.target.lanes)
        self.products = Products(self.lane)
        in_one_lane = functools.partial(builder.in_one_lane, Bound(member, ONE))
        is_one_lane = bool(self.target.copy_engine) and needs_one_lane(role)
        self.in_one_lane = contextlib.nullcontext if is_one_lane else in_one_lane
        self.head_start = HeadStart(builder, self.workgroup, role, self.fixed, self.target)
        with in_one_lane() if is_one_lane else contextlib.nullcontext():
            self._block(role.body)
            self.head_start.finish()
        self.products.await_all()
        if any(isinstance(statement, tile.StagedStore) and statement.box for statement in tile.statements(role.body)):
            with builder.in_one_lane():  # staged memory must outlive the copies that read it
                builder.call("bulk_store_wait", pending=0)

    def _block(self, block: tile.Block, runs_on: bool = False) -> None:
        shared = Evaluator(self.lane)
        stores: list[tile.Store] = []
        for position, (statement, following) in enumerate(itertools.zip_longest(block, block[1:])):
            if not _is_straight(statement):
                shared = Evaluator(self.lane)
            elif not self.target.is_cpu:
                if not position or not _is_straight(block[position - 1]):
                    to_issue = _loads_to_issue(itertools.takewhile(_is_straight, block[position:]))
                for load, layout in next(to_issue):
                    shared(load, *self.lane.points(layout))
            self.products.await_for(statement)
            match statement:
                case tile.Loop():
                    self._loop(statement)
                case tile.Let():
                    self.builder.add(thread.Let(statement.variable, statement.value))
                case tile.Fill():
                    self.ring = statement.ring
                    with self.synchronizer.fill(statement, self.in_one_lane):
                        self.head_start.before_copy()
                        self._block(statement.body)
                case tile.Drain():
                    with self.synchronizer.drain(statement, self.products):
                        self.head_start.on_data()
                        self._block(statement.body, statement.runs_on)
                case tile.When():
                    with self.builder.when(*statement.bounds):
                        self._block(statement.body)
                case tile.Fold():
                    emit_fold(self.lane, statement)
                case tile.Assign():
                    self._assign(statement, shared)
                case tile.Combine():
                    may_be_own = not self.loops and self.staged_bytes < _SPARE_BYTES
                    emit_combine(self.lane, statement, self.subgroup.extent, self._place, may_be_own)
                    shared.forget(*statement.fragments, *statement.running)
                    self.head_start.on_data()
                case tile.Mma() if self.target.matrix and self.target.matrix.operands:
                    emit_lane_mma(self.lane, statement)
                case tile.Mma():
                    emit_mma(self.lane, statement, self.placement)
                    if not runs_on:
                        self.products.commit(statement)
                case tile.Dot():
                    emit_dot(self.lane, statement)
                case tile.Transpose():
                    emit_transpose(self.lane, statement)
                case tile.Prefetch():
                    self.builder.call("prefetch_line", Address(statement.buffer, statement.offset))
                case tile.Store():
                    stores.append(statement)
                    if not (_is_global_store(statement) and _is_global_store(following, statement.layout)):
                        emit_stores(shared, stores)
                        stores = []
                    if not _is_global_store(statement):
                        shared.forget(statement.buffer)
                case tile.Publish():
                    self.builder.call("subgroup_barrier")  # its last contents have been read
                    emit_stores(Evaluator(self.lane), [statement.store])
                    self.builder.call("subgroup_barrier")
                case tile.Copy():
                    emit_copy(self.lane, statement.store)
                case tile.BulkLoad():
                    self._bulk_load(statement)
                case tile.StagedStore():
                    emit_staged_store(self.lane, statement)

    def _loop(self, loop: tile.Loop) -> None:
        if isinstance(loop, tile.SubgroupLoop):
            self.lane = Lane(self.builder, self.target, loop.variable, ZERO)
        with self.builder.loop(loop.variable, loop.start, loop.stop, loop.step, loop.unroll):
            self.loops += 1
            self._block(loop.body)
            self.loops -= 1
            self.products.await_all()
        products = (statement for statement in tile.statements(loop.body) if isinstance(statement, tile.Mma))
        self.synchronizer.end_loop(loop, [value for mma in products for value in self.lane.registers(mma.accumulator)])

    def _assign(self, assign: tile.Assign, evaluate: Evaluator) -> None:
        value, points = expand_functions(assign.value, self.target), list(self.lane.points(assign.fragment.layout))
        for register, point in zip(self.lane.registers(assign.fragment), points, strict=True):
            self.builder.move(register, evaluate(value, point))
        evaluate.forget(assign.fragment)

    def _bulk_load(self, load: tile.BulkLoad) -> None:
        assert self.ring
        operands = load.tensor_map, Address(load.buffer, load.offset), self.synchronizer.full(self.ring, self.ring.slot)
        mask = (1 << self.workgroup.cluster) - 1 if load.multicast else 0
        with self.in_one_lane():
            self.builder.call("bulk_load", *operands, *load.coordinates, *load.window_offsets, multicast=mask)
