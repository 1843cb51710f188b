"""Estimates the time of a contraction's config, in cycles. Only the ranking matters.

On a GPU a step takes as long as its busiest resource: the matrix unit, the bandwidth of staged memory, or the copy
engine, which pays by the row and by the box. Tiles add their epilogues, waves round the tiles up,
and the whole cannot beat the memory's bandwidth.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from tilewright.config.contraction import ContractionSchedule, Staged
from tilewright.dispatch.ir import Dispatch
from tilewright.dispatch.splitting import peel_borders
from tilewright.graph import scalar
from tilewright.indexing.expression import Index, Symbol
from tilewright.indexing.maps import trip_count

Sizes = Mapping[Symbol, int]

_LINE_BYTES = 128


@dataclass(frozen=True)
class Weights:
    """In cycles, or as factors. They are a least-squares fit to timings on an H100."""

    staged_write: float = 0.73  # against a read of the same bytes
    row: float = 0.5
    line: float = 0.5
    clipped_row: float = 4.5  # more for a row that runs past the end of its axis
    stepped_row: float = 0.5
    box: float = 38
    multicast: float = 0.84
    step: float = 5
    lone_step: float = 50  # a team that has the unit to itself cannot hide its own waits
    latency: float = 1400
    sharpness: float = 8.0  # how far the busiest resource hides the others
    tile: float = 90
    box_store: float = 0.028  # for each byte of results
    lane_store: float = 0.06
    hidden_epilogue: float = 0.7  # what remains of it when two workgroups share a unit
    chip_line: float = 0.017  # the cache's bandwidth, over all units
    memory: float = 1.2
    memory_sharpness: float = 3.0
    start: float = 2600
    first_fill: float = 0.4
    cluster: float = 2900
    combine: float = 1800
    combine_share: float = 8
    partial_byte: float = 0.0005


WEIGHTS = Weights()


def _busiest(sharpness: float, *cycles: float) -> float:
    return math.pow(sum(math.pow(value, sharpness) for value in cycles), 1 / sharpness)


@dataclass(frozen=True)
class _Copy:
    """What it takes to stage one tile."""

    rows: float = 0
    lines: float = 0
    clipped_rows: float = 0
    stepped_rows: float = 0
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
        extent, run = int(tensor_map.extents[0].evaluate(sizes)), operand.runs[operand.minor_axis]
        period = math.inf if run.blocked or len(run.loops) < 2 else max(1, run.shape[-1].evaluate(sizes))
        last = (extent - 1) // layout.minor * layout.minor
        clipped = sum((last + start) % period < extent < (last + start) % period + width for start, width in panels)
        share = layout.minor / (last + layout.minor) if operand.needs_zeros else 1
        return _Copy(
            rows=rows * len(panels),
            lines=rows * sum(width for _, width in panels) * operand.value.dtype.bytes / _LINE_BYTES,
            clipped_rows=rows * clipped * share,
            stepped_rows=rows * len(panels) * (max(tensor_map.steps) > 1),
            boxes=len(panels) * (len(operand.halo.boxes) if operand.halo else 1),
        )

    def cycles(self, weights: Weights) -> float:
        rows = (
            self.rows * weights.row + self.clipped_rows * weights.clipped_row + self.stepped_rows * weights.stepped_row
        )
        return rows + self.lines * weights.line + self.boxes * weights.box + self.by_lanes


class Estimate:
    """One schedule of `dispatch` at given sizes."""

    def __init__(self, dispatch: Dispatch, schedule: ContractionSchedule, sizes: Sizes) -> None:
        def value(index: Index) -> int:
            return max(1, int(index.evaluate(sizes)))

        assert dispatch.contraction
        self.schedule, self.target, self.config = schedule, schedule.target, schedule.config
        self.rows, self.columns, self.depth = (value(run.extent) for run in schedule.runs)
        self.results = value(trip_count(dispatch.loops))
        cluster, (height, width) = self.config.cluster, self.config.workgroup
        self.row_tiles, self.column_tiles = -(-self.rows // (height * cluster)) * cluster, -(-self.columns // width)
        self.tiles = value(trip_count(schedule.contraction.batch)) * self.row_tiles * self.column_tiles
        self.taps = schedule.taps_per_halo
        self.steps = -(-self.depth // (self.config.reduction * self.taps))
        self.traffic = sum(value(buffer.size) * buffer.dtype.bytes for buffer in dispatch.parameters)
        if self.target.is_cpu:
            return
        self.copies = [_Copy.of(operand, sizes) for operand in schedule.operands]
        self.staged_bytes = schedule.operands[0].bytes / self.taps + schedule.operands[1].bytes
        self.result_bytes = height * width * schedule.dispatch.results[0].buffer.dtype.bytes
        self.has_box_store = bool(schedule.result_piece and schedule.result_piece.copy)
        self.teams = schedule.consumer_subgroups // 4
        self.instruction = self.target.matrix_for(schedule.contraction.left.dtype)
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
        if target.is_cpu:  # threads steal work, so the last one finishes only part of a tile late
            computing = self._cpu_tile(steps) * max(-(-tiles // target.units), tiles / target.units + 0.25)
            combining = partial_bytes and target.launch_cycles + partial_bytes / target.memory_bytes_per_cycle
            return _busiest(4, computing, moving / 4) + combining
        combining = (
            partial_bytes and weights.combine + weights.combine_share * splits + weights.partial_byte * partial_bytes
        )
        total = self._gpu_tiles(tiles, steps * self.taps, moving * weights.memory, weights)
        return total * (1 + 3 * self.border_share) + combining * (1 + self.borders) + weights.start * self.borders

    def _cpu_tile(self, steps: int) -> float:
        config, target = self.config, self.target
        rows, depth = self.rows / self.row_tiles, self.depth / self.steps
        columns = -(-self.columns // config.subgroup[1]) * config.subgroup[1] / self.column_tiles
        step = rows * columns * (depth + 8) / target.products_per_cycle
        for operand, count in zip(self.schedule.operands, (rows, columns), strict=True):
            exposed = 0.3 if self.schedule.is_read_in_place(operand) else 1  # packing cannot hide behind arithmetic
            step += exposed * count * depth * 4 / target.cache_bytes_per_cycle
        return steps * step + 200

    def _gpu_tiles(self, tiles: int, steps: int, moving: float, weights: Weights) -> float:
        config, target = self.config, self.target
        (height, width), depth = config.workgroup, config.reduction
        arithmetic = height * width * depth / (self.instruction or target).products_per_cycle
        if self.instruction:
            reading = (
                height
                // self.instruction.rows
                * config.grid[1]
                * (self.instruction.rows + config.subgroup[1])
                * depth
                * 2
            )
        else:
            arithmetic, reading = arithmetic * (1 + 6 / config.subgroup[0] + 6 / config.subgroup[1]), 0
        left, right = self.copies
        shared = weights.multicast if config.cluster > 1 else 1
        copying = left.cycles(weights) / self.taps + right.cycles(weights) * shared
        staging = (reading + weights.staged_write * self.staged_bytes) / _LINE_BYTES

        waves = -(-tiles // target.units)
        together = min(waves, config.occupancy)
        waiting = weights.lone_step if self.teams * together == 1 else weights.step
        starving = weights.latency / (config.stages - 1) / together
        step = _busiest(weights.sharpness, max(arithmetic, reading / _LINE_BYTES) + waiting, staging, copying, starving)
        storing = self.result_bytes * (weights.box_store if self.has_box_store else weights.lane_store)
        epilogue = weights.tile + (storing + self.epilogue_reads) / math.sqrt(self.teams / 2)
        computing = waves * steps * step + (waves - 1) * epilogue * (weights.hidden_epilogue if together > 1 else 1)
        lines = (left.rows + left.lines) / 2 / self.taps + (right.rows + right.lines) / 2 * shared
        busiest = _busiest(weights.memory_sharpness, computing, moving, tiles * steps * lines * weights.chip_line)
        first_fill = weights.first_fill * (left.cycles(weights) + right.cycles(weights))
        return weights.start + first_fill + busiest + epilogue + weights.cluster * (config.cluster > 1)

    def split_counts(self, share: float = 1) -> list[int]:
        """The counts worth comparing: those that just fill a whole number of waves, or part of one."""
        room = self.target.units / math.ceil(self.tiles * share)
        counts = {int(room * waves) for waves in (1 / 8, 1 / 4, 1 / 2, 1, 2, 3, 4)}
        return sorted(count for count in counts if 1 < count <= self.steps * self.taps // 2 and count <= self.steps)
