"""What a config means for a chain on a CPU, where each row is a subgroup and the subgroups take turns."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import cached_property

from tilewright.config.chain import ChainSchedule, tiled_rows
from tilewright.config.lowering import LoweringConfig, Pair
from tilewright.config.panels import stage_for_broadcasts, stage_in_panels
from tilewright.config.staged import STAGING_ALIGNMENT, Staged
from tilewright.dispatch.ir import Dispatch
from tilewright.dispatch.packing import register_tile
from tilewright.dtypes import DType
from tilewright.graph import scalar
from tilewright.graph.scalar import Contract, Load
from tilewright.indexing.expression import as_index, round_up
from tilewright.indexing.layout import Layout
from tilewright.indexing.loops import Run
from tilewright.indexing.maps import trip_count
from tilewright.targets import Target

_BLOCKS = 1, 2, 4, 8, 12  # of `_ROWS` rows, in a workgroup
_ROWS = 12
_STEP_VECTORS = 1, 2, 4, 8
_WEIGHT_CYCLES, _ROW_CYCLES = 8, 40  # for a vector of weights, and for a row's statistics in each step


class CpuChainSchedule(ChainSchedule):
    """Products and sums are taken in float32, a register tile at a time, and wait in scratch for the rows' turns."""

    def layout(self, columns: int, vector: int) -> Layout:
        return Layout.blocked((self.teams, columns), (self.teams, 1), (1, 1), (1, self.target.float_vector))

    @cached_property
    def register_tiles(self) -> tuple[Pair, Pair]:
        """Of the products, and of the sums."""
        return _register_tiles(self.dispatch, self.target, self.config.reduction)

    def depth_of(self, product: Contract) -> int:
        return product.loops[0].extent.offset

    @cached_property
    def staying(self) -> dict[Contract, Staged]:
        return {
            x: stage_for_broadcasts(
                scalar.cast(x.left, x.dtype), (self.rows, Run(x.loops)), (self.teams, self.depth_of(x))
            )
            for x in self.chain.products
        }

    @cached_property
    def passing(self) -> dict[Contract, Staged]:
        def stage(node: Contract, run: Run, length: int, minor: int) -> Staged:
            tile, width = (self.config.reduction, length), self.register_tiles[minor][1]
            return stage_in_panels(scalar.cast(node.right, node.dtype), (self.keys, run), tile, minor, width)

        tiles = {x: stage(x, Run(x.loops), self.depth_of(x), 0) for x in self.chain.products}
        return tiles | {x: stage(x, self.columns, self.config.workgroup[1], 1) for x in self.chain.sums}

    @property
    def preloaded(self) -> list[Load]:
        return []

    @property
    def staging_bytes(self) -> int:
        """At most. There is room for every fragment, and for vectors of the widest type."""
        (height, width), step, chain = self.config.workgroup, self.config.reduction, self.chain
        tiles = len(chain.products) * step + len(chain.sums) * (step + width)
        vectors = [height] * (len(self.weights.of_rows) + 4) + [step] * len(self.weights.of_keys)
        parked = height * tiles * DType.FLOAT32.bytes
        parked += sum(length * DType.FLOAT64.bytes + STAGING_ALIGNMENT for length in vectors)
        return parked + sum(x.bytes + STAGING_ALIGNMENT for x in (*self.staying.values(), *self.passing.values()))

    def problem(self) -> str | None:
        config, (products, sums) = self.config, self.register_tiles
        if problem := config.tiling_problem():
            return problem
        width = _width(self.dispatch, sums)
        if config != _config(config.workgroup[0], width, config.reduction, self.target, config.splits):
            return f"each subgroup takes one row of all {width} columns, in whole vectors, and nothing else is chosen"
        if self.teams % (rows := math.lcm(products[0], sums[0])) or config.reduction % products[1]:
            return f"register tiles take rows in {rows}s, and keys in {products[1]}s"
        if self.staging_bytes > self.target.staging_bytes:
            return f"it stages {self.staging_bytes} bytes, and {self.target.name} has {self.target.staging_bytes}"
        return None


def _register_tiles(dispatch: Dispatch, target: Target, step: int) -> tuple[Pair, Pair]:
    assert dispatch.chain
    return register_tile(target, as_index(step)), register_tile(target, trip_count(dispatch.chain.columns))


def _width(dispatch: Dispatch, tile: Pair) -> int:
    assert dispatch.chain
    return round_up(trip_count(dispatch.chain.columns), tile[1]).offset


def _config(height: int, width: int, step: int, target: Target, splits: int = 1) -> LoweringConfig:
    return LoweringConfig((height, width), step, (1, width), (1, target.float_vector), halo_stages=1, splits=splits)


def cpu_chain_candidates(dispatch: Dispatch, target: Target) -> Iterator[ChainSchedule]:
    """The tallest first, as they cost nothing when a dynamic number of rows turns out small."""
    assert dispatch.chain
    rows = trip_count(tiled_rows(dispatch.chain))
    for (fewer, blocks), vectors in itertools.product([*itertools.pairwise((0, *_BLOCKS))][::-1], _STEP_VECTORS):
        products, sums = _register_tiles(dispatch, target, step := vectors * target.float_vector)
        unit = math.lcm(products[0], sums[0], _ROWS)
        schedule = CpuChainSchedule(dispatch, target, _config(blocks * unit, _width(dispatch, sums), step, target))
        if not (fewer and rows.is_below(fewer * unit + 1)) and not schedule.problem():
            yield schedule


def cpu_tile_cycles(schedule: ChainSchedule, rows: float, steps: float) -> float:
    """For a tile with that many rows."""
    config, chain, target = schedule.config, schedule.chain, schedule.target
    depth = sum(map(schedule.depth_of, chain.products)) + len(chain.sums) * config.workgroup[1]
    vectors = config.reduction / target.float_vector
    row = config.reduction * depth / target.products_per_cycle + vectors * _WEIGHT_CYCLES + _ROW_CYCLES
    packing = sum(x.bytes for x in schedule.passing.values()) / target.cache_bytes_per_cycle
    return steps * (rows * row + packing)
