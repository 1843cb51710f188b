"""Whether a contraction's config fits the target. A refusal gives the arithmetic."""

from __future__ import annotations

import math
from collections.abc import Iterator

from tilewright.config.contraction import PRODUCER_SUBGROUPS, ContractionSchedule
from tilewright.config.registers import plan_registers
from tilewright.config.swizzles import shuffle_problem
from tilewright.indexing.maps import trip_count
from tilewright.targets import MatrixInstruction

_DEPTH_BYTES = 32  # of one matrix instruction
_MOST_IN_LOCKSTEP = 8  # subgroups


def contraction_problem(schedule: ContractionSchedule) -> str | None:
    return schedule.config.tiling_problem() or next(_problems(schedule), None)


def _problems(schedule: ContractionSchedule) -> Iterator[str]:
    """Each check may rely on those before it."""
    yield from _cpu_problems(schedule) if schedule.target.is_cpu else _gpu_problems(schedule)
    if schedule.staging_bytes > schedule.staging_limit:
        config, total = schedule.config, schedule.staging_bytes
        ring = f"{config.stages} x {schedule.stage_bytes} + {total - config.stages * schedule.stage_bytes} = "
        sharing = f" for each of {config.occupancy} workgroups" * (config.occupancy > 1)
        limit = f"{schedule.target.name} has {schedule.staging_limit}{sharing}"
        yield f"it stages {'' if schedule.target.is_cpu else ring}{total} bytes, and {limit}"


def _cpu_problems(schedule: ContractionSchedule) -> Iterator[str]:
    config, target = schedule.config, schedule.target
    if config.thread != (1, target.float_vector):
        yield f"the thread tile must be one vector, (1, {target.float_vector})"
    if {config.stages, config.occupancy, config.cluster, *config.padding} != {1} or config.patch:
        yield "a CPU has one stage, and no clusters, padding or patches"
    if (needed := math.prod(config.lanes) + config.lanes[1] + 1) > target.registers:
        yield f"a subgroup tile of {config.subgroup} needs {needed} vector registers, of {target.registers}"


def _gpu_problems(schedule: ContractionSchedule) -> Iterator[str]:
    config, consumers = schedule.config, schedule.consumer_subgroups
    if (depth_bytes := config.reduction * schedule.contraction.left.dtype.bytes) % _DEPTH_BYTES:
        yield f"a reduction step of {depth_bytes} bytes must be a multiple of {_DEPTH_BYTES}"
    if schedule.target.works_in_lockstep:
        yield from _lockstep_problems(schedule)
    elif config.shuffles:
        yield "the copy engine and the matrix instruction fix the swizzles"
    elif consumers % PRODUCER_SUBGROUPS or consumers > 3 * PRODUCER_SUBGROUPS:
        yield f"there are {consumers} consumer subgroups; use 4, 8 or 12"
    if schedule.matrix:
        yield from _matrix_problems(schedule, schedule.matrix)
    elif any(map(int.__mod__, config.lanes, schedule.fma_lanes)) or config.store_stages or config.epilogue_stages:
        yield f"without a matrix instruction, lanes form a grid of {schedule.fma_lanes} and store directly"
    instruction_columns = min(config.subgroup[1], schedule.matrix.most_columns) if schedule.matrix else 0
    if problem := plan_registers(schedule).problem(instruction_columns):
        yield problem
    if config.stages < 2:
        yield "a slot is released only once the next is in use, so there must be at least 2 stages"
    can_share = not schedule.has_lane_copies and schedule.operands[1].layout.major % (8 * config.cluster) == 0
    if config.cluster > (2 if can_share else 1):
        yield "a cluster is 2 workgroups whose operands the copy engine loads, each half of the right one"
    if config.patch or config.halo_stages:
        yield from _patch_problems(schedule)


def _lockstep_problems(schedule: ContractionSchedule) -> Iterator[str]:
    config = schedule.config
    if schedule.consumer_subgroups > _MOST_IN_LOCKSTEP:
        yield f"there are {schedule.consumer_subgroups} subgroups; use at most {_MOST_IN_LOCKSTEP}"
    if config.epilogue_stages or config.vector_stages:
        yield "without a copy engine, the epilogue reads global memory"
    for operand, widths in zip(schedule.operands, config.shuffles or (), strict=False):
        if problem := shuffle_problem(
            operand.layout, widths, schedule.target.vector_bytes // operand.value.dtype.bytes
        ):
            yield problem


def _matrix_problems(schedule: ContractionSchedule, matrix: MatrixInstruction) -> Iterator[str]:
    (rows, columns), right = schedule.config.subgroup, schedule.operands[1]
    if matrix.operands:
        if rows % matrix.rows or columns % 16 or schedule.config.reduction % matrix.depth:
            yield f"{matrix.name} takes rows in {matrix.rows}s, columns in 16s and depth in {matrix.depth}s"
        return
    if rows % matrix.rows or columns % 16 or columns > matrix.most_columns:
        yield f"{matrix.name} takes rows in {matrix.rows}s, and up to {matrix.most_columns} columns in 16s"
    takes_whole_panels = right.minor_axis == 0 and (schedule.config.grid[1] > 1 or right.halo)
    if takes_whole_panels and columns % right.layout.panel_width:
        yield f"teams must start on a panel of {right.layout.panel_width} columns"


def _patch_problems(schedule: ContractionSchedule) -> Iterator[str]:
    config, over_depth = schedule.config, schedule.contraction.sums_over_pixels
    image, other = schedule.operands[over_depth], schedule.operands[not over_depth]
    if not config.patch or not schedule.matrix or schedule.has_lane_copies or not image.halo or other.has_taps:
        yield "a patch needs the matrix instruction, and one image whose pixels the copy engine can address"
        return
    pixels, run = config.reduction if over_depth else config.workgroup[0], image.runs[image.minor_axis]
    if math.prod(config.patch) != pixels or config.patch[1] % (8 if over_depth or config.patch[0] % 8 == 0 else 64):
        yield f"a patch of {config.patch} must be the tile's {pixels} pixels, in evenly spaced groups of 8"
    taps, count = image.halo.taps, trip_count(image.halo.taps).constant
    if not taps or not count or not run.blocked or taps != set(run.loops[-1 - len(taps) : -1]):
        yield "a patch needs filter taps just outside channels that are taken in blocks"
    elif over_depth:
        holds_all_taps = config.workgroup[1] == count * run.multiple and image.layout.panel_width == run.multiple
        if not holds_all_taps or config.halo_stages or config.cluster > 1:
            yield f"the tile must hold one panel of each of {count} taps, with no cluster or halo stages"
    elif config.halo_stages < 1 or run.multiple != config.reduction:
        yield "a patch of results needs halo stages, and channels padded to the reduction step"
