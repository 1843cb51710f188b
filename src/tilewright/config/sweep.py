"""What a config means for a dispatch without a contraction, and which config to use.

Such a dispatch is a *sweep*: independent rows, each of which reduces over columns any number of times and then writes
its results. Elementwise ops have no reductions, pooling writes one result a row, and softmax writes one a column.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from tilewright.config.contraction import smallest_stride
from tilewright.config.lowering import LoweringConfig, Pair
from tilewright.dispatch.ir import Dispatch, buffer_of
from tilewright.dispatch.jamming import innermost_window, unroll_and_jam
from tilewright.graph import scalar
from tilewright.graph.folds import Scan, Search
from tilewright.graph.ir import REPLACE
from tilewright.graph.scalar import Reduction
from tilewright.indexing.expression import Symbol
from tilewright.indexing.layout import Layout
from tilewright.indexing.loops import Loops, Run
from tilewright.indexing.maps import count_at, trip_count
from tilewright.targets import Target

_LONGEST_JAM = 8
_GPU_THREADS = 256
_GPU_THREADS_PER_UNIT = 1024  # enough loads in flight to use the memory's bandwidth
_CPU_ELEMENTS = 16384  # a workgroup should take a few microseconds, to repay handing it out


@dataclass(frozen=True)
class Sweep:
    dispatch: Dispatch
    is_ordered: bool = False  # updates that may collide are columns, which one thread takes in order

    @cached_property
    def reductions(self) -> list[Reduction]:
        return scalar.reductions(*self.dispatch.values)

    @property
    def scan(self) -> Scan | None:
        return next((node for node in self.reductions if isinstance(node, Scan)), None)

    @cached_property
    def rows(self) -> Loops:
        if self.scan:
            return tuple(loop for loop in self.dispatch.loops if loop is not self.scan.last)
        if not self.reductions:
            apart = self.dispatch.results[0].offset.symbols
            return tuple(loop for loop in self.dispatch.loops if not self.is_ordered or loop in apart)
        rows = [loop for loop in self.dispatch.loops if any(loop in node.symbols for node in self.reductions)]
        if len(rows) == len(self.dispatch.loops):  # it reads far more than it writes, so its reads decide the order
            full = [load for load in scalar.loads(*self.reductions) if load.symbols >= set(rows)]
            rows.sort(key=lambda loop: any(smallest_stride(load, (loop,)) == 1 for load in full))
        return tuple(rows)

    @property
    def columns(self) -> Loops:
        return tuple(loop for loop in self.dispatch.loops if loop not in self.rows)

    @cached_property
    def vector_axis(self) -> int:
        """The axis along which memory is contiguous."""
        if not self.reductions:
            return 0
        if self.columns:
            return int(self.columns[-1] is self.dispatch.loops[-1])
        node = self.reductions[0]
        is_short = node.loops[-1].extent.is_below(8) and bool(self.rows)
        return int(not is_short and smallest_stride(node, node.loops) <= smallest_stride(node, self.rows))


@dataclass(frozen=True)
class SweepSchedule:
    dispatch: Dispatch
    target: Target
    config: LoweringConfig

    @cached_property
    def sweep(self) -> Sweep:
        return Sweep(self.dispatch, self.target.is_cpu)

    def run(self, loops: Loops, axis: int) -> Run:
        return Run(loops, self.config.padding[axis])

    @property
    def subgroups(self) -> int:
        return 1 if self.target.is_cpu else math.prod(self.config.grid)

    @cached_property
    def layout(self) -> Layout:
        config = self.config
        if self.target.is_cpu:
            return Layout.blocked(config.subgroup, (1, 1), (1, 1), config.thread)
        return Layout.blocked(config.workgroup, config.grid, config.lanes, config.thread)

    def problem(self) -> str | None:
        config = self.config
        if problem := config.tiling_problem():
            return problem
        if math.prod(config.lanes) != self.target.lanes:
            return (
                f"a subgroup tile of {config.subgroup} takes {math.prod(config.lanes)} lanes, not {self.target.lanes}"
            )
        if min(config.thread) != 1 or max(config.thread).bit_count() != 1:
            return f"the thread tile {config.thread} must be one vector whose length is a power of two"
        if self.subgroups * self.target.lanes > 1024:
            return f"{self.subgroups} subgroups are more than 1024 threads"
        if config.reduction != self.layout.shape[1] or (not self.sweep.reductions and config.reduction != 1):
            return f"the reduction step must be {self.layout.shape[1]}: what the lanes cover, or 1 if unused"
        return None


def _power_of_two(least: float) -> int:
    return 1 << max(0, math.ceil(least) - 1).bit_length()


def _jam_factors(dispatch: Dispatch) -> Pair:
    sweep, window = Sweep(dispatch), innermost_window(dispatch)
    if not window or sweep.vector_axis or window[0] is sweep.rows[-1]:
        return 1, 1
    results, taps = (max(n for n in range(1, _LONGEST_JAM + 1) if loop.extent.alignment % n == 0) for loop in window)
    keeps_a_loop = len(sweep.reductions[0].loops) > 1 or window[1].extent.constant != taps
    return (results, taps) if results > 1 and taps > 1 and keeps_a_loop else (1, 1)


def _takes_single_elements(dispatch: Dispatch, along: Loops, target: Target) -> bool:
    """Searches and scattered stores gain nothing from vectors, and atomic updates coalesce only without them."""
    if any(isinstance(node, Search) for node in scalar.walk(*dispatch.values)):
        return True
    result = dispatch.results[0]
    is_atomic = not target.is_cpu and result.combiner not in (None, REPLACE)
    return is_atomic or any(loop in value.symbols for loop in along[-1:] for _, value in result.lookups)


def choose_sweep_config(
    dispatch: Dispatch, target: Target, sizes: Mapping[Symbol, int], splits: int | None
) -> LoweringConfig:
    value = functools.partial(count_at, sizes=sizes)
    jam = _jam_factors(dispatch)
    sweep = Sweep(unroll_and_jam(dispatch, jam), target.is_cpu)
    axis = sweep.vector_axis
    along = (sweep.columns or sweep.reductions[0].loops) if axis else sweep.rows
    inner = along[-1].extent.constant if along else 1
    read = [buffer_of(load) for load in scalar.loads(*sweep.reductions)]
    widest_over = read if read and not sweep.columns else dispatch.parameters
    if target.is_cpu:
        # Several registers at once hide latency, but a dynamic row may well be short.
        widest = target.float_vector * (1 if sweep.scan or (inner is None and (axis or len(along) > 1)) else 4)
    else:
        widest = target.vector_bytes // max(2, min(buffer.dtype.bytes for buffer in widest_over))
    width = widest if jam[0] <= 2 else min(widest, target.float_vector)  # registers are short
    if _takes_single_elements(dispatch, along, target):
        width = 1
    while inner and width > 1 and (width >= 2 * inner or (width > target.float_vector and -inner % width > inner / 8)):
        width //= 2
    thread = (1, width) if axis else (width, 1)

    rows = value(Run(sweep.rows, thread[0]).extent)
    length = max((value(trip_count(node.loops)) for node in sweep.reductions), default=value(trip_count(sweep.columns)))
    row_vectors, column_vectors = -(-rows // thread[0]), -(-length // thread[1])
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
        if axis:
            across = min(
                _power_of_two(column_vectors),
                _GPU_THREADS,
                max(target.lanes, _power_of_two(min(spare, column_vectors / 2))),
            )
            lanes = target.lanes // min(across, target.lanes), min(across, target.lanes)
        else:
            across = min(
                _power_of_two(min(spare / 2, column_vectors / 6)), _GPU_THREADS // min(8, _power_of_two(row_vectors))
            )
            down = min(target.lanes, _GPU_THREADS // across)
            lanes = down, target.lanes // down
        subgroup = lanes[0] * thread[0], lanes[1] * thread[1]
        workgroup = _GPU_THREADS // across * thread[0], across * thread[1]
        wanted_splits = min(int(spare / across), column_vectors * jam[1] // across // 16)
    return LoweringConfig(
        workgroup, workgroup[1], subgroup, thread, (*thread, 1), jam=jam, splits=splits or max(1, wanted_splits)
    )
