"""How a CPU's register tiles get their operands: where those lie if they can, and else from panels in scratch."""

import dataclasses

from tilewright.config.lowering import Pair
from tilewright.config.staged import Staged, minor_axis_of
from tilewright.dispatch.ir import buffer_of
from tilewright.graph import scalar
from tilewright.graph.scalar import Load, Scalar
from tilewright.graph.words import Word
from tilewright.indexing.expression import ONE, ZERO, Index, ceil_divide, variable
from tilewright.indexing.layout import PanelLayout
from tilewright.indexing.loops import Run
from tilewright.indexing.maps import symbols_of

_LONG_TAP = 16  # so many channels repay finding their pixels
_PAGE_BYTES = 4096  # hardware prefetchers do not follow longer strides


def stage_for_broadcasts(value: Scalar, runs: tuple[Run, Run], tile: Pair) -> Staged:
    """A left operand, which is read an element at a time, and so may lie either way up."""
    minor = minor_axis_of(value, runs)
    layout = PanelLayout(tile[1 - minor], tile[minor], tile[minor])
    return Staged(value, runs, minor, layout, None, is_in_place=_is_broadcast_in_place(value, runs[1], tile[1]))


def _is_broadcast_in_place(value: Scalar, depth: Run, step: int) -> bool:
    """An image is, if each tap of a step is a loop over channels in which its mask stays the same."""
    if not (access := plain_access(value)) or not depth.loops:
        return False
    (load, count), inner = access, depth.loops[-1]
    if load.map.indices[0].stride(inner) is not count:
        return False
    if len(depth.loops) == 1 or inner in symbols_of(load.map.bounds):
        return not load.map.bounds
    length = inner.extent.constant or 0
    return length >= _LONG_TAP and not (step % length and length % step)


def tap_depth(left: Staged) -> int:
    """How many steps of the depth share a tap, if the operand is an image that is read in place."""
    depth = left.runs[1]
    return depth.inner_extent.offset if left.is_in_place and len(depth.loops) > 1 else 0


def stage_in_panels(value: Scalar, runs: tuple[Run, Run], tile: Pair, minor: int, panel_width: int) -> Staged:
    """A right operand, which is read in vectors along its `minor` run."""
    staged = Staged(value, runs, minor, PanelLayout(tile[1 - minor], tile[minor], panel_width), None)
    return dataclasses.replace(staged, is_in_place=bool(panel_stride(staged)))


def plain_access(value: Scalar) -> tuple[Load, Index] | None:
    """The load at which `value` starts, and how many neighbouring elements make it up."""
    load = value.operand if isinstance(value, Word) else value
    if not isinstance(load, Load) or load.lookups:
        return None
    if not isinstance(value, Word):
        return load, ONE
    first = Load(load.source, load.map.substitute({value.position: ZERO}), ())
    is_whole = load.map.indices[0].stride(value.position) is ONE and value.position not in symbols_of(load.map.bounds)
    return (first, value.position.extent) if is_whole else None


def panel_stride(operand: Staged) -> Index | None:
    """The elements from one row of a panel to the next, if it can be read in place: densely, and without masks."""
    if not (access := plain_access(scalar.without_casts(operand.value))) or access[0].map.bounds:
        return None
    (load, step), across, down = access, operand.runs[operand.minor_axis], operand.runs[1 - operand.minor_axis]
    within, row = variable("within", operand.layout.panel_width), variable("step", down.extent)
    column = variable("panel", ceil_divide(across.extent, within.extent)) * within.extent + within
    offset = load.map.indices[0].substitute(across.values(column) | down.values(row))
    stride = offset.stride(row)
    is_dense = stride is not None and (stride * load.dtype.bytes).is_below(_PAGE_BYTES)
    return stride if is_dense and offset.stride(within) is step and offset.is_within(buffer_of(load).size) else None
