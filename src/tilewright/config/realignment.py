"""Copies an operand that the copy engine cannot address, or lanes cannot load in vectors, into a buffer that suits.

That serves rows of 35 or 1003 elements, channels-first images, and operands that must be converted. One pass over the
operand at full occupancy is much cheaper than a few lanes fetching it again for every tile, unless the work is tiny.
A CPU copies only channels-first images, for the reason that `turning` gives.

The copy keeps the windows of a convolution, so it is no larger than the image. With very few channels it takes in the
innermost filter axis too, since rows of 3 elements would waste the engine and rows of 21 do not.
"""

from __future__ import annotations

from tilewright.buffers import Buffer, Space
from tilewright.config.copies import Axis, Side, axes_of, plan_copy
from tilewright.config.staged import LINE_BYTES, lane_access, smallest_stride
from tilewright.config.turning import is_better_along
from tilewright.dispatch.formation import simplify_loops
from tilewright.dispatch.ir import Call, Contraction, Dispatch, Result, buffer_of
from tilewright.graph import scalar
from tilewright.graph.ir import Constant, Tensor
from tilewright.graph.scalar import Contract, Load, Scalar
from tilewright.indexing.expression import ONE, Index, Symbol, product, round_up, total, variable
from tilewright.indexing.loops import Loops, Run
from tilewright.indexing.maps import Bound, Bounds, IndexMap, extents, flat_position, linearize, trip_count
from tilewright.targets import Target

_BOX = 64
_STEP_BYTES = 32
_NARROW_ROW_BYTES = 16
_LEAST_VECTOR_BYTES = 8
_TINY_DEPTH, _TINY_TILE = 128, 64 * 64


def realign_operands(calls: list[Call], target: Target) -> list[Call]:
    realigned: list[Call] = []
    copies: dict[tuple[object, ...], Tensor] = {}
    for call in calls:
        for side in range(2):
            contraction = call.dispatch.contraction
            if not contraction or _is_tiny(call.dispatch, contraction, target):
                break
            operand = contraction.node.children[side]
            free = contraction.columns if operand is contraction.right else contraction.rows
            sources = {buffer_of(load): call.arguments[buffer_of(load)] for load in scalar.loads(operand)}
            if all(isinstance(source, Constant) for source in sources.values()):
                continue  # it will be packed
            choices = _better_runs(call, operand, free, contraction, target)
            if not choices or not (plan := _plan(f"aligned{side}", operand, free, contraction, choices)):
                continue
            copy, load, minor = plan
            dispatch = simplify_loops(call.dispatch.with_reduction(_reading(contraction.node, operand, load, minor)))
            if target.works_in_lockstep and isinstance(operand, Load) and not _gains_vectors(dispatch, load):
                continue
            key = (copy, *sources.values())
            if key not in copies:
                copies[key] = Tensor(call.name, load.dtype, load.source.shape)
                realigned.append(Call(f"{call.name}: aligned operand", copy, {**sources, buffer_of(load): copies[key]}))
            call = call.with_dispatch(dispatch, {buffer_of(load): copies[key]})
        realigned.append(call)
    return realigned


def _better_runs(call: Call, operand: Scalar, free: Loops, contraction: Contraction, target: Target) -> list[Loops]:
    """Those that a copy's rows may run along. There are none if the operand is best read where it lies."""
    if target.is_cpu:
        nearest, other = sorted((free, contraction.depth), key=lambda loops: smallest_stride(operand, loops))
        is_plain = isinstance(operand, Load) and not operand.lookups and not contraction.twins
        return [other] if is_plain and is_better_along(other, nearest, call, target) else []
    if not target.copy_engine and not target.matrix_for(contraction.left.dtype):
        return []  # fused multiply-adds are slow enough to hide narrow loads
    if _is_addressable(target, operand, free, contraction):
        return []
    return [free] if contraction.sums_over_pixels and free else [contraction.depth, free]


def _reading(node: Contract, operand: Scalar, load: Load, minor: Loops) -> Scalar:
    """The contraction on the copy. A depth runs on over the copy's zeros to a whole step, so that no box is clipped."""
    loops, values = node.loops, {}
    bounds: Bounds = ()
    if minor[-1] in node.loops and trip_count(minor).constant:
        whole = variable("whole", _row_length(operand, minor))
        loops, values, bounds = (*loops[: -len(minor)], whole), Run(minor).values(whole), Run(minor).bounds(whole)

    def widened(side: Scalar) -> Scalar:
        return (
            scalar.substitute(load, values)
            if side is operand
            else scalar.masked(scalar.substitute(side, values), bounds)
        )

    return node.over(loops, widened)


def _row_length(operand: Scalar, minor: Loops) -> Index:
    return round_up(trip_count(minor), _STEP_BYTES // operand.dtype.bytes)


def _is_tiny(dispatch: Dispatch, contraction: Contraction, target: Target) -> bool:
    """One wave of tiles with a step or two each takes less time than another launch."""
    is_shallow = trip_count(contraction.depth).is_below(_TINY_DEPTH + 1)
    return is_shallow and trip_count(dispatch.loops).is_below(target.units * _TINY_TILE)


def _has_vectors(operand: Load, free: Loops, depth: Loops) -> bool:
    runs = Run(free, LINE_BYTES // operand.dtype.bytes), Run(depth)
    return max(lane_access(operand, runs, minor).width for minor in (0, 1)) * operand.dtype.bytes >= _LEAST_VECTOR_BYTES


def _gains_vectors(dispatch: Dispatch, copied: Load) -> bool:
    """It does not where a depth of unknown length must still be masked element by element."""
    contraction = dispatch.contraction
    assert contraction
    sides = (contraction.left, contraction.rows), (contraction.right, contraction.columns)
    return any(
        isinstance(x, Load) and x.source is copied.source and _has_vectors(x, free, contraction.depth)
        for x, free in sides
    )


def _is_addressable(target: Target, operand: Scalar, free: Loops, contraction: Contraction) -> bool:
    depth, engine = contraction.depth, target.copy_engine
    if not isinstance(operand, Load) or operand.lookups:
        return False
    if not engine:
        return _has_vectors(operand, free, depth)
    width = LINE_BYTES // operand.dtype.bytes
    step = width // 4 if depth[-1].extent.alignment % (width // 4) == 0 else width
    along_depth = Side(Run(free), _BOX, _BOX), Side(Run(depth, step), width, step, needs_zeros=True)
    along_free = Side(Run(depth), _BOX, _BOX, needs_zeros=True), Side(Run(free, width), width, width)
    plans = [
        plan_copy(engine, buffer_of(operand), operand.map, *sides)
        for sides in (along_depth, along_free)[contraction.sums_over_pixels :]
    ]
    return any(plan and not _is_narrow(operand, plan.minor.loops) for plan in plans)


def _is_narrow(operand: Scalar, loops: Loops) -> bool:
    return len(loops) > 1 and (loops[-1].extent * operand.dtype.bytes).is_below(_NARROW_ROW_BYTES)


def _plan(
    name: str, operand: Scalar, free: Loops, contraction: Contraction, choices: list[Loops]
) -> tuple[Dispatch, Load, Loops] | None:
    """The dispatch that makes the copy, the load that reads it, and the loops along its rows."""
    load = scalar.without_casts(operand)
    found = axes_of(load.map) if isinstance(load, Load) and not load.lookups else None
    windows = [axis for axis in found[1] if len(axis.coordinate.variables) > 1] if found else []
    if not found and any(len(bound.position.variables) > 1 for x in scalar.loads(operand) for bound in x.map.bounds):
        return None

    minor = _minor_loops(operand, choices, windows)
    windows = [axis for axis in windows if axis.coordinate.variables.isdisjoint(minor)]
    in_windows = {loop for axis in windows for loop in axis.coordinate.variables}
    places = {axis: variable(f"window{number}", axis.extent) for number, axis in enumerate(windows)}
    value = operand
    if windows and isinstance(load, Load):
        offset = load.map.indices[0] + total((place - axis.coordinate) * axis.stride for axis, place in places.items())
        bounds = tuple(bound for bound in load.map.bounds if bound.position.variables.isdisjoint(in_windows))
        value = scalar.replace(operand, {load: Load(load.source, IndexMap((offset,), bounds), ())})

    # The outer axes keep the order of their loops, in which the tiles walk them.
    groups = (free, contraction.depth) if minor[-1] in contraction.depth else (contraction.depth, free)
    outer: dict[Symbol, Symbol | Axis] = {}
    for loop in (*groups[0], *contraction.batch, *groups[1]):
        if loop in operand.symbols and loop not in minor:
            window = next((axis for axis in windows if loop in axis.coordinate.variables), None)
            outer.setdefault(places[window] if window else loop, window or loop)
    shape = (*extents(outer), _row_length(operand, minor))
    buffer = Buffer(name, operand.dtype, product(shape), Space.GLOBAL)

    # The padding is written too, so that the stores are whole vectors.
    within = variable("within", shape[-1])
    row = scalar.masked(scalar.substitute(value, Run(minor).values(within)), Run(minor).bounds(within))
    copy = simplify_loops(Dispatch((*outer, within), (Result(buffer, linearize((*outer, within), shape), row),)))
    at = (*(axis.coordinate if isinstance(axis, Axis) else axis for axis in outer.values()), flat_position(minor))
    bounds = tuple(Bound(axis.coordinate, axis.extent) for axis in windows)
    return copy, Load(buffer, IndexMap((linearize(at, shape),), bounds), ()), minor


def _minor_loops(operand: Scalar, choices: list[Loops], windows: list[Axis]) -> Loops:
    """The innermost loop that is in no window, by preference the one that is contiguous already."""

    def is_sliding(loop: Symbol) -> bool:
        return any(loop in axis.coordinate.variables for axis in windows)

    def is_contiguous(loop: Symbol) -> bool:
        return any(load.map.indices[0].stride(loop) is ONE for load in scalar.loads(operand))

    loops = min((x for x in choices if x), key=lambda loops: (is_sliding(loops[-1]), not is_contiguous(loops[-1])))
    return loops[-2:] if _is_narrow(operand, loops) else loops[-1:]
