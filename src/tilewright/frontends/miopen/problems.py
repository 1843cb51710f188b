"""What a driver line asks for, apart from how it was spelled."""

import enum
import math
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from tilewright.dtypes import DType

Order: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class Operand:
    """An input or a result. `shape` is logical, and `order` lists its axes as they are stored, outermost first."""

    shape: tuple[int, ...]
    order: Order

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.order)

    @property
    def to_logical(self) -> Order:
        """The transposition that turns the stored array into the logical one."""
        return tuple(map(self.order.index, range(len(self.order))))


class Direction(enum.Flag):
    FORWARD = 1
    INPUT = 2
    WEIGHT = 4


@dataclass(frozen=True)
class Axis:
    """One spatial axis of a convolution."""

    size: int
    taps: int
    stride: int
    dilation: int
    padding: int
    output_padding: int

    def output_size(self, transposed: bool) -> int:
        span = (self.taps - 1) * self.dilation + 1
        if transposed:
            return (self.size - 1) * self.stride + span - 2 * self.padding + self.output_padding
        return (self.size + 2 * self.padding - span) // self.stride + 1


@dataclass(frozen=True)
class Convolution:
    """The sizes describe the forward direction. Logical shapes are channels first."""

    dtype: DType
    directions: Direction
    batch: int
    input_channels: int
    output_channels: int
    groups: int
    axes: tuple[Axis, ...]
    transposed: bool
    has_bias: bool
    input_order: Order
    weight_order: Order
    output_order: Order

    @cached_property
    def input(self) -> Operand:
        return Operand((self.batch, self.input_channels, *(axis.size for axis in self.axes)), self.input_order)

    @cached_property
    def weight(self) -> Operand:
        channels = self.input_channels, self.output_channels
        whole, shared = channels if self.transposed else channels[::-1]
        return Operand((whole, shared // self.groups, *(axis.taps for axis in self.axes)), self.weight_order)

    @cached_property
    def output(self) -> Operand:
        space = (axis.output_size(self.transposed) for axis in self.axes)
        return Operand((self.batch, self.output_channels, *space), self.output_order)

    @cached_property
    def bias(self) -> Operand:
        return Operand((self.output_channels,), (0,))

    @cached_property
    def inputs(self) -> dict[str, Operand]:
        return self._used(
            ("input", self.input, Direction.FORWARD | Direction.WEIGHT),
            ("weight", self.weight, Direction.FORWARD | Direction.INPUT),
            ("bias", self.bias, Direction.FORWARD if self.has_bias else Direction(0)),
            ("output_gradient", self.output, Direction.INPUT | Direction.WEIGHT),
        )

    @cached_property
    def outputs(self) -> dict[str, Operand]:
        return self._used(
            ("output", self.output, Direction.FORWARD),
            ("input_gradient", self.input, Direction.INPUT),
            ("weight_gradient", self.weight, Direction.WEIGHT),
            ("bias_gradient", self.bias, Direction.INPUT | Direction.WEIGHT if self.has_bias else Direction(0)),
        )

    def _used(self, *operands: tuple[str, Operand, Direction]) -> dict[str, Operand]:
        return {name: operand for name, operand, users in operands if users & self.directions}

    @property
    def operations(self) -> int:
        """Two for each product, those with padding included."""
        positions = math.prod((self.input if self.transposed else self.output).shape[2:])
        return 2 * len(self.directions) * self.batch * positions * math.prod(self.weight.shape)


@dataclass(frozen=True)
class MatrixProduct:
    """`alpha * a @ b + beta * c`. A batch of one has no batch axis."""

    dtype: DType
    batch: int
    rows: int
    columns: int
    depth: int
    alpha: float
    beta: float
    transposes_a: bool
    transposes_b: bool
    column_major: bool

    @cached_property
    def inputs(self) -> dict[str, Operand]:
        a = self._matrix(self.rows, self.depth, self.transposes_a)
        b = self._matrix(self.depth, self.columns, self.transposes_b)
        return {"a": a, "b": b} | ({"c": self.outputs["output"]} if self.beta else {})

    @cached_property
    def outputs(self) -> dict[str, Operand]:
        return {"output": self._matrix(self.rows, self.columns, transposed=False)}

    def _matrix(self, rows: int, columns: int, transposed: bool) -> Operand:
        swapped = transposed != self.column_major
        if self.batch == 1:
            return Operand((rows, columns), (1, 0) if swapped else (0, 1))
        return Operand((self.batch, rows, columns), (0, 2, 1) if swapped else (0, 1, 2))

    @property
    def operations(self) -> int:
        return 2 * self.batch * self.rows * self.columns * self.depth


Problem: TypeAlias = Convolution | MatrixProduct
