"""Lists the legal configs of a contraction."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

from tilewright.config.contraction import ContractionSchedule, staging_limit
from tilewright.config.legality import contraction_problem
from tilewright.config.lowering import LoweringConfig, Pair
from tilewright.config.staged import LINE_BYTES, smallest_stride
from tilewright.dispatch.ir import Contraction, Dispatch
from tilewright.dispatch.packing import register_tile
from tilewright.dispatch.splitting import peel_borders, split_reduction
from tilewright.indexing.layout import Level
from tilewright.indexing.loops import Loops, Run
from tilewright.indexing.maps import trip_count
from tilewright.targets import MatrixInstruction, Target

_MOST_STAGES = 10
_COMBINING_BYTES = 6 << 10  # left free, so that the kernel that combines a split can wait on the same unit
# The fewest operand stages that make each choice of epilogue and store stages worth having.
_STAGING_PREFERENCES = (4, 2, 4), (4, 2, 2), (3, 2, 2), (3, 1, 2), (3, 0, 2), (3, 0, 1), (2, 0, 1)
_TEAM_COLUMNS = 16, 32, 48, 64, 96, 128, 144, 160, 192, 224, 256
_TEAM_GRIDS = (1, 1), (2, 1), (3, 1), (1, 2), (1, 3)
_MOST_STAGES_IN_LOCKSTEP = 4
_LOCKSTEP_TILES: tuple[tuple[Pair, Pair], ...] = (
    ((128, 256), (64, 64)),
    ((256, 128), (64, 64)),
    ((128, 128), (64, 64)),
    ((128, 128), (64, 32)),
    ((128, 64), (64, 32)),
    ((64, 128), (32, 64)),
    ((128, 32), (32, 32)),
    ((32, 128), (32, 32)),
    ((64, 64), (32, 32)),
    ((16, 64), (16, 16)),
    ((32, 32), (16, 16)),
)
_FMA_TILES: tuple[tuple[Pair, Pair], ...] = (
    ((128, 128), (32, 64)),
    ((128, 64), (32, 32)),
    ((64, 64), (16, 32)),
    ((32, 64), (16, 32)),
    ((64, 32), (16, 32)),
    ((16, 64), (8, 32)),
)


def candidates(dispatch: Dispatch, target: Target, is_split: bool) -> Iterator[ContractionSchedule]:
    """Each has as many stages as fit. Those for a split serve any number of shares."""
    contraction = dispatch.contraction
    assert contraction

    @functools.cache
    def covered(patch: Pair | None) -> Dispatch | None:
        parts = peel_borders(contraction, patch)
        if is_split:
            return split_reduction(dispatch, [(parts[0], 2)])[0]
        return None if parts[1:] else dispatch

    staged = _in_lockstep if target.works_in_lockstep else _with_staging
    for config in _cpu_tilings(contraction, target) if target.is_cpu else _gpu_tilings(contraction, target):
        if (part := covered(config.patch)) and part.contraction:
            schedule = ContractionSchedule(part, target, config)
            yield from (x for x in ([schedule] if target.is_cpu else staged(schedule)) if not contraction_problem(x))


def _useful(tiles: list[int], run: Run) -> list[int]:
    """The tile sizes up to the first that covers everything."""
    extent = run.extent.constant
    return [
        tile for tile, smaller in zip(tiles, [0, *tiles], strict=False) if extent is None or smaller < max(1, extent)
    ]


def _cpu_tilings(contraction: Contraction, target: Target) -> Iterator[LoweringConfig]:
    rows, columns = register_tile(target, trip_count(contraction.columns))
    heights = _useful([rows * count for count in (2, 4, 6, 8, 9, 12, 16, 17, 24, 32, 33)], Run(contraction.rows))
    widths = _useful([columns * count for count in (1, 2, 4, 8)], Run(contraction.columns))
    steps, tap = [64, 128, 192, 256, 384, 512, 768], contraction.depth[-1].extent.constant
    if tap and contraction.depth[1:]:  # only whole taps let an image be read in place
        steps = sorted({*steps, *(step // tap * tap or step for step in steps)})
    steps = _useful(steps, Run(contraction.depth))
    for height, width, step in itertools.product(heights, widths, steps):
        yield LoweringConfig((height, width), step, (rows, columns), (1, target.float_vector))


def _matrix_tiles(contraction: Contraction, matrix: MatrixInstruction, line: int) -> Iterator[tuple[Pair, Pair]]:
    heights = _useful([matrix.rows * count for count in (1, 2, 3, 4)], Run(contraction.rows, line))
    widths = _useful([*_TEAM_COLUMNS, 288, 384, 512, 576], Run(contraction.columns, line))
    for rows, columns, (down, across) in itertools.product((matrix.rows, 2 * matrix.rows), _TEAM_COLUMNS, _TEAM_GRIDS):
        is_worth_sharing = across == 1 or (columns * across >= 192 and rows == matrix.rows)
        if rows * down in heights and columns * across in widths and is_worth_sharing:
            yield (rows * down, columns * across), (rows, columns)


def _gpu_tilings(contraction: Contraction, target: Target) -> Iterator[LoweringConfig]:
    line = LINE_BYTES // contraction.left.dtype.bytes
    if matrix := target.matrix_for(contraction.left.dtype):
        tiles = list(_LOCKSTEP_TILES if matrix.operands else _matrix_tiles(contraction, matrix, line))
        thread = 1, math.prod(digit.radix for digit in matrix.column_digits if digit.level is Level.ELEMENT)
    else:
        along_columns, along_depth = (
            smallest_stride(contraction.right, x) for x in (contraction.columns, contraction.depth)
        )
        tiles, thread = list(_FMA_TILES), (1, target.float_vector if along_columns < along_depth else 1)
    for workgroup, subgroup in tiles:
        steps = (line // 4, line // 2, line) if target.works_in_lockstep else _steps(contraction, workgroup, line)
        tilings = [
            LoweringConfig(workgroup, step, subgroup, thread, padding)
            for step in steps
            for padding in _paddings(contraction, step, line)
        ]
        yield from tilings
        if matrix and target.copy_engine:
            yield from (dataclasses.replace(x, occupancy=2) for x in tilings if math.prod(workgroup) <= 128 * 128)
            yield from dict.fromkeys(itertools.chain(*(_with_patches(x, contraction, line) for x in tilings)))


def _steps(contraction: Contraction, workgroup: Pair, line: int) -> list[int]:
    inner, unit = contraction.depth[-1].extent.constant, line // 4
    steps = {line if sum(workgroup) <= 448 else line // 2}
    if sum(workgroup) <= 192 and not (inner and inner < 4 * line):
        steps.add(2 * line)
    if inner and inner % line and inner < 5 * line:  # cover a short loop in a few even steps
        steps |= {-(-inner // (count * unit)) * unit for count in (-(-inner // line), -(-inner // (2 * line)))}
    return sorted(steps)


def _paddings(contraction: Contraction, step: int, line: int) -> Iterator[tuple[int, int, int]]:
    def distinct(loops: Loops, *multiples: int) -> list[int]:
        """One for each length that padding can give."""
        return list({Run(loops, multiple).extent: multiple for multiple in (*multiples, 1)}.values())

    depths = distinct(contraction.depth, step)
    if contraction.depth[1:] and not contraction.sums_over_pixels:
        depths = [step, *depths[1:]]  # in blocks even where that pads nothing
    columns = distinct(contraction.columns, line, line // 2, line // 4)
    return itertools.product(distinct(contraction.rows, line), columns, depths)


def _with_patches(config: LoweringConfig, contraction: Contraction, line: int) -> Iterator[LoweringConfig]:
    """For a convolution, the few patch shapes that waste least."""
    over_depth = contraction.sums_over_pixels
    loops = (contraction.depth if over_depth else contraction.rows)[-2:]
    sizes = [loop.extent.constant or 1 << 20 for loop in loops]
    if len(loops) < 2 or not contraction.has_windows or (over_depth and trip_count(loops).constant is None):
        return
    if over_depth:
        tap_counts = (trip_count(contraction.columns[first:-1]).constant for first in (-2, -3))
        widths = {(count or 0) * panel: panel for count in tap_counts for panel in (line // 4, line // 2, line)}
        if not (panel := widths.get(config.workgroup[1])):
            return
        shapes = [(height, width) for height in range(1, 17) for width in range(8, 73, 8) if height * width % 16 == 0]
        for least, most in (32, 64), (80, 128), (144, 192):
            if fitting := [
                x for x in shapes if least <= math.prod(x) <= most and x[0] <= sizes[0] and x[1] <= sizes[1]
            ]:
                patch = min(fitting, key=lambda x: _peeling_waste(x, sizes))
                yield dataclasses.replace(config, reduction=math.prod(patch), padding=(1, panel, 1), patch=patch)
    elif config.padding[2] == config.reduction and config.grid[1] == 1:
        pixels = config.workgroup[0]
        shapes = [(pixels // width, width) for width in range(8, pixels + 1, 8) if pixels % width == 0]
        shapes = [(height, width) for height, width in shapes if height % 8 == 0 or width % 64 == 0]
        covers = {x: math.prod(-(-size // n) * n for size, n in zip(sizes, x, strict=True)) for x in shapes}
        for patch in sorted(shapes, key=lambda x: (covers[x], sum(x)))[:2]:
            if covers[patch] < 1.5 * math.prod(sizes):
                yield dataclasses.replace(config, padding=(1, *config.padding[1:]), patch=patch, halo_stages=2)


def _peeling_waste(patch: Pair, sizes: list[int]) -> float:
    """Each border costs a launch and some slower pixels; a thin patch has more halo."""
    borders = [size % length / size for size, length in zip(sizes, patch, strict=True)]
    return sum(0.04 + 2 * share for share in borders if share) + 0.3 * (1 / patch[0] + 1 / patch[1])


def _with_staging(schedule: ContractionSchedule) -> Iterator[ContractionSchedule]:
    """Share staged memory out: first to results and the epilogue, then to operands."""

    def changed(**fields: Any) -> ContractionSchedule:
        return dataclasses.replace(schedule, config=dataclasses.replace(schedule.config, **fields))

    unit = (
        changed(stages=0, epilogue_stages=1, vector_stages=1, store_stages=1) if schedule.matrix else changed(stages=0)
    )
    epilogue_bytes = sum(tile.bytes for tile in unit.epilogue_tiles)
    store_bytes = unit.store_stage_bytes
    vector_bytes = sum(vector.bytes for vector in unit.epilogue_vectors)
    room = unit.staging_limit - unit.staging_bytes + epilogue_bytes + vector_bytes + store_bytes
    if schedule.dispatch.split and room > 5 * unit.stage_bytes + 2 * store_bytes + _COMBINING_BYTES:
        room -= _COMBINING_BYTES
    for least, epilogue_stages, store_stages in _STAGING_PREFERENCES:
        stages = (room - epilogue_stages * epilogue_bytes - store_stages * store_bytes) // unit.stage_bytes
        if stages >= least:
            fields = {
                "stages": min(stages, _MOST_STAGES),
                "epilogue_stages": epilogue_bytes and epilogue_stages,
                "store_stages": store_bytes and store_stages,
            }
            if vector_bytes:
                spare = room - fields["stages"] * unit.stage_bytes - epilogue_stages * epilogue_bytes
                fields["vector_stages"] = min(2, (spare - store_stages * store_bytes) // vector_bytes)
            yield changed(**fields)
            if schedule.matrix and math.prod(schedule.config.workgroup) >= 128 * 96:
                yield changed(**fields, cluster=2)
            return


def _in_lockstep(schedule: ContractionSchedule) -> Iterator[ContractionSchedule]:
    """For each occupancy, the stages that fit. Copies that pass through registers have no use for more than two."""
    config, target = schedule.config, schedule.target
    is_asynchronous = any(operand.is_copied_asynchronously(target) for operand in schedule.operands)
    has_narrow_stores = bool(schedule.matrix) and config.thread[1] < target.float_vector
    unit = dataclasses.replace(schedule, config=dataclasses.replace(config, store_stages=int(has_narrow_stores)))
    for occupancy in (1, 2, 4):
        config = dataclasses.replace(unit.config, occupancy=occupancy)
        stages = (staging_limit(target, config) - unit.store_stage_bytes) // unit.stage_bytes
        if stages >= 2:
            stages = min(stages, _MOST_STAGES_IN_LOCKSTEP if is_asynchronous else 2)
            yield dataclasses.replace(schedule, config=dataclasses.replace(config, stages=stages))
