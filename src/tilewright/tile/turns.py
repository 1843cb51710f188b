"""Products on a CPU, which has registers for one small tile of the sums, and so takes those tiles in turn.

    for each panel of columns:
        for each block of rows:
            registers = the sums so far, from scratch
            for each k: registers += left[rows, k] * right[k, columns]
            scratch = registers

A panel is read once for each block. Meanwhile the blocks fetch a share each of the panel that comes next, so that
memory is busy all the time and no block waits for it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tilewright.buffers import Buffer
from tilewright.config.lowering import Pair
from tilewright.dispatch.ir import read
from tilewright.graph import scalar
from tilewright.graph.scalar import apply
from tilewright.indexing.expression import ONE, ZERO, Index, Symbol, as_index, ceil_divide, minimum, variable
from tilewright.indexing.layout import Layout
from tilewright.indexing.maps import Bound, Bounds
from tilewright.runtime.arrays import LINE_BYTES
from tilewright.targets.records import DotInstruction
from tilewright.tile.ir import Assign, Block, Dot, Fragment, Loop, Prefetch, Statement, Store, When
from tilewright.tile.multiply_add import Reader

Ahead = tuple[Buffer, Index, Index]  # the panel that comes next: its buffer, its start, and its elements for each k


@dataclass(frozen=True)
class Turns:
    """The register tiles that cover a `shape`, of which only the `valid` part need be computed."""

    tile: Pair
    vector: int
    shape: Pair
    valid: tuple[Index, Index]
    all_rows: Index  # of which these are a tile

    @property
    def panel(self) -> Symbol:
        return variable("panel", self.shape[1] // self.tile[1])

    @property
    def block(self) -> Symbol:
        return variable("block", self.shape[0] // self.tile[0])

    @property
    def counts(self) -> tuple[Index, Index]:
        """Of blocks, and of panels."""
        return ceil_divide(self.valid[0], self.tile[0]), ceil_divide(self.valid[1], self.tile[1])

    @property
    def corner(self) -> tuple[Index, Index]:
        return self.block * self.tile[0], self.panel * self.tile[1]

    @property
    def rows(self) -> Index:
        """Of this block."""
        return minimum(self.valid[0] - self.corner[0], self.tile[0])

    def layout(self, rows: int) -> Layout:
        return Layout.blocked((rows, self.tile[1]), (1, 1), (1, 1), (1, self.vector))

    def each(self, *body: Statement) -> Loop:
        return Loop(self.panel, self.counts[1], (Loop(self.block, self.counts[0], body),))

    def multiply(
        self,
        sums: Buffer,
        place: Callable[[Index, Index], Index],
        operands: tuple[Reader, Reader],
        depth: Index,
        keeps: Bounds,
        dot: DotInstruction | None = None,
        ahead: Ahead | None = None,
        tap_depth: int = 0,
    ) -> Block:
        """One block. It adds to what `sums` held if the bounds of `keeps` hold.

        With a `tap_depth`, each stretch of that length is a loop of its own, before which the rows find their pixels.
        """

        def part(rows: int, first: Index) -> Block:
            layout, corner = self.layout(rows), (self.corner[0] + first, self.corner[1])
            registers = Fragment("accumulator", sums.dtype, layout)
            row, column = (start + at % at.extent for start, at in zip(corner, layout.coordinates, strict=True))
            left, right = operands[0](row, k), operands[1](column, k)
            work = Dot(registers, left, right, dot) if dot else Assign(registers, apply("fma", left, right, registers))
            loop = Loop(inner, stretch or depth, (work, *(self._prefetches(ahead, rows, depth, k) if ahead else ())))
            return (
                Assign(registers, scalar.masked(read(sums, place(row, column)), keeps)),
                Loop(tap, depth // stretch, (loop,)) if stretch else loop,
                Store(layout, sums, place(row, column), (), registers),
            )

        assert depth.range
        stretch = as_index(tap_depth) if tap_depth and not depth.is_below(tap_depth + 1) else None
        inner = variable("k", stretch or depth.range[1])
        tap = variable("tap", ceil_divide(depth.range[1], inner.extent))
        k = tap * stretch + inner if stretch else inner
        return tuple(When(bounds, part(rows, first)) for rows, first, bounds in self._parts())

    def _prefetches(self, ahead: Ahead, rows: int, depth: Index, k: Index) -> Iterator[Prefetch]:
        """Two blocks or more ask for every line between them. A short one has the time to do so alone."""
        buffer, start, length = ahead
        count = -(-length.offset * buffer.dtype.bytes // LINE_BYTES // (1 if 2 * rows <= self.tile[0] else 2))
        stride = ceil_divide(length, self.counts[0])
        return (Prefetch(buffer, start + (self.block * depth + k) * stride + stride * n // count) for n in range(count))

    def _parts(self) -> Iterator[tuple[int, Index, Bounds]]:
        """The heights that a block is made of, each with its first row and when it is needed."""
        tallest, count = self.tile[0], self.all_rows.constant
        if count is None or count >= tallest:
            yield tallest, ZERO, (Bound(tallest - self.rows, ONE),)
        if count is not None and count % tallest:
            yield count % tallest, ZERO, (Bound(self.rows, ONE * tallest),)
        for rows in (1 << bit for bit in range((tallest - 1).bit_length()) if count is None):
            if self.all_rows.alignment % math.lcm(tallest, 2 * rows):
                bounds = Bound(self.rows, ONE * tallest), Bound(1 - self.rows // rows % 2, ONE)
                yield rows, self.rows // (2 * rows) * 2 * rows, bounds
