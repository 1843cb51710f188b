"""Layouts: where each element of a tile lives, in registers or in staged memory.

A register layout writes each coordinate as mixed-radix digits, and each digit is read from the subgroup number,
the lane number, the register number or the position in a vector. A 16x8 tile in which four neighbouring lanes
share a row, each holding two adjacent columns of two rows that are eight apart, is

    rows:    register 2, lane 8 (stride 4)
    columns: lane 4, element 2

so register 1 of lane 6 holds row 8 + 1 and columns 4 and 5. Counts need not be powers of two.
"""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tilewright.indexing.expression import ZERO, Index, Symbol, as_index, exclusive_or, variable


class Level(enum.Enum):
    SUBGROUP = "subgroup"
    LANE = "lane"
    REGISTER = "register"
    ELEMENT = "element"


class Digit(NamedTuple):
    """`number // stride % radix`, where the number is the one that `level` names."""

    level: Level
    radix: int
    stride: int = 1


def element_of(width: int) -> Symbol:
    """The position within a vector."""
    return variable("element", width)


@dataclass(frozen=True)
class Layout:
    axes: tuple[tuple[Digit, ...], ...]  # for each axis, the most significant digit first

    @staticmethod
    def blocked(
        tile: tuple[int, int], subgroups: tuple[int, int], lanes: tuple[int, int], vector: tuple[int, int]
    ) -> Layout:
        """Cover `tile` with a grid of subgroups, each repeating a grid of lanes that hold one vector each."""
        repeats = [tile[axis] // (subgroups[axis] * lanes[axis] * vector[axis]) for axis in (0, 1)]
        minor = 0 if vector[0] > 1 else 1  # neighbouring lanes continue the vector, so that accesses coalesce

        def digits(axis: int) -> tuple[Digit, ...]:
            counts = {Level.SUBGROUP: subgroups, Level.REGISTER: repeats, Level.LANE: lanes}
            outer = (Digit(level, n[axis], 1 if axis == minor else n[minor]) for level, n in counts.items())
            return tuple(digit for digit in (*outer, Digit(Level.ELEMENT, vector[axis])) if digit.radix > 1)

        return Layout((digits(0), digits(1)))

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.prod(digit.radix for digit in digits) for digits in self.axes)

    @cached_property
    def coordinates(self) -> tuple[Symbol, ...]:
        """The variables by which a statement over this tile names an element."""
        return tuple(variable(name, extent) for name, extent in zip(("row", "column"), self.shape, strict=True))

    def count(self, level: Level) -> int:
        return math.prod(digit.radix for digits in self.axes for digit in digits if digit.level is level)

    def without_columns(self) -> Layout:
        """One register for each of a lane's rows. The lanes that share a row are still its columns."""
        rows, count = [], 1
        for digit in reversed(self.axes[0]):
            rows.append(digit._replace(stride=count) if digit.level is Level.REGISTER else digit)
            count *= digit.radix if digit.level is Level.REGISTER else 1
        return Layout((tuple(rows[::-1]), tuple(digit for digit in self.axes[1] if digit.level is Level.LANE)))

    def position(self, subgroup: Index, lane: Index, register: int, element: Index) -> tuple[Index, ...]:
        numbers = {
            Level.SUBGROUP: subgroup,
            Level.LANE: lane,
            Level.REGISTER: as_index(register),
            Level.ELEMENT: element,
        }
        position = []
        for digits in self.axes:
            coordinate = ZERO
            for digit in digits:
                coordinate = coordinate * digit.radix + numbers[digit.level] // digit.stride % digit.radix
            position.append(coordinate)
        return tuple(position)

    def __str__(self) -> str:
        axes = (" ".join(f"{d.level.value}:{d.radix}/{d.stride}" for d in digits) or "1" for digits in self.axes)
        return f"<{' x '.join(axes)}>"


class Swizzle(NamedTuple):
    """Permutes the pieces of each row by the number of its line, so that a column spreads over all banks.

    All three are in elements. `row_width // access_width` must be a power of two.
    """

    row_width: int
    access_width: int
    line_width: int

    def apply(self, offset: Index) -> Index:
        pieces = self.row_width // self.access_width
        piece = exclusive_or(offset // self.access_width % pieces, offset // self.line_width % pieces)
        return offset // self.row_width * self.row_width + piece * self.access_width + offset % self.access_width


@dataclass(frozen=True)
class PanelLayout:
    """A matrix in memory, cut along its contiguous (minor) axis into panels that lie one after another."""

    major: int
    minor: int
    panel_width: int
    swizzle: Swizzle | None = None

    @property
    def panels(self) -> int:
        return -(-self.minor // self.panel_width)

    @property
    def size(self) -> int:
        return self.panels * self.major * self.panel_width

    def unswizzled(self, major: Index, minor: Index) -> Index:
        if self.panels == 1:
            return major * self.panel_width + minor
        return (minor // self.panel_width * self.major + major) * self.panel_width + minor % self.panel_width

    def offset(self, major: Index, minor: Index) -> Index:
        offset = self.unswizzled(major, minor)
        return self.swizzle.apply(offset) if self.swizzle else offset
