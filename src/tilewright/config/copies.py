"""Works out how a copy engine can move a tile of an access, if it can.

The engine knows boxes of strided tensors; a dispatch has a flat offset and bounds. Each bound is an axis of such a
tensor, and each loop that no bound mentions is another:

    x[3584*h + 3584*r + 64*w + 64*s + c - 3648  if 0 <= h + r - 1 < 56 and 0 <= w + s - 1 < 56]

has the axes c, (w + s - 1) and (h + r - 1), and whatever lies outside them is the zero padding. A tile whose long side
runs over several axes, here the pixels (h, w), is copied in im2col mode, once for each tap (r, s). A tile that is a
rectangle of pixels is copied once, with a halo that holds what all the taps need.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilewright.buffers import Buffer, TensorMap
from tilewright.indexing.expression import ONE, ZERO, Index, Symbol, as_index, round_up, variable
from tilewright.indexing.loops import Nest, Run
from tilewright.indexing.maps import IndexMap, Shape, offset_of
from tilewright.targets import CopyEngine

_SWIZZLE_ROWS = 8


class Side(NamedTuple):
    """One side of a box. A tile is covered by boxes from its start, and the last may hang over its end."""

    run: Run
    length: int
    tile: int
    needs_zeros: bool = False  # past the end of the run; true of a depth, where garbage would be summed

    def never_crosses(self, extent: Index) -> bool:
        """Whether the part of a box that is within its tile always lies between two multiples of `extent`."""
        return extent.alignment % self.tile == 0 or extent.alignment % self.length == self.tile % self.length == 0


@dataclass(frozen=True)
class Halo:
    """How a patch of pixels and its margin lie in the rows of a staged tile. A stride makes a box of each phase."""

    rows: int
    position: Symbol  # of a pixel within the patch
    row: Index  # of that pixel as a tap sees it, in terms of `position` and the taps
    taps: frozenset[Symbol]
    boxes: tuple[tuple[int, tuple[int, ...]], ...]  # each one's first row, and what it adds to the coordinates


@dataclass(frozen=True)
class BulkCopy:
    tensor_map: TensorMap
    major: Run
    minor: Run
    coordinates: tuple[Index, ...]
    window_offsets: tuple[Index, ...]  # in im2col mode
    halo: Halo | None

    def at(self, major: Index, minor: Index) -> dict[Symbol, Index]:
        """The loops' values at the box whose first element is at these positions of its runs."""
        return self.major.values(major) | self.minor.values(minor)

    def reaching_into_padding(self, multiple: int) -> BulkCopy:
        """With the contiguous axis rounded up over whatever follows it, if the buffer goes on for that long."""
        old = self.tensor_map
        extents = round_up(old.extents[0], multiple), *old.extents[1:]
        last = old.start + offset_of([extent - 1 for extent in extents], old.strides)
        return replace(self, tensor_map=replace(old, extents=extents)) if last.is_below(old.buffer.size) else self


class Axis(NamedTuple):
    coordinate: Index
    extent: Index
    stride: Index

    @property
    def is_window(self) -> bool:
        return not (isinstance(self.coordinate, Symbol) and self.coordinate.extent is self.extent)


class _Box(NamedTuple):
    major: Run
    axes: tuple[Axis, ...]
    coordinates: tuple[Index, ...]
    lengths: tuple[int, ...]
    steps: tuple[int, ...]
    corners: tuple[Shape, Shape] | None = None
    window_offsets: tuple[Index, ...] = ()
    halo: Halo | None = None


class _UnsuitableError(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _UnsuitableError


@functools.lru_cache(maxsize=4096)
def plan_copy(engine: CopyEngine, buffer: Buffer, access: IndexMap, major: Side, minor: Side) -> BulkCopy | None:
    for by_pixels in (False, True):
        with contextlib.suppress(_UnsuitableError):
            return _plan(engine, buffer, access, major, minor, by_pixels)
    return None


def _plan(engine: CopyEngine, buffer: Buffer, access: IndexMap, major: Side, minor: Side, by_pixels: bool) -> BulkCopy:
    access, major = _merge_run(access, major)
    access, minor = _merge_run(access, minor)
    start, axes = _find_axes(access)
    unit = Axis(ZERO, ONE, as_index(engine.alignment_bytes // buffer.dtype.bytes))

    _require(minor.run.loops and _stays_in_inner_loop(minor))
    channels, step = _take(axes, minor.run.loops[-1])
    _require(step == 1 and channels.stride is ONE and _ends_in_zeros(minor, channels))

    if by_pixels:
        box = _pixel_box(engine, axes, channels, major, minor, unit)
    else:
        box = _tiled_box(axes, channels, major, minor, unit)
    _require(len(box.axes) <= engine.most_axes and max(box.steps) <= engine.largest_step)
    _require(max(box.lengths) <= engine.longest_side and _starts_aligned(engine, buffer, box.coordinates[0], minor))
    extents, strides = tuple(axis.extent for axis in box.axes), tuple(axis.stride for axis in box.axes)
    _require(ZERO not in extents)
    for distance in (start, *strides[1:]):
        _require(distance.is_nonnegative and distance.alignment * buffer.dtype.bytes % engine.alignment_bytes == 0)
    swizzle_bytes = minor.length * buffer.dtype.bytes
    tensor_map = TensorMap(buffer, start, extents, strides, box.lengths, box.steps, swizzle_bytes, box.corners)
    return BulkCopy(tensor_map, box.major, minor.run, box.coordinates, box.window_offsets, box.halo)


def _tiled_box(others: list[Axis], channels: Axis, major: Side, minor: Side, unit: Axis) -> _Box:
    halo = None
    if major.run.patch:
        across, down, halo = _patch_axes(others, major)
        sides = [across, down]
    else:
        _require(_stays_in_inner_loop(major))
        rows, step = _take(others, major.run.loops[-1]) if major.run.loops else (unit, 1)
        _require(not major.run.loops or _ends_in_zeros(major, rows))
        sides = [(rows, major.length * step, step)]
    still = ((axis, 1, 1) for axis in _merge_axes(others, major.run, minor.run))
    axes, lengths, steps = zip((channels, minor.length, 1), *sides, *still, strict=True)
    return _Box(major.run, axes, tuple(axis.coordinate for axis in axes), lengths, steps, halo=halo)


def _starts_aligned(engine: CopyEngine, buffer: Buffer, coordinate: Index, minor: Side) -> bool:
    """A box must start on an aligned address. The tile's own position does; a shift by other loops may not."""
    return (coordinate - minor.run.loops[-1]).alignment * buffer.dtype.bytes % engine.alignment_bytes == 0


def _merge_run(access: IndexMap, side: Side) -> tuple[IndexMap, Side]:
    """Loops that another operand keeps apart may be contiguous in this one."""
    if not side.run.is_flat:
        return access, side
    nest = Nest(side.run.loops, [*access.indices, *(bound.position for bound in access.bounds)]).merge_contiguous()
    return access.substitute(nest.values), side._replace(run=Run(tuple(nest.loops)))


def _stays_in_inner_loop(side: Side) -> bool:
    return len(side.run.loops) < 2 or side.never_crosses(side.run.shape[-1])


def _ends_in_zeros(side: Side, axis: Axis) -> bool:
    """A window may go on after its loop has ended, and then nothing stops the copy there."""
    past_the_end = axis.coordinate.substitute({side.run.loops[-1]: side.run.inner_extent})
    return (
        not side.needs_zeros or (past_the_end - axis.extent).is_nonnegative or side.never_crosses(side.run.inner_extent)
    )


def axes_of(access: IndexMap) -> tuple[Index, list[Axis]] | None:
    """The access as a start and the axes of a strided tensor, if it is one."""
    try:
        return _find_axes(access)
    except _UnsuitableError:
        return None


def _find_axes(access: IndexMap) -> tuple[Index, list[Axis]]:
    (offset,), axes = access.indices, []
    for bound in sorted(access.bounds, key=lambda bound: bound.always_holds):
        if not bound.position.variables <= offset.variables:
            _require(bound.always_holds)
            continue
        steps = {loop: bound.position.stride(loop) for loop in bound.position.variables}
        loop = next((loop for loop in sorted(steps, key=str) if steps[loop] is ONE), None) or min(
            steps, key=str, default=None
        )
        _require(loop and steps[loop] and offset.stride(loop))
        assert loop
        stride = offset.coefficient(loop) // bound.position.coefficient(loop)
        offset -= stride * bound.position
        _require(offset.variables.isdisjoint(steps) and not bound.extent.variables)
        # Only what the window reaches counts, as the engine wants its corners near the tensor's edges.
        low, high = bound.position.range or (ZERO, bound.extent)
        low = low if low.constant is not None and low.is_within(bound.extent) else ZERO
        end = high + 1 if high.is_within(bound.extent) else bound.extent
        offset += low * stride
        axes.append(Axis(bound.position - low, end - low, stride))
    for atom in offset.atoms:
        if atom.variables:
            stride = offset.coefficient(atom)
            _require(atom.range and atom.is_nonnegative and not stride.variables)
            assert atom.range
            offset -= stride * atom
            axes.append(Axis(atom, atom.range[1] + 1, stride))
    return offset, axes


def _take(axes: list[Axis], loop: Symbol) -> tuple[Axis, int]:
    """Remove the one axis that `loop` walks along. Also returns the loop's step there."""
    found = [axis for axis in axes if loop in axis.coordinate.symbols]
    _require(len(found) == 1)
    step = found[0].coordinate.stride(loop)
    _require(step and step.constant and step.constant > 0)
    assert step
    axes.remove(found[0])
    return found[0], step.offset


def _merge_axes(axes: list[Axis], *runs: Run) -> list[Axis]:
    """Join contiguous axes. The outermost loop of a run may overshoot, and only an axis's end can stop it."""
    overshooting = {run.loops[-1 if run.blocked else 0] for run in runs if run.loops}
    for inner in axes:
        for outer in axes:
            in_range = inner.coordinate.is_within(inner.extent) and overshooting.isdisjoint(inner.coordinate.symbols)
            if outer is not inner and in_range and outer.stride is inner.stride * inner.extent:
                merged = Axis(
                    outer.coordinate * inner.extent + inner.coordinate, outer.extent * inner.extent, inner.stride
                )
                return _merge_axes([merged, *(axis for axis in axes if axis not in (inner, outer))], *runs)
    return axes


def _patch_axes(others: list[Axis], side: Side) -> tuple[tuple[Axis, int, int], tuple[Axis, int, int], Halo]:
    """For the inner and the outer loop of a patch, the axis with the box's length and step along it."""
    run = side.run
    assert run.patch
    is_whole = side.length == math.prod(run.patch)
    pixels = run.patch if is_whole else (-(-side.length // run.strip), min(side.length, run.strip))
    _require(
        is_whole
        or run.strip * run.patch[0] % side.length == 0 == (max(run.strip, side.length) % min(run.strip, side.length))
    )
    position = variable("pixel", side.length)
    within = run.values(position)

    sides, phase_counts, taps = [], [], set[Symbol]()
    phase = row = ZERO
    for loop, count in zip(run.loops[-2:], pixels, strict=True):
        axis, step = _take(others, loop)
        # The other operand is zero past the end, but a window's pixels there might be infinite.
        _require(not side.needs_zeros or loop.extent % count is ZERO)
        shift = axis.coordinate - loop * step
        _require(shift.range and shift.range[0].constant is not None and shift.range[1].constant is not None)
        assert shift.range
        low, reach = shift.range[0], (shift.range[1] - shift.range[0]).offset
        length = count + reach // step
        sides.append((axis._replace(coordinate=loop * step + low), length * step, step))
        phase_counts.append(min(step, reach + 1))
        phase, row = (
            phase * phase_counts[-1] + (shift - low) % step,
            row * length + within[loop] + (shift - low) // step,
        )
        taps |= shift.variables

    box_rows = round_up(math.prod(length // step for _, length, step in sides), _SWIZZLE_ROWS).offset
    phases = itertools.product(*map(range, phase_counts))
    boxes = tuple((number * box_rows, (0, across, down)) for number, (down, across) in enumerate(phases))
    return sides[1], sides[0], Halo(box_rows * len(boxes), position, phase * box_rows + row, frozenset(taps), boxes)


def _pixel_box(engine: CopyEngine, others: list[Axis], channels: Axis, major: Side, minor: Side, unit: Axis) -> _Box:
    run = major.run
    _require(run.loops and run.is_flat)
    walked = [(loop, *_take(others, loop)) for loop in reversed(run.loops)]
    if walked[-1][1].is_window:  # a box may start past the last pixel, which only the image's number can say
        images = unit._replace(coordinate=(image := variable("image", 1)))
        run = Run((image, *run.loops))
    else:
        images = walked.pop()[1]
    for axis in others:
        if (
            axis.stride is channels.extent
            and not axis.is_window
            and _ends_in_zeros(minor, channels._replace(coordinate=ZERO))
        ):
            channels = Axis(channels.coordinate + axis.coordinate * axis.stride, axis.extent * axis.stride, ONE)
        else:  # an axis that the pixels do not move along: a window of one position, reached by its offset
            walked.append((variable("still", 1), axis, 1))
    _require(1 <= len(walked) <= len(engine.corner_bits))
    limit = 1 << engine.corner_bits[len(walked) - 1]

    lower, upper, offsets, starts = [], [], [], []
    for loop, axis, step in walked:
        moving = loop * step if loop in axis.coordinate.symbols else ZERO
        shift = axis.coordinate - moving
        _require(shift.range)
        assert shift.range
        lower.append(shift.range[0])
        upper.append((loop.extent - 1) * step + lower[-1] - (axis.extent - 1))
        offsets.append(shift - lower[-1])
        starts.append(moving + lower[-1])
        _require(offsets[-1].is_below(limit) and (lower[-1] + limit // 2).is_within(limit))
        # With a dynamic size the upper corner is within one step of where the padding puts it.
        _require(
            all(
                -limit // 2 <= upper[-1].evaluate(dict.fromkeys(upper[-1].symbols, n)) < limit // 2
                for n in range(1000, 1008)
            )
        )
    axes = channels, *(axis for _, axis, _ in walked), images
    coordinates, steps = (channels.coordinate, *starts, images.coordinate), (1, *(step for *_, step in walked), 1)
    return _Box(
        run, axes, coordinates, (minor.length, major.length), steps, (tuple(lower), tuple(upper)), tuple(offsets)
    )
