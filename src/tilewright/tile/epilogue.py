"""Puts expressions of a dispatch's loops in terms of a tile, and stores results from one."""

import functools

from tilewright.buffers import Buffer, Space
from tilewright.config.staged import Staged
from tilewright.dispatch.ir import Result
from tilewright.graph import scalar
from tilewright.graph.approximations import roughly
from tilewright.graph.scalar import Scalar
from tilewright.indexing.expression import Index, as_index
from tilewright.indexing.layout import Layout, Level
from tilewright.indexing.loops import Run
from tilewright.tile.ir import Box, StagedStore, Store


class Placement:
    """An element's `position` in two runs. `known` has what is on chip already."""

    def __init__(
        self,
        runs: tuple[Run, Run],
        position: tuple[Index, Index],
        known: dict[Scalar, Scalar],
        is_gpu: bool = True,
    ) -> None:
        self.runs, self.position, self.known, self.is_gpu = runs, position, known, is_gpu
        self.values = runs[0].values(position[0]) | runs[1].values(position[1])
        # A CPU's loops stop at the last row.
        self.bounds = runs[0].bounds(position[0]) if is_gpu else (), runs[1].bounds(position[1])
        self._placed = functools.cache(self._place)

    def __call__(self, node: Scalar) -> Scalar:
        return self._placed(node)

    def _place(self, node: Scalar) -> Scalar:
        if node in self.known:
            return self.known[node]
        placed = node.rebuild(self, self.values)
        if not isinstance(node, scalar.Load | scalar.Check):
            return placed
        # A bias needs no row bound, and without one a lane loads it once for all its rows.
        sides = zip(self.runs, self.bounds, strict=True)
        needed = (bounds for run, bounds in sides if not node.symbols.isdisjoint(run.loops))
        return scalar.restrict(placed, sum(needed, ()))

    def store(
        self, layout: Layout, result: Result, piece: Staged | None, slots: int, staged: list[Buffer]
    ) -> Store | StagedStore:
        """With a `piece`, it goes through a new buffer that is added to `staged`. `slots` counts all subgroups'."""
        offset = result.offset.substitute(self.values)
        value = self(result.value)
        value = roughly(value) if self.is_gpu and value.dtype.is_float and value.dtype.bytes == 2 else value
        store = Store(layout, result.buffer, offset, self.bounds[0] + self.bounds[1], value)
        if piece is None:
            return store
        dtype, box = piece.value.dtype, None
        size = as_index(piece.bytes // dtype.bytes * slots)
        staged.append(buffer := Buffer(f"result_pieces{len(staged)}", dtype, size, Space.STAGED))
        if copy := piece.copy:
            box = Box(copy.tensor_map, tuple(index.substitute(copy.at(*self.position)) for index in copy.coordinates))
        return StagedStore(store, buffer, piece.layout, slots // layout.count(Level.SUBGROUP), box)
