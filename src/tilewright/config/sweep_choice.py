"""Which config a sweep gets. On a GPU memory is its only limit, so rules timed on an H100 replace a cost model."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any

from tilewright.buffers import Buffer
from tilewright.config.cpu_sweep_choice import choose_cpu_config
from tilewright.config.lowering import LoweringConfig, Pair
from tilewright.config.staged import LINE_BYTES
from tilewright.config.sweep import MOST_HELD, Sweep, SweepSchedule, is_aligned
from tilewright.dispatch.ir import Dispatch, buffer_of
from tilewright.dispatch.jamming import innermost_window, outer_window, unroll_and_jam
from tilewright.dispatch.splitting import short_contiguous_loops, split_sweep
from tilewright.graph import scalar
from tilewright.graph.ir import REPLACE
from tilewright.indexing.expression import Symbol
from tilewright.indexing.loops import Run
from tilewright.indexing.maps import count_at, flat_position, trip_count
from tilewright.targets import Target

_LONGEST_JAM, _PATCH = 8, 16  # results that a lane takes along a window, and in a rectangle
_STEPS_AT_ONCE, _LEAST_ELEMENTS_AT_ONCE = 4, 16
_NARROW_VECTOR, _BYTES_AT_ONCE = 4, 64  # of one lane and one operand, down a long column
_LONG_SHARE = 128  # steps
_TRANSPOSED_RUN = (
    32  # results that neighbouring lanes store together, before others take the next elements of the loads
)
_GPU_THREADS, _MOST_GPU_THREADS = 256, 512
_GPU_THREADS_PER_UNIT = 1024  # enough loads in flight to use the memory's bandwidth
_LEAST_SPLIT, _LEAST_SHARE = 32, 8  # steps of a reduction that repay a second launch, and of each share then
_HELD_REGISTERS = 96  # of a lane, for the rows of all operands and one more that is being worked on


def choose_sweep_config(
    dispatch: Dispatch, target: Target, sizes: Mapping[Symbol, int], splits: int | None
) -> LoweringConfig:
    least_splits = 1
    if splits != 1 and short_contiguous_loops(dispatch):
        dispatch, least_splits = split_sweep(dispatch, 1)[0], 2
    jam = _jam_factors(dispatch)
    sweep = Sweep(unroll_and_jam(dispatch, jam))
    if target.is_cpu:
        config = choose_cpu_config(sweep, target, sizes, jam)
        return dataclasses.replace(config, splits=splits or max(least_splits, config.splits))
    work = _Work(sweep, target, sizes, jam)
    if sweep.vector_axis:
        config = work.along_columns()
    else:
        config = work.along_rows()
        if jam == (1, 1) and (splits or max(least_splits, config.splits)) > 1 and work.width >= _NARROW_VECTOR:
            config = work.down_long_columns()
        elif (splits or config.splits) == 1:
            config = _in_patches(dispatch, target) or config
    splits = splits or max(least_splits, config.splits)
    if config.stages == 1 and jam == (1, 1):
        config = dataclasses.replace(config, stages=work.steps_at_once(splits))
    return dataclasses.replace(config, splits=splits)


def _config(vector: Pair, axis: int, lanes: Pair, threads: Pair, **others: Any) -> LoweringConfig:
    """`vector` is its width and the padding along it. `lanes` are those of a subgroup, and `threads` of a workgroup."""
    thread, padding = (((x, 1), (1, x))[axis] for x in vector)
    workgroup, subgroup = ((counts[0] * thread[0], counts[1] * thread[1]) for counts in (threads, lanes))
    return LoweringConfig(workgroup, workgroup[1], subgroup, thread, (*padding, 1), **others)


class _Work:
    """A sweep's size in vectors, and the ways to spread it."""

    def __init__(self, sweep: Sweep, target: Target, sizes: Mapping[Symbol, int], jam: Pair) -> None:
        self.sweep, self.target, self.sizes, self.jam = sweep, target, sizes, jam
        self.vector = self.width, padding = _vector(sweep, target, jam)
        if self._is_bound_by_latency():
            self.vector = self.width, padding = _NARROW_VECTOR, _NARROW_VECTOR
        self.length = max(count_at(trip_count(x.loops), sizes) for x in sweep.passes)
        self.rows = self._row_count(*((1, 1) if sweep.vector_axis else (self.width, padding)))
        self.columns = -(-self.length // self.width) if sweep.vector_axis else self.length
        self.element_bytes = max(2, min((x.dtype.bytes for x in _streams(sweep)), default=0))
        self.spare = target.units * _GPU_THREADS_PER_UNIT / self.rows  # threads that each row could keep busy

    def _is_bound_by_latency(self) -> bool:
        """Norms of a few short rows are over sooner with more lanes and narrower vectors."""
        sweep, units = self.sweep, self.target.units
        if self.target.is_cpu or not sweep.reads_rows_again or not sweep.columns or not sweep.vector_axis:
            return False
        rows, length = (count_at(trip_count(loops), self.sizes) for loops in (sweep.rows, sweep.columns))
        return self.width > _NARROW_VECTOR and rows <= units and length <= _NARROW_VECTOR * _GPU_THREADS

    def _row_count(self, at_once: int, padding: int) -> int:
        return -(-count_at(Run(self.sweep.rows, padding).extent, self.sizes) // at_once)

    def _splits(self, across: int) -> int:
        steps = self.columns * self.jam[1] // across
        return max(1, min(int(self.spare / across), steps // _LEAST_SHARE)) if steps >= _LEAST_SPLIT else 1

    def along_columns(self) -> LoweringConfig:
        lanes, units, threads = self.target.lanes, self.target.units, _GPU_THREADS
        holding = _threads_to_hold(self.sweep, self.length)
        # One subgroup needs no barrier, so a row that it can hold gets no more.
        busy = 1 if 0 < holding <= lanes else _power_of_two(min(self.spare, self.columns / 2))
        across = max(min(_power_of_two(self.columns), threads, max(lanes, busy)), holding)
        if holding and self.sweep.columns:  # a few rows should still spread over all units, or further over their lanes
            is_few = self.rows <= units and self.columns <= _MOST_GPU_THREADS
            # With several operands too, one vector of each is the better share, as it leaves room for more rows.
            is_short = len(_streams(self.sweep)) > 1 and self.columns in range(0, _GPU_THREADS // 2 + 1, lanes)
            if self.columns > lanes and (is_few or is_short):
                across = -(-self.columns // lanes) * lanes
            threads = max(lanes, min(threads, _power_of_two(self.rows * across / units)))
        grid = lanes // min(across, lanes), min(across, lanes)
        return _config(self.vector, 1, grid, (max(1, threads // across), across), splits=self._splits(across))

    def along_rows(self) -> LoweringConfig:
        # Neighbouring lanes take a line of the cache, or if there is too little work for that, a sector.
        is_little = self.rows * self.columns < self.target.units * _GPU_THREADS
        least_down = min(2 if is_little else 8, _power_of_two(self.rows))
        across = min(_power_of_two(min(self.spare / 2, self.columns / 6)), _GPU_THREADS // least_down)
        across = across if self.sweep.reductions else 1  # the columns of ordered updates are one thread's
        occupancy = 1 if self.jam == (1, 1) else 2
        return self._by_rows(self.vector, _GPU_THREADS // across, occupancy=occupancy, splits=self._splits(across))

    def _by_rows(self, vector: Pair, down: int, **others: Any) -> LoweringConfig:
        lanes = min(self.target.lanes, down), self.target.lanes // min(self.target.lanes, down)
        return _config(vector, 0, lanes, (down, _GPU_THREADS // down), jam=self.jam, **others)

    def down_long_columns(self) -> LoweringConfig:
        """Few workgroups with narrow vectors leave little to combine. Rows that are not whole lines stay together."""
        lanes, streams = self.target.lanes, _streams(self.sweep)
        size, inner = self.element_bytes, self.sweep.rows[-1].extent.constant or 0
        width = padding = _NARROW_VECTOR
        down = min(LINE_BYTES // (width * size), _power_of_two(self._row_count(width, width)))
        if inner * size % LINE_BYTES and inner * size > LINE_BYTES and inner <= lanes * self.width:
            width = width if inner <= lanes * width else self.width
            down = _power_of_two(inner / width)
            padding = down * width
        stages, tiles = max(1, _BYTES_AT_ONCE // (width * size)), self._row_count(width * down, padding)
        steps = self.length // (_GPU_THREADS // down)
        per_unit = 4 if len(streams) == 1 and steps * tiles >= 4 * self.target.units * _LONG_SHARE else 2
        splits = max(1, min(per_unit * self.target.units // tiles, steps // stages))
        return self._by_rows((width, padding), down, stages=stages, splits=splits)

    def steps_at_once(self, splits: int) -> int:
        """LLVM unrolls only loops of a known length, and moves no load above a store."""
        sweep = self.sweep
        carries_several = any(len(node.children) > 1 for node in sweep.reductions)
        if not sweep.reductions or not (carries_several or splits > 1 or sweep.columns):
            return _STEPS_AT_ONCE if carries_several else 1
        fills_a_unit = sweep.reads_rows_again and 2 * self.length * self.element_bytes > self.target.staging_bytes
        return max(_STEPS_AT_ONCE * (1 + fills_a_unit), _LEAST_ELEMENTS_AT_ONCE // self.width)


def _in_patches(dispatch: Dispatch, target: Target) -> LoweringConfig | None:
    """For a 16-bit depthwise filter. The cache is too small to share rows among lanes, so each takes a rectangle."""
    if not (window := innermost_window(dispatch)) or not (down := outer_window(dispatch)):
        return None
    sweep, count = Sweep(dispatch), trip_count(dispatch.loops).constant or 0
    height, taps = (loop.extent.constant or 0 for loop in sweep.reductions[0].loops)
    width = _NARROW_VECTOR if taps == 3 else 2  # registers are short
    is_filter = sweep.reductions[0].combiner == "add" and 3 <= min(height, taps) <= max(height, taps) <= _LONGEST_JAM
    is_narrow = all(x.dtype.bytes == 2 for x in _streams(sweep)) and sweep.rows[-1].extent.alignment % width == 0
    if not is_filter or not is_narrow or sweep.rows[-1] in (down, window[0]):
        return None
    sides = (_divisors(loop) for loop in (down, window[0]))
    patches = (x for x in itertools.product(*sides) if x[0] * x[1] <= _PATCH)
    rows, columns = min(patches, key=lambda x: (x[0] + height - 1) * (x[1] + taps - 1) / (x[0] * x[1]))
    if min(rows, columns) == 1 or count < target.units * _GPU_THREADS * _PATCH * width:
        return None
    config = _config((width, width), 0, (target.lanes, 1), (_GPU_THREADS // 2, 1), stages=height, occupancy=4)
    return dataclasses.replace(config, jam=(columns, taps), jam_height=rows)


def _divisors(loop: Symbol) -> list[int]:
    return [n for n in range(1, _LONGEST_JAM + 1) if loop.extent.alignment % n == 0]


def _streams(sweep: Sweep) -> set[Buffer]:
    """What the reductions read a different part of in each row."""
    return {buffer_of(load) for load in scalar.loads(*sweep.reductions) if load.symbols > set(sweep.rows)}


def with_usual_threads(schedule: SweepSchedule) -> SweepSchedule:
    """Sweeps that share a launch need equal workgroups, so a small one takes more rows."""
    config, usual = schedule.config, _GPU_THREADS // schedule.target.lanes
    if schedule.subgroups >= usual:
        return schedule
    across = _power_of_two(config.grid[1])
    workgroup = usual // across * config.subgroup[0], across * config.subgroup[1]
    return dataclasses.replace(
        schedule, config=dataclasses.replace(config, workgroup=workgroup, reduction=workgroup[1])
    )


def _power_of_two(least: float) -> int:
    return 1 << max(0, math.ceil(least) - 1).bit_length()


def _jam_factors(dispatch: Dispatch) -> Pair:
    sweep, window = Sweep(dispatch), innermost_window(dispatch)
    if not window or sweep.vector_axis or window[0] is sweep.rows[-1]:
        return 1, 1
    results, taps = (max(_divisors(loop)) for loop in window)
    keeps_a_loop = len(sweep.reductions[0].loops) > 1 or window[1].extent.constant != taps
    return (results, taps) if results > 1 and taps > 1 and keeps_a_loop else (1, 1)


def _threads_to_hold(sweep: Sweep, length: int) -> int:
    """Enough for a row that is read again to stay in registers, or else so many that few rows share the cache."""
    if not sweep.reads_rows_again:
        return 0
    return min(_MOST_GPU_THREADS, _power_of_two(length / min(MOST_HELD, _HELD_REGISTERS / (len(_streams(sweep)) + 1))))


def _vector(sweep: Sweep, target: Target, jam: Pair) -> Pair:
    """The width of a vector, and the multiple that the loop along it is padded to."""
    dispatch, axis, along = sweep.dispatch, sweep.vector_axis, sweep.along
    is_atomic = any(result.combiner not in (None, REPLACE) for result in dispatch.results)
    if not along or sweep.searches or sweep.scatters or is_atomic:  # atomic updates coalesce only without vectors
        return 1, 1
    inner = along[-1].extent.constant
    read = [buffer_of(load) for load in scalar.loads(*sweep.reductions)]
    buffers = read if read and not sweep.columns else dispatch.parameters
    width = target.vector_bytes // max(2, min(buffer.dtype.bytes for buffer in buffers))
    full = (x.map.indices[0] for x, _ in sweep.vector_accesses if x.symbols.issuperset(dispatch.loops))
    is_flat = all(offset is flat_position(dispatch.loops) for offset in full) and len(along) > 1
    if inner and inner % width and is_flat and not sweep.reductions and not any(x.combiner for x in dispatch.results):
        return width, 1  # vectors run on from one row into the next, so that the full tensors keep wide accesses
    while axis and inner and width > 1 and not _has_aligned_streams(sweep, width):
        width //= 2  # a vector cut into elements would leave gaps between neighbouring lanes
    width = width if jam[0] <= 2 else min(width, target.float_vector)  # registers are short
    while inner and width > 1 and (width >= 2 * inner or (width > target.float_vector and -inner % width > inner / 8)):
        width //= 2
    return width, _TRANSPOSED_RUN if sweep.transposed and (inner or math.inf) > _TRANSPOSED_RUN else width


def _has_aligned_streams(sweep: Sweep, width: int) -> bool:
    """All stores count. The cache makes up for cut loads, as long as some of those of a row's own are whole."""
    stores = [result.destination for result in sweep.dispatch.results]
    own = [x for x in sweep.vector_accesses if x[0].symbols > set(sweep.rows)]
    aligned = {access: is_aligned(access, loop, width) for access, loop in own}
    return all(aligned.get(store, True) for store in stores) and any(aligned.values() or [True])
