"""How a CPU's register tiles get their operands: where those lie if they can, and else from panels in scratch."""

import dataclasses

from tilewright.config.lowering import Pair
from tilewright.config.staged import Staged, smallest_stride
from tilewright.dispatch.ir import buffer_of
from tilewright.graph import scalar
from tilewright.graph.scalar import Load, Scalar
from tilewright.graph.words import Word
from tilewright.indexing.expression import ONE, ZERO, Index, ceil_divide, variable
from tilewright.indexing.layout import PanelLayout
from tilewright.indexing.loops import Run

_PAGE_BYTES = 4096  # hardware prefetchers do not follow longer strides


def stage_for_broadcasts(value: Scalar, runs: tuple[Run, Run], tile: Pair) -> Staged:
    """A left operand, which is read an element at a time, and so may lie either way up."""
    minor = 0 if smallest_stride(value, runs[0].loops) < smallest_stride(value, runs[1].loops) else 1
    access, depth = plain_access(value), runs[1].loops
    is_in_place = access is not None and len(depth) == 1 and access[0].map.indices[0].stride(depth[0]) is access[1]
    layout = PanelLayout(tile[1 - minor], tile[minor], tile[minor])
    return Staged(value, runs, minor, layout, None, is_in_place=is_in_place)


def stage_in_panels(value: Scalar, runs: tuple[Run, Run], tile: Pair, minor: int, panel_width: int) -> Staged:
    """A right operand, which is read in vectors along its `minor` run."""
    staged = Staged(value, runs, minor, PanelLayout(tile[1 - minor], tile[minor], panel_width), None)
    return dataclasses.replace(staged, is_in_place=bool(panel_stride(staged)))


def plain_access(value: Scalar) -> tuple[Load, Index] | None:
    """The unmasked load at which `value` starts, and how many neighbouring elements make it up."""
    load = value.operand if isinstance(value, Word) else value
    if not isinstance(load, Load) or load.lookups or load.map.bounds:
        return None
    if not isinstance(value, Word):
        return load, ONE
    first = Load(load.source, load.map.substitute({value.position: ZERO}), ())
    return (first, value.position.extent) if load.map.indices[0].stride(value.position) is ONE else None


def panel_stride(operand: Staged) -> Index | None:
    """The elements from one row of a panel to the next, if it can be read in place: densely, and without masks."""
    if not (access := plain_access(scalar.without_casts(operand.value))):
        return None
    (load, step), across, down = access, operand.runs[operand.minor_axis], operand.runs[1 - operand.minor_axis]
    within, row = variable("within", operand.layout.panel_width), variable("step", down.extent)
    column = variable("panel", ceil_divide(across.extent, within.extent)) * within.extent + within
    offset = load.map.indices[0].substitute(across.values(column) | down.values(row))
    stride = offset.stride(row)
    is_dense = stride is not None and (stride * load.dtype.bytes).is_below(_PAGE_BYTES)
    return stride if is_dense and offset.stride(within) is step and offset.is_within(buffer_of(load).size) else None
