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
from tilewright.indexing.expression import ONE, ZERO, Index, Symbol, ceil_divide, minimum, variable
from tilewright.indexing.layout import Layout
from tilewright.indexing.maps import Bound, Bounds
from tilewright.runtime.arrays import LINE_BYTES
from tilewright.targets.records import DotInstruction
from tilewright.tile.ir import Assign, Block, Dot, Fragment, Loop, Prefetch, Store, When
from tilewright.tile.multiply_add import Reader, multiply_add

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

    def each(self, *body: Block) -> Loop:
        return Loop(self.panel, self.counts[1], (Loop(self.block, self.counts[0], sum(body, ())),))

    def multiply(
        self,
        sums: Buffer,
        place: Callable[[Index, Index], Index],
        operands: tuple[Reader, Reader],
        depth: Index,
        keeps: Bounds,
        dot: DotInstruction | None = None,
        ahead: Ahead | None = None,
    ) -> Block:
        """One block. It adds to what `sums` held if the bounds of `keeps` hold."""

        def part(rows: int, first: Index) -> Block:
            layout, corner = self.layout(rows), (self.corner[0] + first, self.corner[1])
            registers = Fragment("accumulator", sums.dtype, layout)
            row, column = (at % at.extent for at in layout.coordinates)
            offset = place(corner[0] + row, corner[1] + column)
            left, right = map(_from, operands, corner)
            loop = multiply_add(registers, left, right, depth, 1)
            words = left(row, loop.variable), right(column, loop.variable)
            body = (Dot(registers, *words, dot),) if dot else loop.body
            if ahead:
                buffer, start, length = ahead
                stride = ceil_divide(length, self.counts[0])
                start += (self.block * depth + loop.variable) * stride
                # Two blocks or more ask for every line between them. A short one has the time to do so alone.
                count = -(-length.offset * buffer.dtype.bytes // LINE_BYTES // (1 if 2 * rows <= self.tile[0] else 2))
                body += tuple(Prefetch(buffer, start + stride * n // count) for n in range(count))
            earlier = scalar.masked(read(sums, offset), keeps)
            return (
                Assign(registers, earlier),
                Loop(loop.variable, loop.stop, body),
                Store(layout, sums, offset, (), registers),
            )

        return tuple(When(bounds, part(rows, first)) for rows, first, bounds in self._parts())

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


def _from(reader: Reader, first: Index) -> Reader:
    return lambda position, k: reader(first + position, k)
