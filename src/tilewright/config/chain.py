"""What a config means for a chain, and which config to use.

`workgroup` is the rows by all the columns, and `reduction` the keys of one step. Each team takes some of the rows.
The operands that stay for all keys have `halo_stages` slots, and those that pass by have `stages`.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from tilewright.config.contraction import BARRIER_BYTES, smallest_stride
from tilewright.config.lowering import LoweringConfig, Pair
from tilewright.config.registers import RegisterPlan, share_registers
from tilewright.config.staged import Staged, stage_matrix, stage_result_piece
from tilewright.dispatch.chain import Chain
from tilewright.dispatch.ir import Dispatch
from tilewright.dispatch.weights import Weights
from tilewright.graph import scalar
from tilewright.graph.scalar import Contract, Scalar
from tilewright.indexing.expression import Symbol, round_up
from tilewright.indexing.layout import Layout
from tilewright.indexing.loops import Loops, Run
from tilewright.indexing.maps import count_at, trip_count
from tilewright.targets import MatrixInstruction, Target

_WORKING_REGISTERS = 32  # for addresses, and each row's statistics
_LEAN_PRODUCER = 24  # registers; enough to start copies and fetch a vector
_VECTOR_SLOT_BYTES = 1024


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
    def matrix(self) -> MatrixInstruction:
        assert self.target.matrix
        return self.target.matrix

    @property
    def teams(self) -> int:
        return self.config.grid[0]

    @property
    def consumer_subgroups(self) -> int:
        return self.teams * self.matrix.subgroups

    @cached_property
    def rows(self) -> Run:
        return Run(_tiled_rows(self.chain, self.matrix))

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
        return Weights.of(self.chain, self.rows.loops)

    def layout(self, columns: int) -> Layout:
        return self.matrix.accumulator_layout((self.teams, 1), (self.config.subgroup[0], columns))

    def depth_of(self, product: Contract) -> int:
        return round_up(product.loops[0].extent, self.matrix.depth).offset

    def _stage(self, value: Scalar, runs: tuple[Run, Run], tile: Pair, needs_zeros: bool) -> Staged:
        minor = 0 if smallest_stride(value, runs[0].loops) < smallest_stride(value, runs[1].loops) else 1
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
    def result_pieces(self) -> list[Staged | None]:
        rows, runs = self.matrix.rows // self.matrix.subgroups, (self.rows, self.columns)
        return [
            stage_result_piece(self.target.copy_engine, result, runs, (rows, self.config.workgroup[1]))
            if self.config.store_stages and not result.offset.variables.isdisjoint(self.chain.columns)
            else None
            for result in self.dispatch.results
        ]

    @cached_property
    def lags(self) -> bool:
        """Whether a step's sums run beside the next step's weights. That takes registers for both."""
        products = [self.passing[x] for x in self.chain.products]
        has_own_tiles = all(self.passing[x] not in products for x in self.chain.sums)
        can_lag = len(self.chain.sums) == len(self.chain.keys) == 1 and has_own_tiles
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
        accumulators = (sums * self.config.workgroup[1] + len(self.chain.products) * step) // 2
        narrowed = step // 4 if lags or sums > 1 else step // 16  # otherwise they take the place of the products
        working = _WORKING_REGISTERS + narrowed + step // 4 * self.weights.loads_for_each_element
        return share_registers(
            self.target, self.consumer_subgroups, 1, accumulators, working, self.has_lane_copies, _LEAN_PRODUCER
        )

    @property
    def staging_bytes(self) -> int:
        config = self.config
        passing = sum(x.bytes for x in set(self.passing.values()))
        vectors = _VECTOR_SLOT_BYTES * len(self.weights.of_keys)
        results = sum(x.bytes for x in self.result_pieces if x) * config.store_stages * self.consumer_subgroups
        staying = sum(x.bytes for x in self.staying.values()) * config.halo_stages
        return staying + (passing + vectors) * config.stages + results + BARRIER_BYTES

    def problem(self) -> str | None:
        config, matrix = self.config, self.matrix
        if problem := config.tiling_problem():
            return problem
        width = _width(self.chain, matrix)
        if config.subgroup != (matrix.rows, width) or config.workgroup[1] != width or self.teams > 3:
            return f"up to 3 teams each take a tile of {(matrix.rows, width)}"
        if config.reduction % matrix.depth or config.reduction > matrix.most_columns:
            return f"a step is up to {matrix.most_columns} keys, in {matrix.depth}s"
        if config.halo_stages < 1 or (config.occupancy, config.cluster) != (1, 1):
            return "a chain needs halo stages for its rows, and has a unit to itself"
        if problem := self.registers.problem(max(width, config.reduction)):
            return problem
        if self.staging_bytes > self.target.staging_bytes:
            return f"it stages {self.staging_bytes} bytes, and {self.target.name} has {self.target.staging_bytes}"
        return None


def _tiled_rows(chain: Chain, matrix: MatrixInstruction) -> Loops:
    """Several loops share a tile only if the innermost would leave it mostly empty, as a decoder's heads do."""
    return chain.rows if chain.rows and chain.rows[-1].extent.is_below(matrix.rows) else chain.rows[-1:]


def _width(chain: Chain, matrix: MatrixInstruction) -> int:
    return round_up(trip_count(chain.columns), matrix.depth).offset


_STEPS = 32, 64, 80, 96, 112, 128, 160, 176, 208, 256
_SLOTS = (3, 2, 2), (2, 2, 2), (3, 1, 2), (3, 1, 1), (2, 1, 2), (2, 1, 1), (2, 1, 0)  # stages of each kind, best first
_STEP_CYCLES, _TILE_CYCLES, _COMBINE_CYCLES = 250, 1500, 2400
_CYCLES_FOR_A_WEIGHT = 9  # of one lane; the exponential unit takes 8
_MASK_CYCLES = 4  # more in a step that tests its elements
_CONTENTION = 0.15  # the share of the lesser of two overlapped jobs that is not hidden
_EXPOSURE = 0.6  # and how much more of it shows without a lag
_MOST_SHARES = 32
_LONG = 32  # a dynamic number of keys is taken to be this many times the probe


def choose_chain_config(
    dispatch: Dispatch, target: Target, sizes: Mapping[Symbol, int], splits: int | None
) -> LoweringConfig:
    options = {}
    for schedule in _candidates(dispatch, target):
        for count in [splits] if splits else _split_counts(schedule, sizes):
            config = dataclasses.replace(schedule.config, splits=count)
            config = dataclasses.replace(config, store_stages=0) if count > 1 else config
            options[config] = _cycles(schedule, sizes, count)
    return min(options, key=options.__getitem__)


def _candidates(dispatch: Dispatch, target: Target) -> Iterator[ChainSchedule]:
    assert dispatch.chain
    assert target.matrix
    rows, width = target.matrix.rows, _width(dispatch.chain, target.matrix)
    height, keys = trip_count(_tiled_rows(dispatch.chain, target.matrix)), dispatch.chain.keys[-1].extent
    for teams, (shorter, step) in itertools.product((1, 2, 3), itertools.pairwise((0, *_STEPS))):
        if (teams > 1 and height.is_below((teams - 1) * rows + 1)) or (shorter and keys.is_below(shorter + 1)):
            continue
        for stages, staying, stores in _SLOTS:
            config = LoweringConfig(
                (teams * rows, width),
                step,
                (rows, width),
                (1, 2),
                stages=stages,
                halo_stages=staying,
                store_stages=stores,
            )
            schedule = ChainSchedule(dispatch, target, config)
            if schedule.staging_bytes <= target.staging_bytes:
                yield from [] if schedule.problem() else [schedule]
                break


def _counts(schedule: ChainSchedule, sizes: Mapping[Symbol, int]) -> tuple[int, int]:
    """Tiles, and the steps of each."""
    height, step = schedule.config.workgroup[0], schedule.config.reduction
    keys = count_at(schedule.keys.extent, {symbol: size * _LONG for symbol, size in sizes.items()})
    tiles = count_at(trip_count(schedule.outer_loops), sizes) * -(-count_at(schedule.rows.extent, sizes) // height)
    return tiles, -(-keys // step)


def _split_counts(schedule: ChainSchedule, sizes: Mapping[Symbol, int]) -> set[int]:
    tiles, steps = _counts(schedule, sizes)
    return {1, max(1, min(schedule.target.units // tiles, steps, _MOST_SHARES))}


def _cycles(schedule: ChainSchedule, sizes: Mapping[Symbol, int], splits: int) -> float:
    config, chain, teams = schedule.config, schedule.chain, schedule.teams
    (tiles, whole_steps), height, stride = _counts(schedule, sizes), config.workgroup[0], config.reduction
    steps: float = -(-whole_steps // splits)
    masked_steps = float(schedule.keys.extent.alignment % stride != 0)
    if schedule.weights.diagonals and splits == 1:
        masked_steps = (height + stride - math.gcd(height, stride)) / stride
        steps = min(steps, (steps + masked_steps) / 2)
    depth = sum(map(schedule.depth_of, chain.products)) + len(chain.sums) * config.workgroup[1]
    matrix = config.subgroup[0] * stride * depth / schedule.matrix.products_per_cycle
    lanes = stride / 2 * (max(_CYCLES_FOR_A_WEIGHT, schedule.weights.operations) + _MASK_CYCLES * masked_steps / steps)
    overlapped = max(matrix, lanes) + _CONTENTION * min(matrix, lanes)
    copying = sum(x.bytes for x in set(schedule.passing.values())) / schedule.target.cache_bytes_per_cycle
    exposed = 0 if schedule.lags else _EXPOSURE * min(matrix, lanes)
    step = max(teams * overlapped + exposed, overlapped if schedule.lags else matrix + lanes, copying) + _STEP_CYCLES
    waves, passes = math.ceil(tiles * splits / schedule.target.units), count_at(trip_count(chain.keys[:-1]), sizes)
    if schedule.pairs_tiles and splits == 1:
        row_tiles = -(-count_at(schedule.rows.extent, sizes) // height)
        waves = 2 * math.ceil(tiles // row_tiles * -(-row_tiles // 2) / schedule.target.units)
    return waves * (passes * steps * step + _TILE_CYCLES) + _COMBINE_CYCLES * (splits > 1)
