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
import math

from tilewright.buffers import Buffer, Space
from tilewright.config.contraction import FMA_UNROLL, ContractionSchedule
from tilewright.config.registers import plan_registers
from tilewright.dispatch.ir import read
from tilewright.dtypes import DType
from tilewright.graph import scalar
from tilewright.graph.scalar import Scalar
from tilewright.indexing.expression import ONE, ZERO, Index, as_index, ceil_divide, variable
from tilewright.indexing.layout import Layout, Level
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
    Statement,
    Store,
    Workgroup,
)
from tilewright.tile.multiply_add import multiply_add
from tilewright.tile.roles import producer_and_consumers
from tilewright.tile.staging import Stage

_ZERO = scalar.literal(0, DType.FLOAT32)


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
        self.step = variable("step", ceil_divide(self.depth.extent, self.config.reduction * schedule.taps_per_halo))
        self.tap = variable("tap", schedule.taps_per_halo)
        self.corner = self.row_tile * height, self.column_tile * width
        self.first_step, self.last_step = grid.share_of(self.step.extent, schedule.dispatch.split)

        split, row_groups = schedule.dispatch.split, self.row_tile.extent // self.config.cluster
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
        self.staged += (stage.buffer for stage in stages if not self.schedule.is_read_in_place(stage.staged))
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
        transfers = (stage.transfer(self.schedule.consumer_subgroups) for stage in (left, *rights.values()))
        fetches, copies, deposits = (sum(parts, ()) for parts in zip(*transfers, strict=True))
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
        (height, width), (tallest, panel_width) = self.config.workgroup, self.config.subgroup
        sums = Buffer("sums", DType.FLOAT32, as_index(height * width), Space.STAGED)
        self.staged.append(sums)
        stages = self._operands()
        packed = [stage for stage in stages if not self.schedule.is_read_in_place(stage.staged)]
        read_left, read_right = (stage.read if stage in packed else stage.read_in_place for stage in stages)
        row_count, depth = stages[0].valid
        panel = variable("panel", width // panel_width)
        panel_count = ceil_divide(stages[1].valid[0], panel_width)

        def register_tile(rows: int, first_row: Index) -> Block:
            layout = Layout.blocked((rows, panel_width), (1, 1), (1, 1), self.config.thread)
            accumulator, (row, column) = Fragment("accumulator", DType.FLOAT32, layout), layout.coordinates
            parked = (panel * height + first_row + row) * panel_width + column
            earlier = scalar.masked(read(sums, parked), (Bound(self.step - self.first_step - 1, self.step.extent),))
            products = multiply_add(
                accumulator,
                lambda row, k: read_left(first_row + row, k),
                lambda column, k: read_right(panel * panel_width + column, k),
                depth,
                1,
            )
            return Assign(accumulator, earlier), products, Store(layout, sums, parked, (), accumulator)

        # Whole register tiles first, then the rows that are left, in powers of two.
        ladder: list[Statement] = []
        done, left_over = ZERO, row_count
        for rows in (tallest, *(1 << bit for bit in reversed(range((tallest - 1).bit_length())))):
            block = variable("block", height // rows)
            if not _never_has(self.rows.extent, tallest, rows):
                ladder.append(Loop(block, left_over // rows, register_tile(rows, done + block * rows)))
            done, left_over = done + left_over // rows * rows, left_over % rows
        drain = Loop(panel, panel_count, tuple(ladder))

        layout = Layout.blocked((1, panel_width), (1, 1), (1, 1), self.config.thread)
        row = variable("result_row", height)
        total = read(sums, (panel * height + row) * panel_width + layout.coordinates[1])
        total_or_zero = scalar.masked(total, (Bound(ZERO, self.last_step - self.first_step),))
        stores = self._epilogue(layout, (row, panel * panel_width), {self.schedule.contraction.node: total_or_zero})
        fill = tuple(statement for stage in packed for statement in stage.fill())
        return self._reduction_loop(fill, (drain,)), Loop(row, row_count, (Loop(panel, panel_count, stores),))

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


def _never_has(extent: Index, tallest: int, rows: int) -> bool:
    """Whether a static row count is known to leave no register tile of this height."""
    if extent.constant is None:
        return rows < tallest and extent.alignment % math.lcm(tallest, 2 * rows) == 0
    return extent.constant < rows if rows == tallest else not extent.constant % tallest & rows
