"""Lists configs for a contraction, and estimates their time in cycles."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from tilewright.config.contraction import ContractionSchedule, Staged, smallest_stride
from tilewright.config.lowering import LoweringConfig, Pair
from tilewright.dispatch.ir import Contraction, Dispatch
from tilewright.dispatch.packing import register_tile
from tilewright.dispatch.splitting import split_reduction
from tilewright.graph import scalar
from tilewright.indexing.expression import Index, Symbol
from tilewright.indexing.loops import Loops, Run
from tilewright.indexing.maps import trip_count
from tilewright.targets import Target

Sizes = Mapping[Symbol, int]

_MOST_STAGES = 10
# The fewest operand stages that make each choice of epilogue and store stages worth having.
_STAGING_PREFERENCES = (4, 2, 4), (4, 2, 2), (3, 2, 2), (3, 1, 2), (3, 0, 2), (3, 0, 1), (2, 0, 1)
_TEAM_COLUMNS = 16, 32, 48, 64, 96, 128, 144, 160, 192, 224, 256
_FMA_TILES: tuple[tuple[Pair, Pair], ...] = (
    ((128, 128), (32, 64)),
    ((128, 64), (32, 32)),
    ((64, 64), (16, 32)),
    ((32, 64), (16, 32)),
    ((64, 32), (16, 32)),
    ((16, 64), (8, 32)),
)


def candidates(dispatch: Dispatch, target: Target, is_split: bool) -> Iterator[ContractionSchedule]:
    """The legal configs, each with as many stages as fit. Those for a split serve any number of shares."""
    dispatch = split_reduction(dispatch, 2)[0] if is_split else dispatch
    contraction = dispatch.contraction
    assert contraction
    for config in _cpu_tilings(contraction, target) if target.is_cpu else _gpu_tilings(contraction, target):
        schedule = ContractionSchedule(dispatch, target, config)
        for filled in [schedule] if target.is_cpu else _with_staging(schedule):
            if not filled.problem():
                yield filled


def _useful(tiles: list[int], loops: Loops, padding: int = 1) -> list[int]:
    """The tile sizes up to the first that covers everything."""
    extent = trip_count(loops).constant
    if extent and len(loops) > 1:
        extent = extent // loops[-1].extent.offset * -(-loops[-1].extent.offset // padding) * padding
    return [
        tile for tile, smaller in zip(tiles, [0, *tiles], strict=False) if extent is None or smaller < max(1, extent)
    ]


def _cpu_tilings(contraction: Contraction, target: Target) -> Iterator[LoweringConfig]:
    rows, columns = register_tile(target, trip_count(contraction.columns))
    heights = _useful([rows * count for count in (2, 4, 8, 12, 16, 24, 32)], contraction.rows)
    widths = _useful([columns * count for count in (1, 2, 4, 8)], contraction.columns)
    for height, width, step in itertools.product(
        heights, widths, _useful([64, 128, 192, 256, 384, 512], contraction.depth)
    ):
        yield LoweringConfig((height, width), step, (rows, columns), (1, target.float_vector))


def _gpu_tilings(contraction: Contraction, target: Target) -> Iterator[LoweringConfig]:
    line = 128 // contraction.left.dtype.bytes
    is_along_columns = smallest_stride(contraction.right, contraction.columns) < smallest_stride(
        contraction.right, contraction.depth
    )
    if matrix := target.matrix_for(contraction.left.dtype):
        heights = _useful([64, 128, 192, 256], contraction.rows, line)
        widths = _useful(sorted({*_TEAM_COLUMNS, 288, 384, 512, 576}), contraction.columns, line)
        tiles = [
            ((rows * down, columns * across), (rows, columns))
            for rows, columns in itertools.product((matrix.rows, 2 * matrix.rows), _TEAM_COLUMNS)
            for down, across in ((1, 1), (2, 1), (3, 1), (1, 2), (1, 3))
            if rows * down in heights and columns * across in widths
            if across == 1 or (columns * across >= 192 and rows == matrix.rows)
        ]
        thread = 1, 2
    else:
        tiles, thread = list(_FMA_TILES), (1, target.float_vector if is_along_columns else 1)

    def paddings(loops: Loops, *multiples: int) -> list[int]:
        """One for each length that padding can give."""
        return list({Run(loops, multiple).extent: multiple for multiple in (*multiples, 1)}.values())

    inner, unit = contraction.depth[-1].extent.constant, line // 4
    for workgroup, subgroup in tiles:
        steps = {line if sum(workgroup) <= 448 else line // 2}
        if sum(workgroup) <= 192 and not (inner and inner < 4 * line):
            steps.add(2 * line)
        if inner and inner % line and inner < 5 * line:  # cover a short loop in a few even steps
            steps |= {-(-inner // (count * unit)) * unit for count in (-(-inner // line), -(-inner // (2 * line)))}
        for step in sorted(steps):
            options = (
                paddings(contraction.rows, line),
                paddings(contraction.columns, line, line // 2, unit),
                paddings(contraction.depth, step),
            )
            for rows, columns, depth in itertools.product(*options):
                for occupancy in (1, 2) if matrix and math.prod(workgroup) <= 128 * 128 else (1,):
                    yield LoweringConfig(workgroup, step, subgroup, thread, (rows, columns, depth), occupancy=occupancy)


def _with_staging(schedule: ContractionSchedule) -> Iterator[ContractionSchedule]:
    """Share staged memory out: first to results and the epilogue, then to operands."""

    def changed(**fields: Any) -> ContractionSchedule:
        return dataclasses.replace(schedule, config=dataclasses.replace(schedule.config, **fields))

    unit = changed(stages=0, epilogue_stages=1, store_stages=1) if schedule.uses_matrix else changed(stages=0)
    epilogue_bytes = sum(tile.bytes for tile in unit.epilogue_tiles)
    store_bytes = unit.result_piece.bytes * unit.consumer_subgroups if unit.result_piece else 0
    room = unit.staging_limit - unit.staging_bytes + epilogue_bytes + store_bytes
    for least, epilogue_stages, store_stages in _STAGING_PREFERENCES:
        stages = (room - epilogue_stages * epilogue_bytes - store_stages * store_bytes) // unit.stage_bytes
        if stages >= least:
            fields = {
                "stages": min(stages, _MOST_STAGES),
                "epilogue_stages": epilogue_bytes and epilogue_stages,
                "store_stages": store_bytes and store_stages,
            }
            yield changed(**fields)
            if schedule.uses_matrix and math.prod(schedule.config.workgroup) >= 128 * 96:
                yield changed(**fields, cluster=2)
            return


class Estimate:
    """The time of one schedule at given sizes, as a function of the number of splits."""

    def __init__(self, dispatch: Dispatch, schedule: ContractionSchedule, sizes: Sizes) -> None:
        def value(index: Index) -> int:
            return max(1, int(index.evaluate(sizes)))

        self.schedule, self.target, self.config = schedule, schedule.target, schedule.config
        self.rows, self.columns, self.depth = (value(run.extent) for run in schedule.runs)
        self.batch = value(trip_count(schedule.contraction.batch))
        self.results = value(trip_count(schedule.dispatch.loops))
        cluster, (height, width) = self.config.cluster, self.config.workgroup
        self.row_tiles, self.column_tiles = -(-self.rows // (height * cluster)) * cluster, -(-self.columns // width)
        self.tiles = self.batch * self.row_tiles * self.column_tiles
        self.steps = -(-self.depth // self.config.reduction)
        self.traffic = sum(value(buffer.size) * buffer.dtype.bytes for buffer in dispatch.parameters)

    def cycles(self, splits: int) -> float:
        target = self.target
        waves, steps = -(-self.tiles * splits // target.units), -(-self.steps // splits)
        if target.is_cpu:  # threads steal work, so on average the last one finishes half a tile late
            computing = self._cpu_tile(steps) * max(waves, self.tiles * splits / target.units + 0.25)
        else:
            computing = self._gpu_waves(waves, steps, splits)
        partials = 0 if splits == 1 else 4 * self.results * splits
        combining = partials and target.launch_cycles + partials / target.memory_bytes_per_cycle
        moving = (self.traffic + partials) / target.memory_bytes_per_cycle / (4 if target.is_cpu else 1)
        return (computing**4 + moving**4) ** 0.25 + combining + target.launch_cycles  # type: ignore[no-any-return]

    def _cpu_tile(self, steps: int) -> float:
        config, target = self.config, self.target
        rows, depth = self.rows / self.row_tiles, self.depth / self.steps
        columns = -(-self.columns // config.subgroup[1]) * config.subgroup[1] / self.column_tiles
        step = rows * columns * (depth + 8) / target.products_per_cycle
        for operand, count in zip(self.schedule.operands, (rows, columns), strict=True):
            # Part of each operand's first read hides behind arithmetic; packing does not.
            step += (
                count
                * depth
                * 4
                / target.cache_bytes_per_cycle
                * (0.3 if self.schedule.is_read_in_place(operand) else 1)
            )
        return steps * step + 200

    def _gpu_waves(self, waves: int, steps: int, splits: int) -> float:
        schedule, config, target = self.schedule, self.config, self.target
        (height, width), depth = config.workgroup, config.reduction
        if target.matrix and schedule.uses_matrix:
            instructions = height // target.matrix.rows * config.grid[1] * depth // target.matrix.depth
            reading = instructions * (target.matrix.rows + config.subgroup[1]) / 4
            arithmetic = max(height * width * depth / target.matrix.products_per_cycle, reading)
            arithmetic += 120 if config.grid == (1, 1) else 10  # a lone team cannot hide its own waits
        else:
            arithmetic = (
                depth
                * (height * width / target.products_per_cycle)
                * (1 + 6 / config.subgroup[0] + 6 / config.subgroup[1])
            )
        left, right = schedule.operands
        copying = self._copy_cycles(left) + self._copy_cycles(right) / config.cluster
        step = max(arithmetic, copying, 1300 / (config.stages - 1)) + 0.1 * min(arithmetic, copying)

        size = 4 if splits > 1 else schedule.dispatch.results[0].buffer.dtype.bytes
        epilogue = 300 + height * width * size / (96 if config.store_stages else 24) * max(
            1, 8 / schedule.consumer_subgroups
        )
        if splits == 1:
            full = [
                load for load in scalar.loads(*schedule.dispatch.values) if load.symbols >= set(schedule.dispatch.loops)
            ]
            epilogue += len(full) * height * width / {0: 8, 1: 24}.get(config.epilogue_stages, 64)
        return waves * (steps * step + epilogue) + (600 if config.cluster > 1 else 0)

    def _copy_cycles(self, operand: Staged) -> float:
        layout = operand.layout
        if operand.copy is None:
            return 1000 + layout.size / 4
        # The engine moves one row of a box at a time, however short the row is.
        return (
            layout.panels
            * layout.major
            * max(96, layout.panel_width * operand.value.dtype.bytes)
            / self.target.cache_bytes_per_cycle
        )

    def split_counts(self) -> list[int]:
        """The counts worth comparing: those that just fill a whole number of waves."""
        fills = (waves * self.target.units // self.tiles for waves in (1, 2, 3, 4))
        most = self.target.units // self.tiles
        return sorted({count for count in (*fills, most // 2, most // 4, most // 8) if 1 < count <= self.steps // 2})
