"""Index maps: which element an iteration touches, and whether there is one.

A padded convolution window of stride 2 over 56 rows reads `[2*row + tap - 1]` where `0 <= 2*row + tap - 1 < 56`.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tilewright.indexing.expression import ONE, ZERO, Index, Substitution, Symbol, product, recombine, total

Shape = tuple[Index, ...]

_TYPICAL_SIZE = 64
_MOST_INTRICACY = 128


class Bound(NamedTuple):
    """The condition `0 <= index < extent`."""

    position: Index
    extent: Index

    @property
    def symbols(self) -> frozenset[Symbol]:
        return self.position.symbols | self.extent.symbols

    @property
    def always_holds(self) -> bool:
        return self.position.is_within(self.extent)

    @property
    def never_holds(self) -> bool:
        return self.position.is_below(0) or (self.position - self.extent).is_nonnegative

    def substitute(self, values: Substitution) -> Bound:
        return Bound(self.position.substitute(values), self.extent.substitute(values))

    def evaluate(self, values: Mapping[Symbol, Any]) -> Any:
        position = self.position.evaluate(values)
        return (position >= 0) & (position < self.extent.evaluate(values))

    def __repr__(self) -> str:
        return f"0 <= {self.position} < {self.extent}"


Bounds = tuple[Bound, ...]


def open_bounds(bounds: Iterable[Bound]) -> Bounds:
    """Those that may fail, each once."""
    return tuple(bound for bound in dict.fromkeys(bounds) if not bound.always_holds)


def symbols_of(parts: Iterable[Index | Bound]) -> frozenset[Symbol]:
    return frozenset().union(*(part.symbols for part in parts))


class IndexMap(NamedTuple):
    indices: tuple[Index, ...]
    bounds: Bounds = ()

    @property
    def symbols(self) -> frozenset[Symbol]:
        return symbols_of((*self.indices, *self.bounds))

    def substitute(self, values: Substitution) -> IndexMap:
        bounds = (bound.substitute(values) for bound in self.bounds)
        return IndexMap(tuple(index.substitute(values) for index in self.indices)).restrict(bounds)

    @property
    def is_intricate(self) -> bool:
        """Whether composing it further costs too much. Each reshape of a transposed tensor may double its length."""
        return sum(index.intricacy for index in self.indices) > _MOST_INTRICACY

    def restrict(self, bounds: Iterable[Bound]) -> IndexMap:
        """Add bounds. One over several variables stays even if it holds: it tells copy engines of a window."""
        merged = dict.fromkeys((*self.bounds, *bounds))
        kept = (bound for bound in merged if len(bound.position.variables) > 1 or not bound.always_holds)
        return IndexMap(self.indices, tuple(kept))

    def flatten(self, strides: Sequence[Index]) -> IndexMap:
        return IndexMap((offset_of(self.indices, strides),), self.bounds)

    def __repr__(self) -> str:
        conditions = " and ".join(map(str, self.bounds))
        return f"[{', '.join(map(str, self.indices))}{conditions and ' if '}{conditions}]"


def row_major_strides(shape: Sequence[Index]) -> Shape:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def offset_of(indices: Sequence[Index], strides: Sequence[Index]) -> Index:
    return recombine(total(index * stride for index, stride in zip(indices, strides, strict=True)))


def linearize(indices: Sequence[Index], shape: Sequence[Index]) -> Index:
    return offset_of(indices, row_major_strides(shape))


def delinearize(flat: Index, shape: Sequence[Index]) -> tuple[Index, ...]:
    """The digits of `flat` in the mixed radix `shape`. The first digit takes whatever is left."""
    digits = []
    for extent in reversed(shape[1:]):
        digits.append(ZERO if extent is ONE else flat % extent)
        flat = flat // extent
    return (flat, *reversed(digits))[: len(shape)]


def extents(loops: Iterable[Symbol]) -> Shape:
    return tuple(loop.extent for loop in loops)


def count_at(count: Index, sizes: Mapping[Symbol, int]) -> int:
    """At least 1, so that estimates may divide by it."""
    return max(1, int(count.evaluate(sizes)))


def typical(count: Index) -> int:
    """A value to compare others with, where any outcome is right."""
    return int(count.evaluate(dict.fromkeys(count.symbols, _TYPICAL_SIZE)))


def trip_count(loops: Iterable[Symbol]) -> Index:
    return product(extents(loops))


def flat_position(loops: Sequence[Symbol]) -> Index:
    return linearize(loops, extents(loops))


def unflatten(loops: Sequence[Symbol], flat: Index) -> dict[Symbol, Index]:
    """The value of each loop at iteration `flat` of their nest."""
    return dict(zip(loops, delinearize(flat, extents(loops)), strict=True))
