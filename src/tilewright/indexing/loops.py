"""Reshaping loop nests: splitting away divisions, merging contiguous loops, and flattening for tiling."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from tilewright.indexing.expression import ONE, ZERO, Binary, Index, Symbol, product, round_up, variable
from tilewright.indexing.maps import Bound, Bounds, Shape, delinearize, extents, open_bounds

Loops = tuple[Symbol, ...]


class Nest:
    """Loops, and the indices that use them. `values` gives each original loop in terms of the current ones."""

    def __init__(self, loops: Sequence[Symbol], indices: Sequence[Index]) -> None:
        self.loops, self.indices = list(loops), list(dict.fromkeys(indices))
        self.values: dict[Symbol, Index] = {loop: loop for loop in loops}

    def _replace(self, position: int, count: int, loops: Loops, values: dict[Symbol, Index]) -> None:
        self.loops[position : position + count] = loops
        self.indices = [index.substitute(values) for index in self.indices]
        self.values = {loop: value.substitute(values) for loop, value in self.values.items()}

    def split_digits(self) -> Nest:
        """A loop over 96 that is used as `i // 32` and `i % 32` becomes two, over 3 and 32."""
        for atom in divisions(self.indices):
            if (loop := atom.left) in self.loops and isinstance(loop, Symbol) and loop.extent % atom.right is ZERO:
                high, low = variable(f"{loop}h", loop.extent // atom.right), variable(f"{loop}l", atom.right)
                self._replace(self.loops.index(loop), 1, (high, low), {loop: high * atom.right + low})
                return self.split_digits()
        return self

    def merge_contiguous(self) -> Nest:
        """Two neighbouring loops become one if every index walks on from the end of the inner one."""
        for position in reversed(range(len(self.loops) - 1)):
            outer, inner = self.loops[position : position + 2]
            strides = [(index.stride(outer), index.stride(inner)) for index in self.indices]
            if all(step and jump is step * inner.extent for jump, step in strides):
                merged = variable(f"{outer}m", outer.extent * inner.extent)
                self._replace(position, 2, (merged,), {outer: ZERO, inner: merged})
        return self


def divisions(indices: Sequence[Index]) -> Iterator[Binary]:
    """The quotients and remainders of variables, at any depth."""
    for index in indices:
        for atom in index.atoms:
            if isinstance(atom, Binary) and atom.variables:
                yield from divisions([atom.left, atom.right])
                if atom.operator in ("//", "%"):
                    yield atom


@dataclass(frozen=True)
class Run:
    """Several loops walked as one axis of a tile, the innermost padded to a multiple.

    The 3x3 taps and 56 channels of a filter make a run of 504. Padded to 64 it is 576 long, and then no block of 64
    straddles two taps.
    """

    loops: Loops
    multiple: int = 1

    @cached_property
    def shape(self) -> Shape:
        if len(self.loops) < 2:
            return extents(self.loops)
        return (*extents(self.loops[:-1]), round_up(self.loops[-1].extent, self.multiple))

    @cached_property
    def extent(self) -> Index:
        return product(self.shape)

    @property
    def inner_extent(self) -> Index:
        return self.loops[-1].extent if self.loops else ONE

    def values(self, position: Index) -> dict[Symbol, Index]:
        return dict(zip(self.loops, delinearize(position, self.shape), strict=True))

    def bounds(self, position: Index) -> Bounds:
        """When `position` is an iteration of the loops, and not padding or past the end."""
        bounds = [Bound(position, self.extent)]
        if self.loops and self.shape[-1] is not self.inner_extent:
            bounds.append(Bound(position % self.shape[-1], self.inner_extent))
        return open_bounds(bounds)
