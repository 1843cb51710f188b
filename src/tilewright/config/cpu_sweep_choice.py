"""Which config a sweep gets on a CPU. A core needs several registers in flight to hide its latencies."""

import math
from collections.abc import Mapping

from tilewright.arithmetic import TRANSCENDENTAL
from tilewright.config.lowering import LoweringConfig, Pair
from tilewright.config.sweep import Sweep
from tilewright.dispatch.ir import windows_of
from tilewright.graph import scalar
from tilewright.graph.folds import Search
from tilewright.graph.scalar import Apply, Load, Scalar
from tilewright.indexing.expression import Symbol
from tilewright.indexing.loops import Run
from tilewright.indexing.maps import count_at, trip_count
from tilewright.targets import Target

_REGISTERS_AT_ONCE, _SEARCHES_AT_ONCE = 4, 8
_WORKGROUP_INSTRUCTIONS = 8192  # a microsecond or two, which repays handing it out
_COSTLY_INSTRUCTIONS = 20  # of a function, or of a vector that is put together from its elements
_LEAST_SHARE = 1 << 16  # elements of a split reduction
_LEAST_SIDE = 4
_LONG_COLUMN = 64
_MOST_TAPS = 9  # that are written out


def choose_cpu_config(sweep: Sweep, target: Target, sizes: Mapping[Symbol, int], jam: Pair) -> LoweringConfig:
    patch = _patch(sweep, target.float_vector)
    axis, width = sweep.vector_axis, patch[0] if patch else _width(sweep, target, jam)
    thread, registers = ((width, 1), (1, width))[axis], max(1, width // target.float_vector)
    rows = count_at(Run(sweep.rows, thread[0]).extent, sizes)
    down = math.prod(patch) if patch else thread[0]
    if axis and width > 1 and not sweep.scan:  # the passes of a short row wait for each other, but rows do not
        down = max(1, min(_REGISTERS_AT_ONCE // registers, rows))
    length = max(count_at(trip_count(x.loops), sizes) for x in sweep.passes)
    instructions = sum(map(_instructions, scalar.walk(*sweep.dispatch.values))) + len(sweep.dispatch.results)
    instructions *= registers * down // thread[0] * math.ceil(length / thread[1])
    return LoweringConfig(
        workgroup=(down * math.ceil(_WORKGROUP_INSTRUCTIONS / instructions), thread[1]),
        reduction=thread[1],
        subgroup=(down, thread[1]),
        thread=thread,
        padding=(*thread, 1),
        patch=patch,
        jam=jam,
        stages=_steps_at_once(sweep) if jam == (1, 1) else 1,
        splits=max(1, min(4 * target.units * down // max(rows, down), length * down // _LEAST_SHARE)),
    )


def _instructions(node: Scalar) -> int:
    if isinstance(node, Search) or (isinstance(node, Apply) and node.operation in TRANSCENDENTAL):
        return _COSTLY_INSTRUCTIONS
    return int(isinstance(node, Load | Apply))


def _patch(sweep: Sweep, vector: int) -> Pair | None:
    """Of the last two loops: a square to transpose in registers, or rows so short that a vector takes several."""
    if sweep.reductions or sweep.searches or sweep.dispatch.is_ordered or len(sweep.rows) < 2:
        return None
    outer, inner = sweep.rows[-2:]
    height, width = (loop.extent.constant or vector for loop in (outer, inner))
    if sweep.crosswise and (shortest := min(height, width)) >= _LEAST_SIDE:
        return (side := min(vector, 1 << (shortest - 1).bit_length())), side
    runs_on = all(result.offset.stride(outer) is inner.extent for result in sweep.dispatch.results)
    return (vector, width) if runs_on and 2 * width < vector <= height else None


def _width(sweep: Sweep, target: Target, jam: Pair) -> int:
    along, vector = sweep.along, target.float_vector
    if not along or sweep.scatters:
        return 1
    inner = along[-1].extent.constant
    may_be_short = inner is None and (sweep.vector_axis or len(along) > 1)
    gathers = any(not sweep.vector_loops.isdisjoint(x.symbols) for y, _ in sweep.vector_accesses for x in y.children)
    width = vector * _REGISTERS_AT_ONCE
    if sweep.searches:
        width = _SEARCHES_AT_ONCE
    elif may_be_short or gathers or jam[0] > 2 or (sweep.scan and sweep.vector_axis):
        width = vector
    elif _walks_down_columns(sweep):
        width = vector * target.registers // 2
    while inner and width > 1 and (width >= 2 * inner or (width > vector and -inner % width > inner / 6)):
        width //= 2
    return width


def _walks_down_columns(sweep: Sweep) -> bool:
    """Each step then jumps to another part of memory, and should take many lines there."""
    (work, *others), nodes = sweep.passes, scalar.walk(*sweep.dispatch.values)
    is_long = not trip_count(work.loops).is_below(_LONG_COLUMN)
    is_light = not others[1:] and max(map(_instructions, nodes)) <= 1 and len(sweep.reductions) <= 1
    return not sweep.vector_axis and is_long and is_light and not windows_of(sweep.dispatch.values[0])


def _steps_at_once(sweep: Sweep) -> int:
    """The taps of a window, so that their bounds and offsets are constants; or enough steps to share a combiner's."""
    if any(len(node.children) > 1 for node in sweep.reductions):
        return _REGISTERS_AT_ONCE
    if sweep.vector_axis or not sweep.reductions:
        return 1
    loops = sweep.reductions[0].loops
    counts = (trip_count(loops[start:]).constant for start in range(len(loops)))
    return next((count for count in counts if count and count <= _MOST_TAPS), 1)
