"""The one contraction generator. Every matrix product and convolution, on every target, is

    for each tile of the results:
        for each step of the depth:
            fill a slot with a tile of each operand
            drain the slot into the accumulators
        store the epilogue of the accumulators

They differ in how a slot is filled (`staging`) and in what drains it. A GPU keeps the accumulators in registers. With
a copy engine it gives the filling to subgroups of its own; without, all work in lockstep, and fill a few steps ahead of
what they drain. A CPU has registers for one subgroup tile only, so it takes those in turn and parks their sums in
scratch.
"""

from __future__ import annotations

import dataclasses
import itertools

from tilewright.buffers import Buffer, Space
from tilewright.config.contraction import FMA_UNROLL, ContractionSchedule
from tilewright.config.panels import panel_stride, plain_access, tap_depth
from tilewright.config.registers import plan_registers
from tilewright.dispatch.ir import buffer_of, read
from tilewright.dtypes import DType
from tilewright.graph import scalar
from tilewright.graph.scalar import Scalar
from tilewright.indexing.expression import ONE, ZERO, Index, as_index, ceil_divide, maximum, minimum, variable
from tilewright.indexing.layout import Layout, Level, PanelLayout
from tilewright.indexing.maps import Bound
from tilewright.tile import grid
from tilewright.tile.epilogue import Placement
from tilewright.tile.ir import (
    Assign,
    Block,
    Drain,
    Fill,
    Fragment,
    Let,
    Loop,
    Mma,
    Ring,
    Role,
    When,
    Workgroup,
)
from tilewright.tile.multiply_add import multiply_add
from tilewright.tile.roles import producer_and_consumers
from tilewright.tile.staging import Stage, Transfer
from tilewright.tile.turns import Ahead, Turns

_ZERO = scalar.literal(0, DType.FLOAT32)
_NEAR_BYTES = 4096


def tile_contraction(schedule: ContractionSchedule) -> Workgroup:
    return _Generator(schedule).workgroup()


class _Generator:
    def __init__(self, schedule: ContractionSchedule) -> None:
        self.schedule, self.config, self.target = schedule, schedule.config, schedule.target
        self.rows, self.columns, self.depth = schedule.runs
        self.staged: list[Buffer] = []
        height, width = self.config.workgroup
        self.row_tile = variable(
            "row_tile", ceil_divide(self.rows.extent, height * self.config.cluster) * self.config.cluster
        )
        self.column_tile = variable("column_tile", ceil_divide(self.columns.extent, width))
        steps = ceil_divide(self.depth.extent, self.config.reduction * schedule.taps_per_halo)
        split = schedule.dispatch.split
        # A CPU takes one step of no depth where there is nothing to sum.
        may_overrun = self.target.is_cpu and not (split.extent if split else ONE).is_below(steps + 1)
        self.step = variable("step", steps + may_overrun)
        self.tap = variable("tap", schedule.taps_per_halo)
        self.corner = self.row_tile * height, self.column_tile * width
        self.first_step, self.last_step = grid.share_of(steps, split)

        row_groups = self.row_tile.extent // self.config.cluster
        self.place = variable("place", row_groups * self.column_tile.extent)
        self.tile_loops = [*([split] if split else []), *schedule.contraction.batch, self.place]
        limit = self.target.units * self.config.occupancy if self.target.copy_engine else self.target.most_workgroups
        self.number = grid.workgroup_number(self.tile_loops, limit, self.config.cluster)
        self.ring = Ring("operands", self.config.stages, self.config.stages - 1 if self.target.works_in_lockstep else 0)
        # Steps past the last are filled too, with zeros, so that the loop has no branch.
        reach = self.step.extent + self.ring.lead * (split.extent if split else ONE)
        self.filled_step = variable("filled_step", reach) if self.ring.lead else self.step
        self.left_ring = Ring("halo", self.config.halo_stages) if self.config.halo_stages else self.ring

    def workgroup(self) -> Workgroup:
        cluster = self.config.cluster
        row_group, column_tile = grid.in_bands(self.place, self.row_tile.extent // cluster, self.column_tile.extent)
        if self.target.is_cpu:  # a thread keeps its rows in cache, and goes through the weights in their order
            row_group, column_tile = self.place // self.column_tile.extent, self.place % self.column_tile.extent
        body: Block = (
            Let(self.row_tile, row_group * cluster + self.number % cluster),
            Let(self.column_tile, column_tile),
            *(self._in_turn() if self.target.is_cpu else self._side_by_side()),
        )
        body = grid.over_tiles(self.tile_loops, self.number, body, cluster)
        roles: tuple[Role, ...] = (Role("all", self.schedule.accumulator.count(Level.SUBGROUP), body),)
        if self.target.copy_engine:
            roles = producer_and_consumers(body, self.schedule.consumer_subgroups, plan_registers(self.schedule))
        extents = tuple(run.extent for run in self.schedule.runs)
        return Workgroup(
            self.schedule.dispatch.parameters,
            self.number,
            roles,
            tuple(self.staged),
            cluster,
            self.config.occupancy,
            extents,
        )

    def _operands(self) -> list[Stage]:
        depth = (self.filled_step * self.tap.extent + self.tap % self.tap.extent) * self.config.reduction
        parts = ("left_tile", "right_tile"), self.schedule.operands, self.corner, (self.left_ring, self.ring)
        stages = [
            Stage(name, x, (corner, depth), ring, self.target) for name, x, corner, ring in zip(*parts, strict=True)
        ]
        self.staged += (stage.buffer for stage in stages)
        return stages

    @staticmethod
    def _drain(ring: Ring, body: Block) -> Drain:
        return Drain(ring, body, runs_on=isinstance(body[0], Mma))

    def _reduction_loop(self, fill: Block, drain: Block) -> Loop:
        return self._over_steps((Fill(self.left_ring, fill), self._drain(self.left_ring, drain)))

    def _over_steps(self, body: Block) -> Loop:
        split = self.schedule.dispatch.split
        if split and not self.target.is_cpu:  # shares that advance together find each other's halos and pages in cache
            return Loop(self.step, self.step.extent, body, split, split.extent)
        return Loop(self.step, self.last_step, body, self.first_step)

    def _products(self, left: Stage, rights: dict[Fragment, Stage], first: int, depth: int) -> Block:
        """For a stretch of a step's depth. Fused multiply-adds take all of it."""
        if not self.schedule.matrix:
            return tuple(
                multiply_add(sums, left.read, x.read, as_index(depth), FMA_UNROLL) for sums, x in rights.items()
            )
        height, width = self.config.workgroup
        view = left.view((height, depth), first)
        return tuple(Mma(sums, view, x.view((width, depth), first), depth) for sums, x in rights.items())

    def _by_roles(self, left: Stage, rights: dict[Fragment, Stage]) -> Block:
        cluster, drain = self.config.cluster, self._products(left, rights, 0, self.config.reduction)
        fill_right = tuple(copy for x in rights.values() for copy in x.fill(self.number % cluster, cluster))
        if self.left_ring is self.ring:
            return (self._reduction_loop((*left.fill(), *fill_right), drain),)
        taps = Loop(self.tap, self.tap.extent, (Fill(self.ring, fill_right), self._drain(self.ring, drain)))
        return (self._reduction_loop(left.fill(), (taps,)),)

    def _in_lockstep(self, left: Stage, rights: dict[Fragment, Stage]) -> Block:
        """Copies go between the products, so that the matrix unit works while they are issued."""
        fetches, copies, deposits = Transfer.of([left, *rights.values()], self.schedule.consumer_subgroups)
        ring, matrix, step = self.ring, self.schedule.matrix, self.config.reduction
        depth = matrix.depth if matrix else step
        products = [self._products(left, rights, first, depth) for first in range(0, step, depth)]
        # Fused multiply-adds are one long loop, so there the copies start first.
        parts = [products, [(copy,) for copy in copies]] if matrix else [[copies], products]
        work = (x for pair in itertools.zip_longest(*parts, fillvalue=()) for part in pair for x in part)
        steps = self._over_steps((Drain(ring, (Fill(ring, (*fetches, *work, *deposits)),)),))
        ahead, early = Let(self.filled_step, self.step + ring.lead * steps.step), variable("early", ring.lead)
        head = Let(self.filled_step, steps.start + early * steps.step), Fill(ring, (*copies, *fetches, *deposits))
        return Loop(early, early.extent, head), dataclasses.replace(steps, body=(ahead, *steps.body))

    def _side_by_side(self) -> Block:
        left, right = self._operands()
        accumulator = Fragment("accumulator", DType.FLOAT32, self.schedule.accumulator)
        known: dict[Scalar, Scalar] = {self.schedule.contraction.node: accumulator}
        rights = {accumulator: right}
        for (node, _), operand in zip(self.schedule.contraction.twins, self.schedule.twin_operands, strict=True):
            twin = Stage(f"twin_tile{len(known)}", operand, right.corner, self.ring, self.target)
            known[node] = sums = Fragment(f"accumulator{len(known)}", DType.FLOAT32, accumulator.layout)
            rights[sums] = twin
            self.staged.append(twin.buffer)
        zeroing = [Assign(sums, _ZERO) for sums in rights]
        products = (self._in_lockstep if self.ring.lead else self._by_roles)(left, rights)

        (row, column), fills = accumulator.layout.coordinates, []
        for ring, staged, corner, at in (
            (Ring("vectors", self.config.vector_stages), self.schedule.epilogue_vectors, ZERO, ZERO),
            (Ring("epilogue", self.config.epilogue_stages), self.schedule.epilogue_tiles, self.corner[0], row),
        ):
            stages = [
                Stage(f"{ring.name}{n}", x, (corner, self.corner[1]), ring, self.target) for n, x in enumerate(staged)
            ]
            self.staged += (stage.buffer for stage in stages)
            known |= {stage.staged.value: stage.read(at, column) for stage in stages}
            fills += [Fill(ring, tuple(copy for stage in stages for copy in stage.fill()))] if stages else []
        epilogue = self._epilogue(accumulator.layout, (ZERO, ZERO), known)
        for fill in fills:
            epilogue = (Drain(fill.ring, epilogue),)
        return (*zeroing, *products, *fills, *epilogue)

    def _in_turn(self) -> Block:
        """Each register tile has its epilogue right after its last step, while it is in the nearest cache."""
        schedule, config, (left, right) = self.schedule, self.config, self._operands()
        (rows, depth), columns = left.valid, right.valid[0]
        turns = Turns(config.subgroup, config.thread[1], config.workgroup, (rows, columns), self.rows.extent)
        # After a single step nothing is left to park, so all register tiles may use the same scratch.
        is_single = self.step.extent is ONE
        parked = PanelLayout(*(config.subgroup if is_single else config.workgroup), config.subgroup[1])
        sums = Buffer("sums", schedule.contraction.node.dtype, as_index(parked.size), Space.STAGED)
        self.staged.append(sums)

        def place(row: Index, column: Index) -> Index:
            return parked.offset(row - turns.corner[0] * is_single, column - turns.corner[1] * is_single)

        is_later = Bound(self.step - self.first_step - 1, self.step.extent)
        readers, ahead = (left.read, right.read), self._next_panel(right, turns)
        products = turns.multiply(sums, place, readers, depth, (is_later,), schedule.dot, ahead, tap_depth(left.staged))

        layout, row = turns.layout(1), variable("result_row", config.subgroup[0])
        start = turns.corner[0] + row, turns.corner[1]
        total = read(sums, place(start[0], start[1] + layout.coordinates[1]))
        stores = Loop(row, turns.rows, self._epilogue(layout, start, {schedule.contraction.node: total}))
        stop = maximum(self.last_step, self.first_step + 1)  # an empty sum has results too
        epilogue = When((Bound(stop - 1 - self.step, ONE),), (stores,))
        body = *left.fill(), *right.fill(), turns.each(*products, epilogue)
        return (Loop(self.step, stop, body, self.first_step),)

    def _next_panel(self, right: Stage, turns: Turns) -> Ahead | None:
        """The one beside this, or the first of the next step, or what lies after the tile."""
        access = plain_access(scalar.without_casts(right.read_in_place(turns.corner[1], ZERO)))
        if not access or (stride := access[1] * self.config.subgroup[1]) is not panel_stride(right.staged):
            return None
        ends_step = minimum(maximum(turns.panel + 2 - turns.counts[1], 0), 1)
        goes_back = ends_step * minimum(self.step.extent - 1 - self.step, 1)
        panel_size, below = self.depth.extent * stride, right.valid[1] * stride
        jump = panel_size + ends_step * (below - panel_size) - goes_back * turns.panel * panel_size
        # A lone block reads each line once, so it looks only a little ahead.
        near = _NEAR_BYTES // access[0].dtype.bytes
        jump = near + minimum(turns.counts[0] - 1, 1) * (jump - near)
        return buffer_of(access[0]), access[0].map.indices[0] + jump, stride

    def _epilogue(self, layout: Layout, start: tuple[Index, Index], known: dict[Scalar, Scalar]) -> Block:
        """Store the results of one layout's worth of the tile, from `start`. `known` has what is on chip already."""
        row, column = (
            corner + first + at % at.extent
            for corner, first, at in zip(self.corner, start, layout.coordinates, strict=True)
        )
        placement = Placement((self.rows, self.columns), (row, column), known, is_gpu=not self.target.is_cpu)
        results = zip(self.schedule.dispatch.results, self.schedule.result_pieces, strict=True)
        slots = self.config.store_stages * self.schedule.consumer_subgroups
        return tuple(placement.store(layout, result, piece, slots, self.staged) for result, piece in results)
