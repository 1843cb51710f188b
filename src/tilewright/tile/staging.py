"""Brings a tile into staged memory: by the copy engine if it can address it, else by masked loads of the lanes.

Either way padding arrives as zeros, so the reduction loop has no branch for it.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple, TypeVar

from tilewright.buffers import Buffer, Space
from tilewright.config.contraction import PRODUCER_SUBGROUPS
from tilewright.config.staged import Staged, smallest_stride
from tilewright.dispatch.ir import read
from tilewright.graph import scalar
from tilewright.graph.scalar import Scalar
from tilewright.graph.words import Word
from tilewright.indexing.expression import (
    ZERO,
    Index,
    Symbol,
    as_index,
    ceil_divide,
    minimum,
    round_up,
    total,
    variable,
)
from tilewright.indexing.layout import Layout
from tilewright.indexing.maps import Bound, open_bounds
from tilewright.targets import Target
from tilewright.tile.ir import Assign, Block, BulkLoad, Copy, Fragment, Loop, Ring, Store, Transpose, View

_VECTORS_IN_FLIGHT = 4
T = TypeVar("T")


class Transfer(NamedTuple):
    """A fill by all subgroups, in parts that other work may come between."""

    fetch: Block = ()
    copy: Block = ()
    deposit: Block = ()

    @staticmethod
    def of(stages: Iterable["Stage"], subgroups: int) -> "Transfer":
        return Transfer(*(sum(parts, ()) for parts in zip(*(x.transfer(subgroups) for x in stages), strict=True)))


class Stage:
    """One tile's place in a ring. Positions are within the tile, in the order of its runs."""

    def __init__(self, name: str, staged: Staged, corner: tuple[Index, Index], ring: Ring, target: Target) -> None:
        self.staged, self.corner, self.target = staged, corner, target
        dtype, layout = staged.value.dtype, staged.layout
        slot_size = staged.bytes // dtype.bytes
        self.buffer = Buffer(name, dtype, as_index(slot_size * ring.slots), Space.STAGED)
        self.start, self.filled_start = (slot % ring.slots * slot_size for slot in (ring.slot, ring.filled_slot))
        lengths = self._in_run_order(layout.major, layout.minor)
        self.valid = [
            minimum(length, run.extent - start) for length, run, start in zip(lengths, staged.runs, corner, strict=True)
        ]

    def _in_run_order(self, major: T, minor: T) -> tuple[T, T]:
        return (major, minor) if self.staged.minor_axis else (minor, major)

    def _values(self, first: Index, second: Index) -> dict[Symbol, Index]:
        runs = self.staged.runs
        return runs[0].values(self.corner[0] + first) | runs[1].values(self.corner[1] + second)

    def read(self, first: Index, second: Index) -> Scalar:
        if self.staged.is_in_place:
            return self.read_in_place(first, second)
        return read(self.buffer, self._offset(first, second))

    def _place(self, first: Index, second: Index) -> tuple[Index, Index]:
        major, minor = self._in_run_order(first, second)
        if halo := self.staged.halo:
            taps = self._values(first, second) if halo.taps else {}
            return halo.row.substitute({**taps, halo.position: major}), minor % self.staged.layout.minor
        return major, minor

    def _offset(self, first: Index, second: Index) -> Index:
        return self.start + self.staged.layout.offset(*self._place(first, second))

    def view(self, shape: tuple[int, int], first_depth: int = 0) -> View:
        at = variable("first", shape[0]), variable("second", shape[1])
        place = self._place(at[0], at[1] + first_depth)
        return View(self.buffer, self.start, self.staged.layout, self.staged.minor_axis, at, place)

    def read_in_place(self, first: Index, second: Index) -> Scalar:
        return scalar.substitute(self.staged.value, self._values(first, second))

    def fill(self, rank: Index = ZERO, shares: int = 1) -> Block:
        """In a cluster, the workgroup of each `rank` fetches its share for all."""
        copy, layout = self.staged.copy, self.staged.layout
        if copy is None:
            return () if self.staged.is_in_place else (self._fill_by_lanes(),)
        major_corner, minor_corner = self._in_run_order(*self.corner)
        first = rank * (layout.major // shares)
        boxes = copy.halo.boxes if copy.halo else [(0, ())]
        loads = []
        for (minor, tensor_map), (row, shifts) in itertools.product(self.staged.panel_maps, boxes):
            values = copy.at(major_corner + first, minor_corner + minor)
            shifted = itertools.zip_longest(copy.coordinates, shifts, fillvalue=0)
            coordinates = tuple(total(pair).substitute(values) for pair in shifted)
            offsets = tuple(index.substitute(values) for index in copy.window_offsets)
            destination = self.start + layout.unswizzled(first + row, as_index(minor))
            loads.append(BulkLoad(tensor_map, coordinates, offsets, self.buffer, destination, shares > 1))
        return tuple(loads)

    def transfer(self, subgroups: int) -> Transfer:
        panels, target, dtype = self.staged.layout, self.target, self.buffer.dtype
        vector = target.vector_bytes // dtype.bytes
        across = min(target.lanes, panels.panel_width // vector)
        lanes = target.lanes // across, across
        shape = round_up(panels.major, subgroups * lanes[0]).offset, panels.minor
        layout = Layout.blocked(shape, (subgroups, 1), lanes, (1, vector))
        major, minor = (at % at.extent for at in layout.coordinates)
        offset, inside = panels.offset(major, minor), open_bounds([Bound(major, as_index(panels.major))])
        is_asynchronous = self.staged.is_copied_asynchronously(target)
        if is_asynchronous and target.async_copy and target.async_copy.is_linear:
            # A swizzle is its own inverse, so this is the element that belongs where the lane's vector lands.
            row, column, offset = (
                offset // panels.panel_width,
                offset % panels.panel_width,
                panels.unswizzled(major, minor),
            )
            major, minor = row % panels.major, row // panels.major * panels.panel_width + column
        position = self._in_run_order(major, minor)
        bounds = self.staged.bounds((self.corner[0] + position[0], self.corner[1] + position[1]))
        value = scalar.masked(self.read_in_place(*position), bounds)
        store = Store(layout, self.buffer, self.filled_start + offset, inside, value)
        if is_asynchronous and isinstance(value, scalar.Load):
            return Transfer(copy=(Copy(store),))
        fetched = Fragment(f"{self.buffer.name}_fetched", dtype, layout)
        return Transfer(fetch=(Assign(fetched, value),), deposit=(dataclasses.replace(store, value=fetched),))

    @property
    def _lies_across(self) -> bool:
        """Whether a CPU should read vectors along the major run, and transpose them."""
        value, (major, minor) = self.staged.value, self._in_run_order(*self.staged.runs)
        is_whole = len(major.loops) == 1 or major.inner_extent.alignment % self.target.float_vector == 0
        step = value.position.extent.offset if isinstance(value, Word) and major is self.staged.runs[1] else 1
        return is_whole and smallest_stride(value, major.loops) == step < smallest_stride(value, minor.loops)

    def _lane_layout(self) -> Layout:
        """Over (major, minor): what the lanes copy at a time."""
        panels, target = self.staged.layout, self.target
        if target.is_cpu:
            if self._lies_across:
                return Layout.blocked((target.float_vector,) * 2, (1, 1), (1, 1), (1, target.float_vector))
            run = self.staged.runs[self.staged.minor_axis]
            width = math.gcd(panels.panel_width, 4 * target.float_vector)
            # A vector that stays within the innermost loop is contiguous, and has one mask for all its elements.
            within = math.gcd(width, run.inner_extent.alignment) if len(run.loops) > 1 else width
            tile = 1, within if within >= 4 else min(width, target.float_vector)
            return Layout.blocked(tile, (1, 1), (1, 1), tile)
        vector = target.vector_bytes // self.staged.value.dtype.bytes
        across = panels.panel_width // vector
        rows = PRODUCER_SUBGROUPS * target.lanes // across
        repeats = math.gcd(_VECTORS_IN_FLIGHT, -(-panels.major // rows))
        return Layout.blocked(
            (rows * repeats, panels.panel_width), (PRODUCER_SUBGROUPS, 1), (target.lanes // across, across), (1, vector)
        )

    def _fill_by_lanes(self) -> Loop:
        layout, panels, runs = self._lane_layout(), self.staged.layout, self.staged.runs
        lengths = panels.major, panels.panels * panels.panel_width
        blocks = [
            variable(name, ceil_divide(length, piece))
            for name, length, piece in zip(("major", "minor"), lengths, layout.shape, strict=True)
        ]
        major, minor = (
            block * at.extent + at % at.extent for block, at in zip(blocks, layout.coordinates, strict=True)
        )
        position = self._in_run_order(major, minor)
        major_bounds, minor_bounds = self._in_run_order(
            *(run.bounds(start + at) for run, start, at in zip(runs, self.corner, position, strict=True))
        )
        stops = [block.extent for block in blocks]
        if self.target.is_cpu:  # its loops stop where the operand does, so nothing past the end is read
            major_bounds = major_bounds if self._lies_across else ()
            stops = [
                ceil_divide(valid, piece)
                for valid, piece in zip(self._in_run_order(*self.valid), layout.shape, strict=True)
            ]
        value = scalar.masked(self.read_in_place(*position), major_bounds + minor_bounds)
        store = Store(
            layout, self.buffer, self._offset(*position), open_bounds([Bound(major, as_index(panels.major))]), value
        )
        if not (self.target.is_cpu and self._lies_across):
            return Loop(blocks[0], stops[0], (Loop(blocks[1], stops[1], (store,)),))
        side = self.target.float_vector
        fetched = Fragment("fetched", value.dtype, Layout.blocked((side, side), (1, 1), (1, 1), (side, 1)))
        turned = Fragment("turned", value.dtype, layout)
        body = Assign(fetched, value), Transpose(turned, fetched), dataclasses.replace(store, value=turned)
        return Loop(blocks[1], stops[1], (Loop(blocks[0], stops[0], body),))
