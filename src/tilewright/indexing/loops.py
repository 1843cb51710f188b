"""Reshaping loop nests: splitting away divisions, merging contiguous loops, and flattening for tiling."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.indexing.expression import ONE, ZERO, Binary, Index, Symbol, ceil_divide, product, round_up, variable
from tilewright.indexing.maps import Bound, Bounds, Shape, delinearize, extents, open_bounds, typical

Loops = tuple[Symbol, ...]
_remembered = functools.lru_cache(maxsize=1024)  # the configs of a dispatch make the same few runs again and again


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


def solve(offset: Index, found: Index) -> dict[Symbol, Index] | None:
    """The values of its variables that make `offset` equal `found`, if there is one way only."""
    strides = {loop: stride for loop in sorted(offset.variables, key=str) if (stride := offset.stride(loop))}
    if len(strides) < len(offset.variables):
        return None
    values: dict[Symbol, Index] = {}
    rest, room = found - offset.substitute(dict.fromkeys(strides, ZERO)), None
    for loop in sorted(strides, key=lambda loop: -typical(strides[loop])):
        stride = strides[loop]
        if typical(stride) < 1 or (room and not (room - stride * loop.extent).is_nonnegative):
            return None
        values[loop], rest, room = rest // stride, rest % stride, stride
    is_inside = all(value.is_within(loop.extent) for loop, value in values.items())
    return values if rest is ZERO and is_inside else None


class _Digit(NamedTuple):
    loop: Symbol
    radix: Index
    weight: int


@dataclass(frozen=True)
class Run:
    """Several loops walked as one axis of a tile.

    The innermost may be padded to a multiple. The 3x3 taps and 56 channels of a filter make a run of 504; padded to 64
    it is 576 long, and then no block of 64 straddles two taps. If `blocked`, those blocks are the outermost digit, so
    all taps of the same channels are neighbours.

    With a `patch`, the two innermost loops are walked in rectangles of that size, each in strips of `strip` columns.
    """

    loops: Loops
    multiple: int = 1
    blocked: bool = False
    patch: tuple[int, int] | None = None
    strip: int = 1

    @property
    @_remembered
    def _digits(self) -> list[_Digit]:
        digits = [_Digit(loop, loop.extent, 1) for loop in self.loops]
        if len(digits) < 2:
            return digits
        outer, inner = self.loops[-2:]

        def blocks(loop: Symbol, length: int) -> _Digit:
            return _Digit(loop, ceil_divide(loop.extent, length), length)

        if self.patch:
            height, width = self.patch
            within = (inner, width // self.strip, self.strip), (outer, height, 1), (inner, self.strip, 1)
            return [
                *digits[:-2],
                blocks(outer, height),
                blocks(inner, width),
                *(_Digit(x, ONE * n, w) for x, n, w in within),
            ]
        if self.blocked:
            return [blocks(inner, self.multiple), *digits[:-1], _Digit(inner, ONE * self.multiple, 1)]
        return [*digits[:-1], _Digit(inner, round_up(inner.extent, self.multiple), 1)]

    @property
    @_remembered
    def shape(self) -> Shape:
        return tuple(digit.radix for digit in self._digits)

    @property
    @_remembered
    def extent(self) -> Index:
        return product(self.shape)

    @property
    def inner_extent(self) -> Index:
        return self.loops[-1].extent if self.loops else ONE

    @property
    def is_flat(self) -> bool:
        """Whether it visits the iterations in their own order, with nothing in between."""
        return self.shape == extents(self.loops)

    def values(self, position: Index) -> dict[Symbol, Index]:
        values = dict.fromkeys(self.loops, ZERO)
        for digit, value in zip(self._digits, delinearize(position, self.shape), strict=True):
            values[digit.loop] += value * digit.weight
        return values

    def bounds(self, position: Index) -> Bounds:
        """When `position` is an iteration of the loops, and not padding or past the end."""
        padded = [
            loop for loop in self.loops if product(x.radix for x in self._digits if x.loop is loop) is not loop.extent
        ]
        values = self.values(position) if padded else {}
        return open_bounds([Bound(position, self.extent), *(Bound(values[loop], loop.extent) for loop in padded)])
