"""What a config means for a chain on a GPU without a copy engine. Each team is one subgroup."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator
from functools import cached_property

from tilewright.config.chain import ChainSchedule, tiled_rows, width_of
from tilewright.config.contraction import staging_limit
from tilewright.config.lowering import LoweringConfig, Pair
from tilewright.config.registers import RegisterPlan, for_a_copy, lockstep_plan
from tilewright.config.staged import LINE_BYTES, Staged, minor_axis_of, stage_by_lanes
from tilewright.config.swizzles import best_shuffle, shuffled
from tilewright.dispatch.chain import LEAST_TEAMS
from tilewright.dispatch.ir import Dispatch
from tilewright.dtypes import DType
from tilewright.graph.scalar import Scalar
from tilewright.indexing.layout import PanelLayout
from tilewright.indexing.loops import Run
from tilewright.indexing.maps import trip_count
from tilewright.targets import MatrixInstruction, Target

_TEAMS, _MULTIPLES, _OCCUPANCIES = (LEAST_TEAMS, 2 * LEAST_TEAMS), (1, 2, 4, 8), (1, 2, 3)
_WORKING_REGISTERS = 48  # for addresses, operands of the next products, and each row's statistics
_SUBGROUPS_AT_ONCE = 4  # that a unit issues instructions for
_FOR_A_WEIGHT, _FOR_A_ROW, _FOR_AN_ACCESS = 9, 96, 6  # instructions of one lane, in each step
_BARRIER_CYCLES, _LATENCY_CYCLES = 150, 800


class LockstepChainSchedule(ChainSchedule):
    @property
    def dtype(self) -> DType:
        return self.chain.products[0].left.dtype

    @property
    def matrix(self) -> MatrixInstruction:
        """Without one there are no chains here. See `dispatch.chain.fits`."""
        assert self.target.matrix
        return self.target.matrix

    def _stage(self, value: Scalar, runs: tuple[Run, Run], tile: Pair, needs_zeros: bool) -> Staged:
        minor = minor_axis_of(value, runs)
        staged = dataclasses.replace(stage_by_lanes(value, runs, tile, minor), needs_zeros=needs_zeros)
        side = int(runs[0] == self.keys)
        along_depth = minor != (runs[1] == self.columns)  # the keys are the depth of a sum
        return dataclasses.replace(staged, layout=self._shuffled(staged.layout, side, int(along_depth)))

    def _shuffled(self, layout: PanelLayout, side: int, minor_axis: int) -> PanelLayout:
        return shuffled(layout, best_shuffle(self.target, side, self.dtype, layout, minor_axis))

    @property
    def exchanges_weights(self) -> bool:
        return bool(self.chain.sums) and not self.matrix.takes_its_results

    @property
    def exchange(self) -> PanelLayout:
        step = self.config.reduction
        layout = PanelLayout(self.config.workgroup[0], step, math.gcd(step, LINE_BYTES // self.dtype.bytes))
        return self._shuffled(layout, 0, 1)

    @property
    def lags(self) -> bool:
        return False

    @cached_property
    def registers(self) -> RegisterPlan:
        config, chain, lanes = self.config, self.chain, self.teams * self.target.lanes
        columns = len(chain.sums) * config.workgroup[1] + len(chain.products) * config.reduction
        weights = config.reduction * config.workgroup[0] // lanes
        working = _WORKING_REGISTERS + weights // 2 + weights * len(self.preloaded)
        working += 0 if self.matrix.loads_blocks else config.workgroup[1] * self.matrix.depth // self.target.lanes
        working += sum(for_a_copy(x, self.target, lanes) for x in set(self.passing.values()))
        return lockstep_plan(self.target, config.occupancy, lanes, columns * config.workgroup[0] // lanes, working)

    @property
    def staging_bytes(self) -> int:
        exchange = self.exchange.size * self.dtype.bytes * self.exchanges_weights
        passing = sum(x.bytes for x in set(self.passing.values())) * self.config.stages
        return sum(x.bytes for x in self.staying.values()) + passing + exchange

    def problem(self) -> str | None:
        config, rows, step = self.config, self.matrix.rows, self.matrix.depth
        if problem := config.tiling_problem():
            return problem
        usual = _config(self.dispatch, self.target, self.teams, config.subgroup[0], config.reduction, config.occupancy)
        if config != dataclasses.replace(usual, splits=config.splits):
            return f"each subgroup takes all {usual.workgroup[1]} columns, with 2 stages and 1 halo stage"
        if self.teams not in _TEAMS or config.subgroup[0] % rows or config.reduction % step:
            return f"use {' or '.join(map(str, _TEAMS))} subgroups, with rows in {rows}s and keys in {step}s"
        is_least = (config.workgroup[0], config.reduction, config.occupancy) == (LEAST_TEAMS * rows, step, 1)
        if not is_least and (problem := self.registers.problem(0)):  # the least may spill, as nothing is left to try
            return problem
        if self.staging_bytes > (limit := staging_limit(self.target, config)):
            return f"it stages {self.staging_bytes} bytes, and {self.target.name} has {limit}"
        return None


def _config(dispatch: Dispatch, target: Target, teams: int, rows: int, step: int, occupancy: int) -> LoweringConfig:
    assert dispatch.chain
    width = width_of(dispatch.chain, target.matrix)
    return LoweringConfig(
        (teams * rows, width), step, (rows, width), (1, 1), stages=2, halo_stages=1, occupancy=occupancy
    )


def lockstep_chain_candidates(dispatch: Dispatch, target: Target) -> Iterator[ChainSchedule]:
    assert dispatch.chain
    assert target.matrix
    height, keys = trip_count(tiled_rows(dispatch.chain)), dispatch.chain.keys[-1].extent
    for teams, tall, long, occupancy in itertools.product(_TEAMS, _MULTIPLES, _MULTIPLES, _OCCUPANCIES):
        rows, step = tall * target.matrix.rows, long * target.matrix.depth
        is_too_tall = teams * tall > LEAST_TEAMS and height.is_below(teams * rows // 2 + 1)
        if not is_too_tall and not (long > 1 and keys.is_below(step // 2 + 1)):
            schedule = LockstepChainSchedule(dispatch, target, _config(dispatch, target, teams, rows, step, occupancy))
            yield from [] if schedule.problem() else [schedule]


def lockstep_tile_cycles(schedule: ChainSchedule, steps: float, together: int) -> float:
    """For each of the tiles that share a unit, and hide each other's waits. These are estimates, and no fit."""
    config, chain, target = schedule.config, schedule.chain, schedule.target
    (height, width), step = config.workgroup, config.reduction
    depths = sum(map(schedule.depth_of, chain.products))
    arithmetic = height * step * (depths + len(chain.sums) * width) / (schedule.matrix or target).products_per_cycle
    staying, passing = (sum(x.bytes for x in tiles.values()) for tiles in (schedule.staying, schedule.passing))
    reading = (staying + passing * (schedule.teams + 1)) / LINE_BYTES
    weighing = height * (step * max(_FOR_A_WEIGHT, schedule.weights.operations) + width + _FOR_A_ROW)
    lanes = (weighing + _FOR_AN_ACCESS * passing / target.vector_bytes) / target.lanes / _SUBGROUPS_AT_ONCE
    busiest = max(arithmetic, reading, lanes, passing / target.cache_bytes_per_cycle)
    exposed = (arithmetic + reading + lanes - busiest) * _SUBGROUPS_AT_ONCE / (schedule.teams * together)
    waiting = _LATENCY_CYCLES / together
    return steps * max(busiest + exposed + _BARRIER_CYCLES / together, waiting) + 2 * waiting
