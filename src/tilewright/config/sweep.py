"""What a config means for a dispatch without a contraction.

Such a dispatch is a *sweep*: independent rows, each of which reduces over columns any number of times and then writes
its results. Elementwise ops have no reductions, pooling writes one result a row, and softmax writes one a column.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property

from tilewright.config.lowering import LoweringConfig
from tilewright.dispatch.ir import Dispatch, Result, buffer_of, fullest_offsets
from tilewright.dispatch.parking import park_functions
from tilewright.graph import scalar
from tilewright.graph.folds import Scan, Search, carried_with
from tilewright.graph.scalar import Load, Reduction
from tilewright.indexing.expression import ONE, ZERO, Index, Symbol, ceil_divide, round_up
from tilewright.indexing.layout import Layout
from tilewright.indexing.loops import Loops, Run
from tilewright.indexing.maps import Shape, extents, trip_count, typical
from tilewright.targets import Target

MOST_HELD = 32  # elements of a row that a lane keeps in registers from one pass to the next
_FEW_THREADS = 256  # two workgroups of these have 128 registers a lane
_CACHED_BYTES = 16 << 20  # so much is still in a GPU's cache when it is read again
_EXCHANGE_BYTES = 24 << 10  # of staged memory, left for combining


@dataclass
class Pass:
    """What is done in one walk along the columns. Its loops may go by other names in each part of it."""

    loops: Loops
    reductions: list[Reduction] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)


@dataclass(frozen=True)
class Sweep:
    dispatch: Dispatch

    @cached_property
    def reductions(self) -> list[Reduction]:
        """One stands for all the values that are carried together."""
        return list(dict.fromkeys(carried_with(node)[0] for node in scalar.reductions(*self.dispatch.values)))

    @property
    def scan(self) -> Scan | None:
        return next((node for node in self.reductions if isinstance(node, Scan)), None)

    @cached_property
    def transposed(self) -> Load | None:
        """An operand of an elementwise dispatch that is contiguous along another loop than the results are."""
        loops = self.dispatch.loops
        if self.reductions or len(loops) < 2 or any(result.combiner for result in self.dispatch.results):
            return None
        for load in scalar.loads(*self.dispatch.values):
            *strides, last = map(load.map.indices[0].stride, loops)
            if ONE in strides and last and abs(typical(last)) > 1 and load.symbols.issuperset(loops):
                return load
        return None

    @property
    def crosswise(self) -> list[Load]:
        """The operands that are contiguous along the last but one of the rows, where there is a `transposed` one."""
        if not self.transposed:
            return []
        loads = (x for x in scalar.loads(*self.dispatch.values) if not x.lookups and self.rows[-1] in x.symbols)
        return [x for x in loads if x.map.indices[0].stride(self.rows[-2]) is ONE]

    @cached_property
    def rows(self) -> Loops:
        loops = self.dispatch.loops
        if self.scan:
            return tuple(loop for loop in loops if loop is not self.scan.last)
        if self.dispatch.is_ordered:
            return tuple(loop for loop in loops if loop in self.dispatch.results[0].offset.symbols)
        if self.transposed:
            offset = self.transposed.map.indices[0]
            return *sorted(loops[:-1], key=lambda loop: -typical(offset.stride(loop) or ZERO)), loops[-1]
        rows = list(self.dispatch.rows)
        if len(rows) == len(loops):  # it reads far more than it writes, so its reads decide the order
            rows.sort(key=lambda loop: any(_least_stride(node, (loop,)) == 1 for node in self.reductions))
        return tuple(rows)

    @property
    def columns(self) -> Loops:
        return tuple(loop for loop in self.dispatch.loops if loop not in self.rows)

    @cached_property
    def passes(self) -> list[Pass]:
        """Everything is done as soon as the reductions that it needs are. What is stored once a row comes last."""
        passes: dict[tuple[float, Shape], Pass] = {}
        for result in self.dispatch.results:
            loops = self.columns if result.combiner or not result.offset.symbols.isdisjoint(self.columns) else ()
            depth = result.value.depth + 1 if loops else math.inf
            passes.setdefault((depth, extents(loops)), Pass(loops)).results.append(result)
        for node in self.reductions:
            passes.setdefault((node.depth, extents(node.loops)), Pass(node.loops)).reductions.append(node)
        return [passes[key] for key in sorted(passes, key=lambda key: key[0])]

    @property
    def reads_rows_again(self) -> bool:
        return not self.scan and sum(bool(x.loops) for x in self.passes) > 1

    @cached_property
    def vector_axis(self) -> int:
        """The axis along which memory is contiguous."""
        if not self.reductions:
            return 0
        if self.columns:
            return int(self.columns[-1] is self.dispatch.loops[-1])
        node = self.reductions[0]
        is_short = node.loops[-1].extent.is_below(8) and bool(self.rows)
        return int(not is_short and _least_stride(node, node.loops) <= _least_stride(node, self.rows))

    @property
    def along(self) -> Loops:
        """The loops of that axis."""
        return (self.columns or self.reductions[0].loops) if self.vector_axis else self.rows

    @property
    def searches(self) -> bool:
        return any(isinstance(node, Search) for node in scalar.walk(*self.dispatch.values))

    @property
    def scatters(self) -> bool:
        """Whether each element of a vector would be stored at a place of its own."""
        return any(value.symbols & self.vector_loops for x in self.dispatch.results for _, value in x.lookups)

    @cached_property
    def vector_loops(self) -> frozenset[Symbol]:
        """The names of the loop that vectors lie along."""
        nests = [self.columns, *(node.loops for node in self.reductions)] if self.vector_axis else [self.rows]
        return frozenset(loops[-1] for loops in nests if loops)

    @cached_property
    def vector_accesses(self) -> list[tuple[Load, Symbol]]:
        """The loads and the stores that move along a vector, each with its loop."""
        accesses = [*scalar.loads(*self.dispatch.values), *(result.destination for result in self.dispatch.results)]
        return [(access, loop) for access in accesses for loop in access.symbols & self.vector_loops]


def _least_stride(node: Reduction, loops: Loops) -> float:
    """How far apart neighbouring iterations of the innermost loop read."""
    strides = (offset.stride(loop) for offset in fullest_offsets(node) for loop in loops[-1:])
    return min((abs(stride.constant) for stride in strides if stride and stride.constant), default=math.inf)


def is_aligned(access: Load, loop: Symbol, width: int) -> bool:
    offset = access.map.indices[0]
    return offset.stride(loop) is ONE and (offset - loop).alignment % width == 0


@dataclass(frozen=True)
class SweepSchedule:
    dispatch: Dispatch
    target: Target
    config: LoweringConfig

    @cached_property
    def sweep(self) -> Sweep:
        return Sweep(park_functions(self.dispatch) if self.target.is_cpu else self.dispatch)

    def run(self, loops: Loops, axis: int) -> Run:
        """Padding to more than a vector asks for blocks: lanes then form a rectangle, as a transposition needs."""
        if self.target.is_cpu and (patch := self.config.patch) and not axis:
            return Run(loops, patch=patch, strip=patch[1])
        return Run(loops, self.config.padding[axis], blocked=self.config.padding[axis] > self.config.thread[axis])

    @cached_property
    def squares(self) -> list[Load]:
        """Those that a CPU reads along their own contiguous loop, a square patch at a time, and then transposes."""
        return self.sweep.crosswise if self.target.is_cpu and self.config.patch == (self.config.thread[0],) * 2 else []

    @property
    def subgroups(self) -> int:
        return 1 if self.target.is_cpu else math.prod(self.config.grid)

    @cached_property
    def layout(self) -> Layout:
        config = self.config
        if self.target.is_cpu:
            return Layout.blocked(config.subgroup, (1, 1), (1, 1), config.thread)
        return Layout.blocked(config.workgroup, config.grid, config.lanes, config.thread)

    @cached_property
    def is_rough(self) -> bool:
        """Whether all results are 16-bit on a GPU, where precise functions would take longer than the memory."""
        types = {result.buffer.dtype for result in self.dispatch.results}
        return not self.target.is_cpu and all(x is not x.computed for x in types)

    def has_spare_registers(self, workgroups: Index) -> bool:
        sweep, target = self.sweep, self.target
        is_small = workgroups.is_below(3 * target.units) and self.subgroups * target.lanes <= _FEW_THREADS
        return target.has_dependent_launch and is_small and bool(sweep.reductions) and not sweep.columns

    def steps_of(self, work: Pass) -> Index:
        return ceil_divide(self.run(work.loops, 1).extent, self.config.reduction)

    def steps_at_once(self, work: Pass) -> int:
        """Steps that are written out together share their loads with other passes, and issue them before any store."""
        steps, is_gpu = self.steps_of(work).constant, not self.target.is_cpu
        if is_gpu and steps and self.sweep.reads_rows_again and steps * max(self.config.thread) <= MOST_HELD:
            return steps
        if work.reductions or is_gpu:
            return max(1, min(self.config.stages, (steps or self.config.stages) // self.config.splits))
        return 1

    @cached_property
    def stashed(self) -> tuple[Load, int] | None:
        """A load of the first pass, and for how many turns of its loop staged memory keeps it for the later passes."""
        sweep, at_once = self.sweep, self.steps_at_once(self.sweep.passes[0])
        if self.target.is_cpu or not sweep.reads_rows_again or not sweep.vector_axis:
            return None
        first = sweep.passes[0]
        loads = [x for x in scalar.loads(*first.reductions) if x.symbols.issuperset((*sweep.rows, *first.loops))]
        if len(loads) != 1 or (loads[0].source.shape[0] * loads[0].dtype.bytes).is_below(_CACHED_BYTES):
            return None
        turn_bytes = math.prod(self.layout.shape) * at_once * loads[0].dtype.bytes
        turns = (trip_count(first.loops).constant or 0) // (at_once * self.config.reduction)
        kept = min(turns, (self.target.staging_bytes - _EXCHANGE_BYTES) // turn_bytes)
        return (loads[0], kept) if turns > 1 and kept else None

    def has_room(self, access: Load) -> bool:
        """Whether it may run on to the end of the vector in which its row ends."""
        width, loop = max(self.config.thread), next(iter(access.symbols & self.sweep.vector_loops), None)
        if loop is None:
            return access.source not in self.dispatch.written
        if access.map.bounds or access.lookups or not is_aligned(access, loop, width):
            return False
        size, others = buffer_of(access).size, access.map.indices[0].variables - {loop}
        rounded = trip_count(others) * round_up(loop.extent, width)
        is_alone = access.source not in self.dispatch.written or size is rounded  # a store must own the padding
        return is_alone and size.alignment % width == 0

    def problem(self) -> str | None:
        config = self.config
        if problem := config.tiling_problem():
            return problem
        if not self.target.is_cpu and math.prod(config.lanes) != self.target.lanes:
            return (
                f"a subgroup tile of {config.subgroup} takes {math.prod(config.lanes)} lanes, not {self.target.lanes}"
            )
        if min(config.thread) != 1 or max(config.thread).bit_count() != 1:
            return f"the thread tile {config.thread} must be one vector whose length is a power of two"
        if self.target.is_cpu and config.patch and (math.prod(config.patch), 1) != config.subgroup:
            return f"a patch of {config.patch} must be one subgroup tile, not {config.subgroup}"
        if self.subgroups * self.target.lanes > 1024:
            return f"{self.subgroups} subgroups are more than 1024 threads"
        if config.reduction != self.layout.shape[1] or (not self.sweep.reductions and config.reduction != 1):
            return f"the reduction step must be {self.layout.shape[1]}: what the lanes cover, or 1 if unused"
        return None
