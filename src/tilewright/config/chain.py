"""What a config means for a chain, and which config to use.

`workgroup` is the rows by all the columns, and `reduction` the keys of one step. Each team takes some of the rows.
The operands that stay for all keys have `halo_stages` slots, and those that pass by have `stages`. With any
`epilogue_stages`, masks pass by with them.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from tilewright.config.contraction import (
    BARRIER_BYTES,
    FMA_LANES,
    FMA_UNROLL,
    PRODUCER_SUBGROUPS,
    staging_limit,
)
from tilewright.config.lowering import LoweringConfig, Pair
from tilewright.config.registers import RegisterPlan, share_registers
from tilewright.config.staged import (
    LINE_BYTES,
    STAGING_ALIGNMENT,
    Staged,
    minor_axis_of,
    stage_like_results,
    stage_matrix,
    stage_result_piece,
)
from tilewright.dispatch.chain import WIDEST, Chain
from tilewright.dispatch.ir import Dispatch
from tilewright.dispatch.weights import Weights
from tilewright.dtypes import DType
from tilewright.graph import scalar
from tilewright.graph.scalar import Contract, Load, Scalar
from tilewright.indexing.expression import round_up
from tilewright.indexing.layout import Layout, PanelLayout
from tilewright.indexing.loops import Loops, Run
from tilewright.indexing.maps import trip_count
from tilewright.targets import MatrixInstruction, Target

_WORKING_REGISTERS = 32  # for addresses, and each row's statistics
_FMA_OPERANDS = 56  # registers that hold them for several steps of the depth
_LEAN_PRODUCER = 24  # registers; enough to start copies and fetch a vector
_VECTOR_SLOT_BYTES = 1024
_MOST_PRELOADED = 2
_FEW_ROWS = 64


@dataclass(frozen=True)
class ChainSchedule:
    dispatch: Dispatch
    target: Target
    config: LoweringConfig

    @property
    def chain(self) -> Chain:
        assert self.dispatch.chain
        return self.dispatch.chain

    @property
    def matrix(self) -> MatrixInstruction | None:
        return self.target.matrix_for(self.chain.products[0].left.dtype)

    @property
    def teams(self) -> int:
        return self.config.grid[0]

    @property
    def consumer_subgroups(self) -> int:
        return self.teams * (self.matrix.subgroups if self.matrix else 1)

    @cached_property
    def rows(self) -> Run:
        return Run(tiled_rows(self.chain))

    @property
    def outer_loops(self) -> Loops:
        return tuple(loop for loop in self.chain.batch + self.chain.rows if loop not in self.rows.loops)

    @property
    def keys(self) -> Run:
        return Run(self.chain.keys[-1:])

    @property
    def columns(self) -> Run:
        return Run(self.chain.columns)

    @property
    def weights(self) -> Weights:
        return Weights.of(self.chain, self.rows.loops, bool(self.matrix))

    def layout(self, columns: int, vector: int) -> Layout:
        if self.matrix:
            return self.matrix.accumulator_layout((self.teams, 1), (self.config.subgroup[0], columns))
        return Layout.blocked((self.config.workgroup[0], columns), (self.teams, 1), FMA_LANES, (1, vector))

    @property
    def exchange(self) -> PanelLayout:
        """Without a matrix instruction, where lanes leave the weights for each other. The padding spreads the banks."""
        row = self.config.reduction + FMA_LANES[1]
        return PanelLayout(self.config.workgroup[0], row, row)

    def depth_of(self, product: Contract) -> int:
        return round_up(product.loops[0].extent, self.matrix.depth if self.matrix else FMA_UNROLL).offset

    def _stage(self, value: Scalar, runs: tuple[Run, Run], tile: Pair, needs_zeros: bool) -> Staged:
        minor = minor_axis_of(value, runs)
        return stage_matrix(self.target.copy_engine, value, runs, tile, minor, needs_zeros)

    @cached_property
    def staying(self) -> dict[Contract, Staged]:
        """The left operand of each product, as rows by depth."""
        return {
            x: self._stage(x.left, (self.rows, Run(x.loops)), (self.config.workgroup[0], self.depth_of(x)), False)
            for x in self.chain.products
        }

    @cached_property
    def passing(self) -> dict[Contract, Staged]:
        """The right operand of each product and sum, keys first. A sum may share the tile of a product."""
        step, width, columns = self.config.reduction, self.config.workgroup[1], self.chain.columns
        tiles = {
            x: self._stage(x.right, (self.keys, Run(x.loops)), (step, self.depth_of(x)), True)
            for x in self.chain.products
        }
        for node in self.chain.sums:
            alike = (
                tiles[x]
                for x in self.chain.products
                if [loop.extent for loop in columns] == [x.loops[0].extent]
                and scalar.substitute(node.right, {columns[0]: x.loops[0]}) is x.right
            )
            tiles[node] = next(alike, None) or self._stage(node.right, (self.keys, self.columns), (step, width), True)
        return tiles

    @cached_property
    def element_tiles(self) -> dict[Load, Staged]:
        """Masks and the like that the copy engine can bring. Lanes load the others."""
        tile, engine = (self.config.workgroup[0], self.config.reduction), self.target.copy_engine
        loads = self.weights.of_elements if self.config.epilogue_stages else ()
        tiles = {load: stage_like_results(engine, load, (self.rows, self.keys), tile, tile[1]) for load in loads}
        return {load: tile for load, tile in tiles.items() if tile and tile.copy}

    @cached_property
    def result_pieces(self) -> list[Staged | None]:
        if not self.matrix:
            return [None] * len(self.dispatch.results)
        rows, runs = self.matrix.rows // self.matrix.subgroups, (self.rows, self.columns)
        return [
            stage_result_piece(self.target.copy_engine, result, runs, (rows, self.config.workgroup[1]))
            if self.config.store_stages and not result.offset.variables.isdisjoint(self.chain.columns)
            else None
            for result in self.dispatch.results
        ]

    @property
    def preloaded(self) -> list[Load]:
        """What lanes fetch for themselves while the products run."""
        return [load for load in self.weights.of_elements if load not in self.element_tiles][:_MOST_PRELOADED]

    @cached_property
    def lags(self) -> bool:
        """Whether a step's sums run beside the next step's weights. That takes registers for both."""
        products = [self.passing[x] for x in self.chain.products]
        has_own_tiles = all(self.passing[x] not in products for x in self.chain.sums)
        can_lag = bool(self.matrix) and len(self.chain.sums) == len(self.chain.keys) == 1 and has_own_tiles
        can_lag = can_lag and not self.keys.extent.is_below(self.config.reduction + 1)
        return can_lag and (plan := self._registers(lags=True)).accumulators + plan.working <= plan.consumer

    @property
    def pairs_tiles(self) -> bool:
        """Beside a diagonal, a long row of tiles and a short one are as much work as any other such pair."""
        has_several = not self.rows.extent.is_below(self.config.workgroup[0] + 1)
        return bool(self.weights.diagonals) and has_several and not self.dispatch.split

    @property
    def has_lane_copies(self) -> bool:
        return any(x.copy is None for x in (*self.staying.values(), *self.passing.values()))

    @property
    def registers(self) -> RegisterPlan:
        return self._registers(self.lags)

    def _registers(self, lags: bool) -> RegisterPlan:
        step, sums = self.config.reduction, len(self.chain.sums)
        columns = sums * self.config.workgroup[1] + len(self.chain.products) * step
        accumulators = columns * self.config.workgroup[0] // (self.consumer_subgroups * self.target.lanes)
        narrowed = step // 4 if lags or sums > 1 else step // 16  # otherwise they take the place of the products
        working = _WORKING_REGISTERS + narrowed + step // 2 * len(self.preloaded)
        working += 0 if self.matrix else _FMA_OPERANDS
        return share_registers(
            self.target,
            self.consumer_subgroups,
            self.config.occupancy,
            accumulators,
            working,
            self.has_lane_copies,
            _LEAN_PRODUCER,
        )

    @property
    def staging_bytes(self) -> int:
        config = self.config
        passing = sum(x.bytes for x in set(self.passing.values()))
        vectors = _VECTOR_SLOT_BYTES * len(self.weights.of_keys) + sum(x.bytes for x in self.element_tiles.values())
        results = sum(x.bytes for x in self.result_pieces if x) * config.store_stages * self.consumer_subgroups
        staying = sum(x.bytes for x in self.staying.values()) * config.halo_stages
        results += 0 if self.matrix else round_up(self.exchange.size * DType.FLOAT32.bytes, STAGING_ALIGNMENT).offset
        return staying + (passing + vectors) * config.stages + results + BARRIER_BYTES

    def problem(self) -> str | None:
        config, matrix = self.config, self.matrix
        if problem := config.tiling_problem():
            return problem
        width = width_of(self.chain, matrix)
        if config.subgroup[1] != width or config.workgroup[1] != width:
            return f"each team takes all {width} columns"
        if self.consumer_subgroups % PRODUCER_SUBGROUPS or self.consumer_subgroups > 3 * PRODUCER_SUBGROUPS:
            return f"there are {self.consumer_subgroups} consumer subgroups; use 4, 8 or 12"
        if matrix and (config.subgroup[0] != matrix.rows or config.reduction % matrix.depth):
            return f"{matrix.name} takes {matrix.rows} rows, and keys in {matrix.depth}s"
        if config.subgroup[0] % FMA_LANES[0] or config.reduction % FMA_LANES[1] or config.reduction > WIDEST:
            return f"lanes form a grid of {FMA_LANES}, and a step is at most {WIDEST} keys"
        if config.halo_stages < 1 or config.cluster > 1:
            return "a chain needs halo stages for its rows, and forms no cluster"
        if problem := self.registers.problem(max(width, config.reduction) if matrix else 0):
            return problem
        if self.staging_bytes > (limit := staging_limit(self.target, config)):
            return f"it stages {self.staging_bytes} bytes, and {self.target.name} has {limit}"
        return None


def tiled_rows(chain: Chain) -> Loops:
    """Several loops share a tile only if the innermost would leave it mostly empty, as a decoder's heads do."""
    return chain.rows if chain.rows and chain.rows[-1].extent.is_below(_FEW_ROWS) else chain.rows[-1:]


def width_of(chain: Chain, matrix: MatrixInstruction | None) -> int:
    return round_up(trip_count(chain.columns), matrix.depth if matrix else LINE_BYTES // DType.FLOAT32.bytes).offset
