"""Estimates the time of a contraction's config, in cycles. Only the ranking matters.

On a GPU a step takes as long as its busiest resource: the matrix unit, the bandwidth of staged memory, or the copy
engine, which pays by the row and by the box. Tiles add their epilogues, waves round the tiles up, and the whole
cannot beat the memory's bandwidth. In lockstep the lanes' own copies take the engine's place.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

from tilewright.config.contraction import ContractionSchedule
from tilewright.config.lowering import LoweringConfig
from tilewright.config.staged import LINE_BYTES, Staged
from tilewright.dispatch.ir import Dispatch
from tilewright.dispatch.splitting import peel_borders
from tilewright.graph import scalar
from tilewright.indexing.expression import Symbol
from tilewright.indexing.maps import count_at, trip_count

Sizes = Mapping[Symbol, int]


@dataclass(frozen=True)
class Weights:
    """In cycles, or as factors. They are a least-squares fit to timings on an H100."""

    staged_write: float = 0.26  # against a read of the same bytes
    clipped_row: float = 0.89  # more for a row that runs past the end of its axis
    row: float = 0.43  # of a box, on one unit's copy engine
    line: float = 0.082
    pixel_row: float = 0.041  # more in im2col mode
    stepped_row: float = 0.63  # more with a stride
    straddle: float = 2  # more for a row that lies across two cache lines
    box: float = 19
    step: float = 35
    lone_step: float = 65  # a team that has the unit to itself cannot hide its own waits
    refill: float = 0.42  # these three make up the time that a slot takes to go round
    holding: float = 2.5
    latency: float = 950
    narrow_read: float = 3.2  # more for reading across the narrowest panels
    overlap: float = 0.17  # how much of the copies' time shows even when they are not the busiest
    tile: float = 220
    stored_byte: float = 0.014
    box_row: float = 0.99  # for each row of a piece of results
    lane_row: float = 1.9
    chip_row: float = 0.0051  # the cache's bandwidth, over all units
    chip_line: float = 0.0058
    chip_straddle: float = 0.0058
    unshared: float = 1.2  # more for an operand that no other unit wants at the same time
    chip_power: float = 0.004  # traffic that is hidden still costs power, and so clock speed
    memory: float = 1.2  # against the nominal bandwidth
    memory_sharpness: float = 3.4
    first_step: float = 0.17  # nothing hides the first step's copies
    team: float = 160
    start: float = 2800
    cluster: float = 3100  # to launch as one
    combine: float = 1200  # for the second kernel of a split
    combine_share: float = 0.64
    partial_byte: float = 0.00056


WEIGHTS = Weights()
# In lockstep, in cycles. These are estimates, and no fit.
_LATENCY, _BARRIER, _ASYNCHRONOUS_ACCESS, _ACCESS, _MASK = 800, 150, 2, 4, 1

# On a CPU: what parking the sums adds to a step's depth, the share of a prefetched panel's time that shows, and cycles.
_PARKING, _UNHIDDEN, _CPU_TILE = 4, 0.1, 200


def _busiest(sharpness: float, *cycles: float) -> float:
    return math.pow(sum(math.pow(value, sharpness) for value in cycles), 1 / sharpness)


@dataclass(frozen=True)
class _Copy:
    """What it takes to stage one tile."""

    rows: float = 0
    lines: float = 0
    clipped_rows: float = 0
    stepped_rows: float = 0
    pixel_rows: float = 0
    straddles: float = 0  # how often a row lies across two cache lines
    boxes: float = 0
    by_lanes: float = 0

    @staticmethod
    def of(operand: Staged, sizes: Sizes) -> _Copy:
        layout = operand.layout
        if operand.copy is None:
            return _Copy(by_lanes=1000 + layout.size / 2)
        tensor_map, panels = operand.copy.tensor_map, [(start, x.box[0]) for start, x in operand.panel_maps]
        rows = layout.major if operand.halo else min(layout.major, 2 * tensor_map.box[1])
        # Steps of the depth share one tile's clipping, but the workgroup with the last rows or columns has it all.
        extent, run = int(tensor_map.extents[0].evaluate(sizes)), operand.copy.minor
        period = math.inf if run.blocked or len(run.loops) < 2 else max(1, run.shape[-1].evaluate(sizes))
        last = (extent - 1) // layout.minor * layout.minor
        clipped = sum((last + start) % period < extent < (last + start) % period + width for start, width in panels)
        share = layout.minor / (last + layout.minor) if operand.needs_zeros else 1
        size = operand.value.dtype.bytes
        grain = math.gcd(LINE_BYTES, *(step.alignment * size for step in (*tensor_map.strides[1:], run.inner_extent)))
        return _Copy(
            rows=rows * len(panels),
            lines=rows * sum(width for _, width in panels) * size / LINE_BYTES,
            clipped_rows=rows * clipped * share,
            stepped_rows=rows * len(panels) * (max(tensor_map.steps) > 1),
            straddles=rows * sum(max(0, width * size - grain) for _, width in panels) / LINE_BYTES,
            pixel_rows=rows * len(panels) * bool(tensor_map.corners),
            boxes=len(panels) * (len(operand.halo.boxes) if operand.halo else 1),
        )

    def chip_cycles(self, weights: Weights) -> float:
        return self.rows * weights.chip_row + self.lines * weights.chip_line + self.straddles * weights.chip_straddle

    def cycles(self, weights: Weights) -> float:
        rows = self.clipped_rows * weights.clipped_row + self.stepped_rows * weights.stepped_row
        rows += self.rows * weights.row + self.lines * weights.line + self.pixel_rows * weights.pixel_row
        return rows + self.straddles * weights.straddle + self.boxes * weights.box + self.by_lanes


class Estimate:
    """One schedule of `dispatch` at given sizes."""

    def __init__(self, dispatch: Dispatch, schedule: ContractionSchedule, sizes: Sizes) -> None:
        value = functools.partial(count_at, sizes=sizes)
        assert dispatch.contraction
        self.schedule, self.target, self.config = schedule, schedule.target, schedule.config
        self.rows, self.columns, self.depth = (value(run.extent) for run in schedule.runs)
        self.results = value(trip_count(dispatch.loops))
        cluster, (height, width) = self.config.cluster, self.config.workgroup
        self.row_tiles, self.column_tiles = -(-self.rows // (height * cluster)) * cluster, -(-self.columns // width)
        self.tiles = value(trip_count(schedule.contraction.batch)) * self.row_tiles * self.column_tiles
        self.is_static = not sizes
        self.products = 1 + len(schedule.contraction.twins)
        self.taps = schedule.taps_per_halo
        self.steps = -(-self.depth // (self.config.reduction * self.taps))
        self.traffic = sum(value(buffer.size) * buffer.dtype.bytes for buffer in dispatch.parameters)
        self.border_share, self.borders = 0.0, 0
        if not self.target.copy_engine:
            return
        self.copies = [_Copy.of(operand, sizes) for operand in schedule.operands]
        self.staged_bytes = schedule.operands[0].bytes / self.taps + schedule.operands[1].bytes * self.products
        self.result_bytes = height * width * sum(x.buffer.dtype.bytes for x in schedule.dispatch.results)
        piece = schedule.result_pieces[0]
        self.result_rows = sum(height * width / (x.layout.panel_width if x else 8) for x in schedule.result_pieces)
        self.narrow_operands = [
            x.layout.panel_width * x.value.dtype.bytes == 32 and x.minor_axis == 0 for x in schedule.operands
        ]
        self.has_box_store = bool(piece and piece.copy)
        self.halves_panels = self.config.cluster > 1 and schedule.operands[1].minor_axis == 0 and width % 64 != 0
        self.teams = schedule.consumer_subgroups // 4
        self.instruction = schedule.matrix
        tiles_read = [x for x in scalar.loads(*schedule.dispatch.values) if x.symbols >= set(dispatch.loops)]
        slowness = {0: 1 / 4, 1: 1 / 24}.get(self.config.epilogue_stages, 1 / 64)
        self.epilogue_reads = len(tiles_read) * height * width * slowness
        whole, covered = (value(trip_count(x.depth)) for x in (dispatch.contraction, schedule.contraction))
        self.border_share = whole / covered - 1
        self.borders = len(peel_borders(dispatch.contraction, self.config.patch)) - 1

    def cycles(self, splits: int, share: float = 1, weights: Weights = WEIGHTS) -> float:
        """For `share` of the rows, with the reduction in `splits` parts."""
        target, tiles, steps = self.target, math.ceil(self.tiles * share) * splits, -(-self.steps // splits)
        partial_bytes = 4 * self.results * share * splits if self.schedule.dispatch.split else 0
        moving = self.traffic * share / target.memory_bytes_per_cycle
        if target.is_cpu:
            computing = self._cpu_tiles(tiles, steps)
            combining = partial_bytes and target.launch_cycles + partial_bytes / target.memory_bytes_per_cycle
            return _busiest(4, computing, moving / 4) + combining
        combining = (
            partial_bytes and weights.combine + weights.combine_share * splits + weights.partial_byte * partial_bytes
        )
        if target.works_in_lockstep:
            total = _busiest(weights.memory_sharpness, self._lockstep_tiles(tiles, steps), moving * weights.memory)
            launches = target.launch_cycles * (2 if partial_bytes else 1)
            return total + launches + 2 * partial_bytes / target.memory_bytes_per_cycle
        total = self._gpu_tiles(tiles, steps * self.taps, moving * weights.memory, weights)
        return total * (1 + 3 * self.border_share) + combining * (1 + self.borders) + weights.start * self.borders

    def _cpu_tiles(self, tiles: int, steps: int) -> float:
        config, target, (left, right) = self.config, self.target, self.schedule.operands
        rows, depth = self.rows / self.row_tiles, self.depth / self.steps
        columns = -(-self.columns // config.subgroup[1]) * config.subgroup[1] / self.column_tiles
        fetching = depth * 4 / target.cache_bytes_per_cycle  # one row or column
        step = rows * columns * (depth + _PARKING) / target.products_per_cycle
        # Packing cannot hide behind arithmetic, as prefetches do.
        is_ragged = left.layout.minor % target.float_vector and left.minor_axis == 0  # and so is packed in pieces
        step += fetching * rows * (0 if left.is_in_place else 4 if is_ragged else 1)
        step += fetching * columns * (_UNHIDDEN if right.is_in_place else 1)
        if rows * depth * steps * 4 > target.staging_bytes:  # the next tile no longer finds the rows in cache
            step += fetching * rows * _UNHIDDEN
        if steps > 1 and config.grid[1] > 1:  # it jumps between the panels
            step += _CPU_TILE * config.grid[1]
        # Threads steal work, so the last one finishes only part of a tile late. Nothing prefetches their first panels.
        turns = max(-(-tiles // target.units), tiles / target.units + 0.25 * (target.units > 1))
        return turns * (steps * step + _CPU_TILE) + 2 * fetching * config.subgroup[1]

    def _lockstep_tiles(self, tiles: int, steps: int) -> float:
        schedule, config, target, matrix = self.schedule, self.config, self.target, self.schedule.matrix
        results = self.products * math.prod(config.workgroup)
        arithmetic = results * config.reduction / (matrix or target).products_per_cycle
        arithmetic *= 1 if matrix else 1 + 6 / config.subgroup[0] + 6 / config.subgroup[1]
        staging = copying = fetching = 0.0
        sides = zip(schedule.operands, (1, self.products), config.grid[::-1], strict=True)
        for operand, count, readers in sides:
            size, loads = count * operand.layout.size * operand.value.dtype.bytes, scalar.loads(operand.value)
            staging += size * (1 + readers * (4 if schedule.is_read_singly(operand) else 1)) / LINE_BYTES
            each = _ASYNCHRONOUS_ACCESS if operand.is_copied_asynchronously(target) else _ACCESS
            accesses = size / operand.access_bytes / target.lanes
            copying += accesses * sum(each + _MASK * len(load.map.bounds) for load in loads)
            is_in_half_lines = operand.layout.panel_width * operand.value.dtype.bytes < LINE_BYTES // 2
            fetching += size * (1 + is_in_half_lines) / target.cache_bytes_per_cycle
        waves = -(-tiles // target.units)
        together = min(waves, config.occupancy)  # they hide each other's waits
        busy = _busiest(4, arithmetic + copying, staging, fetching) + _BARRIER / together
        step = max(busy, _LATENCY / (config.stages - 1) / together)
        return waves * (steps * step + (2 * _LATENCY + results / 16) / together)

    def _gpu_tiles(self, tiles: int, steps: int, moving: float, weights: Weights) -> float:
        config, target = self.config, self.target
        (height, width), depth = config.workgroup, config.reduction
        arithmetic = self.products * height * width * depth / (self.instruction or target).products_per_cycle
        if self.instruction:
            sides = zip((self.instruction.rows, config.subgroup[1]), self.narrow_operands, strict=True)
            per_instruction = (
                sum(count * (1 + weights.narrow_read * is_narrow) for count, is_narrow in sides) * depth * 2
            )
            reading = self.products * height // self.instruction.rows * config.grid[1] * per_instruction
        else:
            arithmetic, reading = arithmetic * (1 + 6 / config.subgroup[0] + 6 / config.subgroup[1]), 0
        left, right = self.copies
        copying = left.cycles(weights) / self.taps + right.cycles(weights) * self.products
        copying *= 2 if self.halves_panels else 1  # the multicast of a narrow panel is slow
        staging = (reading + weights.staged_write * self.staged_bytes) / LINE_BYTES

        waves = -(-tiles // target.units)
        together = min(waves, config.occupancy)
        waiting = weights.lone_step if self.teams * together == 1 else weights.step
        # A slot goes round: it is filled, waits for its data, is read, and is held for one more step.
        starving = (
            (weights.latency + weights.refill * copying + weights.holding * arithmetic * together)
            / config.stages
            / together
        )
        step = (
            max(max(arithmetic, reading / LINE_BYTES) + waiting, staging, copying, starving) + weights.overlap * copying
        )
        storing = self.result_bytes * weights.stored_byte + self.result_rows * (
            weights.box_row if self.has_box_store else weights.lane_row
        )
        epilogue = weights.tile + (storing + self.epilogue_reads) / math.sqrt(self.teams / 2)
        computing = waves * steps * step + (waves - 1) * epilogue
        # Units that ask for the same tile at the same time are partly served together.
        alone = [1 + weights.unshared / count for count in (self.column_tiles, self.row_tiles)]
        per_step = (
            left.chip_cycles(weights) * alone[0] / self.taps
            + right.chip_cycles(weights) * self.products * alone[1] / config.cluster
        )
        fetching = tiles * steps * per_step
        busiest = _busiest(weights.memory_sharpness, computing, moving, fetching) + weights.chip_power * fetching
        start = (
            weights.start
            + weights.team * self.teams
            + weights.first_step * (left.cycles(weights) + right.cycles(weights))
        )
        return start + busiest + epilogue + weights.cluster * (config.cluster > 1)

    def trimmed(self, splits: int) -> LoweringConfig:
        """The config with no more stages than a workgroup uses. Each takes time to set up, and room from neighbours."""
        config, tiles = dataclasses.replace(self.config, splits=splits), -(-self.tiles * splits // self.target.units)
        if not self.is_static:
            return config
        fills = tiles * -(-self.steps // splits) * self.taps
        config = dataclasses.replace(config, stages=min(config.stages, max(2, fills)))
        if tiles > 1 or not self.target.copy_engine or not self.instruction:
            return config
        across = max((config.subgroup[1] // x.layout.minor for x in self.schedule.result_pieces if x), default=0)
        return dataclasses.replace(
            config,
            store_stages=min(config.store_stages, across * config.subgroup[0] // self.instruction.rows),
            epilogue_stages=min(config.epilogue_stages, 1),
            vector_stages=min(config.vector_stages, 1),
        )

    def split_counts(self, share: float = 1) -> list[int]:
        """The counts worth comparing: those that just fill a whole number of waves, or part of one."""
        room = self.target.units / math.ceil(self.tiles * share)
        counts = {int(room * waves) for waves in (1 / 8, 1 / 4, 1 / 2, 1, 2, 3, 4)}
        return sorted(count for count in counts if 1 < count <= self.steps * self.taps // 2 and count <= self.steps)
