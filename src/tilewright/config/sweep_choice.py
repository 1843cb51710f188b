"""Which config a sweep gets. Memory is its only limit, so a few rules take the place of a cost model."""

import dataclasses
import functools
import math
from collections.abc import Mapping

from tilewright.config.lowering import LoweringConfig, Pair
from tilewright.config.sweep import MOST_HELD, Sweep, SweepSchedule, is_aligned
from tilewright.dispatch.ir import Dispatch, buffer_of
from tilewright.dispatch.jamming import innermost_window, unroll_and_jam
from tilewright.dispatch.splitting import short_contiguous_loops, split_sweep
from tilewright.graph import scalar
from tilewright.graph.folds import Search
from tilewright.graph.ir import REPLACE
from tilewright.indexing.expression import Symbol
from tilewright.indexing.loops import Run
from tilewright.indexing.maps import count_at, flat_position, trip_count
from tilewright.targets import Target

_LONGEST_JAM, _STEPS_AT_ONCE = 8, 4
_TRANSPOSED_RUN = (
    32  # results that neighbouring lanes store in a row; the next lanes take the next elements that they load
)
_GPU_THREADS, _MOST_GPU_THREADS = 256, 512
_GPU_THREADS_PER_UNIT = 1024  # enough loads in flight to use the memory's bandwidth
_LEAST_SPLIT, _LEAST_SHARE = 32, 8  # steps of a reduction that repay a second launch, and of each share then
_HELD_REGISTERS = 96  # of a lane, for the rows of all operands and one more that is being worked on
_CPU_ELEMENTS = 16384  # a workgroup should take a few microseconds, to repay handing it out


def choose_sweep_config(
    dispatch: Dispatch, target: Target, sizes: Mapping[Symbol, int], splits: int | None
) -> LoweringConfig:
    least_splits = 1
    if splits != 1 and short_contiguous_loops(dispatch):
        dispatch, least_splits = split_sweep(dispatch, 1)[0], 2
    value = functools.partial(count_at, sizes=sizes)
    jam = _jam_factors(dispatch)
    sweep = Sweep(unroll_and_jam(dispatch, jam))
    width, padding = _vector(sweep, target, jam)
    thread, padded = ((1, width), (1, padding)) if sweep.vector_axis else ((width, 1), (padding, 1))

    length = max(value(trip_count(x.loops)) for x in sweep.passes)
    row_vectors, column_vectors = -(-value(Run(sweep.rows, padded[0]).extent) // thread[0]), -(-length // thread[1])
    if target.is_cpu:
        subgroup = thread
        per_workgroup = min(
            _power_of_two(_CPU_ELEMENTS / (length * thread[0])),
            max(1, 1024 // (width * length) + row_vectors // target.units),
        )
        workgroup = thread[0] * _power_of_two(per_workgroup), thread[1]
        wanted_splits = min(4 * target.units // row_vectors, length * thread[0] // (4 * _CPU_ELEMENTS))
    else:
        spare = target.units * _GPU_THREADS_PER_UNIT / row_vectors  # threads that each row could keep busy
        threads = _GPU_THREADS
        if sweep.vector_axis:
            # One subgroup needs no barrier, so a row that it can hold gets no more.
            holding = _threads_to_hold(sweep, length)
            busy = 1 if 0 < holding <= target.lanes else _power_of_two(min(spare, column_vectors / 2))
            across = max(min(_power_of_two(column_vectors), _GPU_THREADS, max(target.lanes, busy)), holding)
            if holding and sweep.columns:  # a few rows should still spread over all units, or further over their lanes
                if row_vectors <= target.units and target.lanes < column_vectors <= _MOST_GPU_THREADS:
                    across = -(-column_vectors // target.lanes) * target.lanes
                threads = max(target.lanes, min(threads, _power_of_two(row_vectors * across / target.units)))
            lanes = target.lanes // min(across, target.lanes), min(across, target.lanes)
        else:
            # Neighbouring lanes take a line of the cache, or if there is too little work for that, a sector.
            is_little = row_vectors * column_vectors < target.units * _GPU_THREADS
            least_down = min(2 if is_little else 8, _power_of_two(row_vectors))
            across = min(_power_of_two(min(spare / 2, column_vectors / 6)), _GPU_THREADS // least_down)
            across = across if sweep.reductions else 1  # the columns of ordered updates are one thread's
            down = min(target.lanes, _GPU_THREADS // across)
            lanes = down, target.lanes // down
        subgroup = lanes[0] * thread[0], lanes[1] * thread[1]
        workgroup = max(1, threads // across) * thread[0], across * thread[1]
        wanted_splits = min(int(spare / across), column_vectors * jam[1] // across // _LEAST_SHARE)
        wanted_splits *= column_vectors * jam[1] >= across * _LEAST_SPLIT
    splits = splits or max(least_splits, wanted_splits)
    stages = _steps_at_once(sweep, target, width, workgroup[1] // thread[1], splits) if jam == (1, 1) else 1
    return LoweringConfig(
        workgroup,
        workgroup[1],
        subgroup,
        thread,
        (*padded, 1),
        jam=jam,
        stages=stages,
        splits=splits,
        occupancy=1 if jam == (1, 1) else 2,
    )


def _steps_at_once(sweep: Sweep, target: Target, width: int, threads: int, splits: int) -> int:
    """LLVM unrolls only loops of a known length, and moves no load above a store."""
    carries_several = any(len(node.children) > 1 for node in sweep.reductions)
    if target.is_cpu or not sweep.reductions or not (carries_several or splits > 1 or sweep.columns):
        return _STEPS_AT_ONCE if carries_several else 1
    return _STEPS_AT_ONCE * (2 if width < 4 or threads == _MOST_GPU_THREADS else 1)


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
    results, taps = (max(n for n in range(1, _LONGEST_JAM + 1) if loop.extent.alignment % n == 0) for loop in window)
    keeps_a_loop = len(sweep.reductions[0].loops) > 1 or window[1].extent.constant != taps
    return (results, taps) if results > 1 and taps > 1 and keeps_a_loop else (1, 1)


def _threads_to_hold(sweep: Sweep, length: int) -> int:
    """Enough for a row that is read again to stay in registers, or else so many that few rows share the cache."""
    if not sweep.reads_rows_again:
        return 0
    operands = {load.source for load in scalar.loads(*sweep.reductions) if load.symbols > set(sweep.rows)}
    return min(_MOST_GPU_THREADS, _power_of_two(length / min(MOST_HELD, _HELD_REGISTERS / (len(operands) + 1))))


def _vector(sweep: Sweep, target: Target, jam: Pair) -> Pair:
    """The width of a vector, and the multiple that the loop along it is padded to."""
    dispatch, axis = sweep.dispatch, sweep.vector_axis
    along = (sweep.columns or sweep.reductions[0].loops) if axis else sweep.rows
    if not along or _takes_single_elements(sweep, target):
        return 1, 1
    inner = along[-1].extent.constant
    if target.is_cpu:
        # Several registers at once hide latency, but a dynamic row may well be short.
        width = target.float_vector * (1 if sweep.scan or (inner is None and (axis or len(along) > 1)) else 4)
    else:
        read = [buffer_of(load) for load in scalar.loads(*sweep.reductions)]
        buffers = read if read and not sweep.columns else dispatch.parameters
        width = target.vector_bytes // max(2, min(buffer.dtype.bytes for buffer in buffers))
        full = (x.map.indices[0] for x, _ in sweep.vector_accesses if x.symbols.issuperset(dispatch.loops))
        is_flat = all(offset is flat_position(dispatch.loops) for offset in full)
        if (
            inner
            and inner % width
            and not sweep.reductions
            and is_flat
            and len(along) > 1
            and not any(x.combiner for x in dispatch.results)
        ):
            return width, 1  # vectors run on from one row into the next, so that the full tensors keep wide accesses
        while axis and inner and width > 1 and not _has_aligned_streams(sweep, width):
            width //= 2  # a vector cut into elements would leave gaps between neighbouring lanes
    width = width if jam[0] <= 2 else min(width, target.float_vector)  # registers are short
    while inner and width > 1 and (width >= 2 * inner or (width > target.float_vector and -inner % width > inner / 8)):
        width //= 2
    return width, _TRANSPOSED_RUN if sweep.transposed and not target.is_cpu and (
        inner or math.inf
    ) > _TRANSPOSED_RUN else width


def _has_aligned_streams(sweep: Sweep, width: int) -> bool:
    """All stores count. The cache makes up for cut loads, as long as some of those of a row's own are whole."""
    stores = [result.destination for result in sweep.dispatch.results]
    own = [x for x in sweep.vector_accesses if x[0].symbols > set(sweep.rows)]
    aligned = {access: is_aligned(access, loop, width) for access, loop in own}
    return all(aligned.get(store, True) for store in stores) and any(aligned.values() or [True])


def _takes_single_elements(sweep: Sweep, target: Target) -> bool:
    """Searches and scattered stores gain nothing from vectors, and atomic updates coalesce only without them."""
    if any(isinstance(node, Search) for node in scalar.walk(*sweep.dispatch.values)):
        return True
    results = sweep.dispatch.results
    is_atomic = not target.is_cpu and any(result.combiner not in (None, REPLACE) for result in results)
    return is_atomic or any(value.symbols & sweep.vector_loops for x in results for _, value in x.lookups)
