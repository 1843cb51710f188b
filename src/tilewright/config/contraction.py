"""What a config means for a contraction: its runs, its accumulators, and how each tile is staged."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from functools import cached_property

from tilewright.config.lowering import LoweringConfig, Pair
from tilewright.config.panels import stage_for_broadcasts, stage_in_panels
from tilewright.config.staged import (
    STAGING_ALIGNMENT,
    Staged,
    minor_axis_of,
    stage_across_depth,
    stage_along_depth,
    stage_by_lanes,
    stage_like_results,
    stage_result_piece,
    stage_vector,
)
from tilewright.config.swizzles import best_shuffle, shuffled
from tilewright.dispatch.ir import Contraction, Dispatch
from tilewright.dtypes import DType
from tilewright.graph import scalar
from tilewright.graph.scalar import Load, Scalar
from tilewright.graph.words import in_words, word_loop
from tilewright.indexing.layout import Layout
from tilewright.indexing.loops import Run
from tilewright.indexing.maps import trip_count
from tilewright.targets import MatrixInstruction, Target
from tilewright.targets.records import DotInstruction

PRODUCER_SUBGROUPS = 4
FMA_LANES = 4, 8
FMA_UNROLL = 8  # one period of the swizzle, so that the addresses within it are constant
BARRIER_BYTES = 1024


@dataclass(frozen=True)
class ContractionSchedule:
    dispatch: Dispatch
    target: Target
    config: LoweringConfig

    @property
    def contraction(self) -> Contraction:
        assert self.dispatch.contraction
        return self.dispatch.contraction

    @cached_property
    def runs(self) -> tuple[Run, Run, Run]:
        """Rows, columns and depth."""
        contraction, padding, patch = self.contraction, self.config.padding, self.config.patch
        rows, columns = Run(contraction.rows, padding[0]), Run(contraction.columns, padding[1])
        if self.dot:
            return (
                rows,
                columns,
                Run((*contraction.depth[:-1], word_loop(contraction.depth[-1], contraction.left.dtype))),
            )
        # Taking all taps of a block of channels in a row finds the image in cache.
        depth = Run(contraction.depth, padding[2], blocked=padding[2] > 1 and not contraction.sums_over_pixels)
        if patch and contraction.sums_over_pixels:
            return rows, Run(columns.loops, padding[1], blocked=True), Run(depth.loops, patch=patch, strip=patch[1])
        if patch:  # the matrix instruction reads rows in evenly spaced groups of eight
            return Run(rows.loops, patch=patch, strip=8 if patch[0] % 8 == 0 else patch[1]), columns, depth
        return rows, columns, depth

    @property
    def taps_per_halo(self) -> int:
        """How many steps of the depth one tile of the left operand serves."""
        halo = self.operands[0].halo
        return trip_count(halo.taps).offset if halo else 1

    @property
    def matrix(self) -> MatrixInstruction | None:
        return self.target.matrix_for(self.contraction.left.dtype)

    @cached_property
    def dot(self) -> DotInstruction | None:
        """With one, the depth is counted in words."""
        return self.target.dot_for(self.contraction.left.dtype, self.contraction.right.dtype)

    @cached_property
    def accumulator(self) -> Layout:
        config = self.config
        if self.matrix:
            return self.matrix.accumulator_layout(config.grid, config.subgroup)
        if self.target.is_cpu:
            return Layout.blocked(config.subgroup, (1, 1), (1, 1), config.thread)
        return Layout.blocked(config.workgroup, config.grid, self.fma_lanes, config.thread)

    @property
    def fma_lanes(self) -> Pair:
        return self.target.lanes // FMA_LANES[1], FMA_LANES[1]

    @property
    def consumer_subgroups(self) -> int:
        return math.prod(self.config.grid) * (self.matrix.subgroups if self.matrix else 1)

    @cached_property
    def operands(self) -> tuple[Staged, Staged]:
        """The left and right tiles, each with its free run first and the depth second."""
        return self._operand(0, self.contraction.left), self._operand(1, self.contraction.right)

    @cached_property
    def twin_operands(self) -> tuple[Staged, ...]:
        return tuple(self._operand(1, right) for _, right in self.contraction.twins)

    def _operand(self, axis: int, value: Scalar) -> Staged:
        runs, tile = (self.runs[axis], self.runs[2]), (self.config.workgroup[axis], self.config.reduction)
        if self.target.is_cpu:
            value = in_words(value, self.contraction.depth[-1]) if self.dot else scalar.cast(value, DType.FLOAT32)
            if axis == 1:
                return stage_in_panels(value, runs, tile, 0, self.config.subgroup[1])
            return stage_for_broadcasts(value, runs, tile)
        minor = minor_axis_of(value, runs)
        if self.target.works_in_lockstep:
            return self._shuffled(axis, stage_by_lanes(value, runs, tile, minor))
        engine, shares = self.target.copy_engine, self.config.cluster if axis == 1 else 1
        if minor == 1:
            return stage_along_depth(engine, value, runs, tile, shares)
        return stage_across_depth(engine, value, runs, tile, shares, self.config.grid[axis])

    def _shuffled(self, side: int, operand: Staged) -> Staged:
        if self.config.shuffles:
            widths = self.config.shuffles[side]
        elif self.matrix:
            widths = best_shuffle(self.target, side, operand.value.dtype, operand.layout, operand.minor_axis)
        else:
            return operand
        return dataclasses.replace(operand, layout=shuffled(operand.layout, widths))

    @cached_property
    def epilogue_loads(self) -> list[Load]:
        return [load for load in scalar.loads(*self.dispatch.values) if load.symbols.isdisjoint(self.contraction.depth)]

    @cached_property
    def epilogue_tiles(self) -> tuple[Staged, ...]:
        """What the epilogue reads a different element of for each result, such as a residual."""
        loads = self.epilogue_loads if self.config.epilogue_stages else ()
        engine, config = self.target.copy_engine, self.config
        tiles = (stage_like_results(engine, x, self.runs[:2], config.workgroup, config.subgroup[1]) for x in loads)
        return tuple(tile for tile in tiles if tile and tile.copy and not tile.has_taps)

    @cached_property
    def epilogue_vectors(self) -> tuple[Staged, ...]:
        rows, columns = self.contraction.rows, self.runs[1]
        loads = (x for x in self.epilogue_loads if self.config.vector_stages and x.symbols.isdisjoint(rows))
        vectors = (stage_vector(self.target.copy_engine, load, columns, self.config.workgroup[1]) for load in loads)
        return tuple(vector for vector in vectors if vector.copy)

    @cached_property
    def result_pieces(self) -> list[Staged | None]:
        """For each result that leaves through staged memory."""
        if not self.config.store_stages or not self.matrix:
            return [None] * len(self.dispatch.results)
        engine, tile = self.target.copy_engine, (self.matrix.rows // self.matrix.subgroups, self.config.subgroup[1])
        return [stage_result_piece(engine, result, self.runs[:2], tile) for result in self.dispatch.results]

    @property
    def store_stage_bytes(self) -> int:
        return sum(piece.bytes for piece in self.result_pieces if piece) * self.consumer_subgroups

    @property
    def stage_bytes(self) -> int:
        return sum(operand.bytes for operand in self.operands[bool(self.config.halo_stages) :] + self.twin_operands)

    @property
    def staging_bytes(self) -> int:
        config = self.config
        if self.target.is_cpu:
            return self.stage_bytes + math.prod(config.workgroup) * DType.FLOAT32.bytes
        operands = self.stage_bytes * config.stages + self.operands[0].bytes * config.halo_stages
        results = self.store_stage_bytes * config.store_stages
        epilogue = sum(tile.bytes for tile in self.epilogue_tiles) * config.epilogue_stages
        epilogue += sum(vector.bytes for vector in self.epilogue_vectors) * config.vector_stages
        return operands + epilogue + results + (0 if self.target.works_in_lockstep else BARRIER_BYTES)

    def is_read_singly(self, operand: Staged) -> bool:
        """A register of the matrix instruction runs along the depth, and only a load of blocks can turn a tile."""
        return self.matrix is not None and not self.matrix.loads_blocks and operand.minor_axis == 0

    @property
    def has_lane_copies(self) -> bool:
        return any(operand.copy is None for operand in self.operands)

    @property
    def staging_limit(self) -> int:
        return staging_limit(self.target, self.config)


def staging_limit(target: Target, config: LoweringConfig) -> int:
    reserved = 0 if target.is_cpu else STAGING_ALIGNMENT  # by the driver, for each workgroup
    return (target.staging_bytes + reserved) // config.occupancy - reserved
