"""Reads a driver line into a problem, giving each flag the meaning that MIOpen's driver gives it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from tilewright.dtypes import DType
from tilewright.errors import Error
from tilewright.frontends.miopen.flags import CONVOLUTION_FLAGS, MATRIX_PRODUCT_FLAGS, read_flags, with_defaults
from tilewright.frontends.miopen.lines import COMMANDS, split_line
from tilewright.frontends.miopen.problems import Axis, Convolution, Direction, MatrixProduct, Order, Problem

_LAYOUT_FLAGS = "in_layout", "fil_layout", "out_layout"
_AXIS_FLAGS = "in", "fil", "conv_stride", "dilation", "pad", "trans_output_pad"  # in the order of `Axis`
_MOST_ELEMENTS = 2**48


def parse_line(line: str) -> Problem:
    try:
        command, words = split_line(line)
        problem = (_convolution if command.startswith("conv") else _matrix_product)(COMMANDS[command], words)
        for name, operand in (problem.inputs | problem.outputs).items():
            if math.prod(operand.shape) > _MOST_ELEMENTS:
                raise Error(f"no memory holds {name!r} of shape {list(operand.stored_shape)}; use smaller sizes")
    except Error as error:
        raise Error(f"{error} (in {line.strip()!r})") from None
    return problem


def _matrix_product(dtype: DType, words: Sequence[str]) -> MatrixProduct:
    values = with_defaults(read_flags(words, MATRIX_PRODUCT_FLAGS), MATRIX_PRODUCT_FLAGS)
    return MatrixProduct(
        dtype,
        batch=values["batch_count"],
        rows=values["a_h"],
        columns=values["b_w"],
        depth=values["a_w"],
        alpha=values["alpha"],
        beta=values["beta"],
        transposes_a=bool(values["transA"]),
        transposes_b=bool(values["transB"]),
        column_major=bool(values["isColMajor"]),
    )


def _convolution(dtype: DType, words: Sequence[str]) -> Convolution:
    given = read_flags(words, CONVOLUTION_FLAGS)
    values = with_defaults(given, CONVOLUTION_FLAGS)
    letters, transposed, groups = _spatial_letters(given), values["mode"] == "trans", max(values["group_count"], 1)
    if values["in_channels"] % groups or values["out_channels"] % groups:
        raise Error(f"-g {groups} must divide both -c {values['in_channels']} and -k {values['out_channels']}")
    axes = [Axis(*(values[f"{name}_{letter}"] for name in _AXIS_FLAGS)) for letter in letters.lower()]
    if not transposed:
        axes = _apply_pad_mode([dataclasses.replace(axis, output_padding=0) for axis in axes], values["pad_mode"])
    for letter, axis in zip(letters, axes, strict=True):
        if axis.output_size(transposed) < 1:
            raise Error(
                f"along {letter}, a size of {axis.size} with filter {axis.taps}, dilation {axis.dilation} and padding "
                f"{axis.padding} leaves no output; use {'less' if transposed else 'more'} padding or a larger input"
            )
    input_order, weight_order, output_order = (_order(flag, values[flag], "NC" + letters) for flag in _LAYOUT_FLAGS)
    return Convolution(
        dtype,
        directions=Direction(values["forw"]) or ~Direction(0),
        batch=values["batchsize"],
        input_channels=values["in_channels"],
        output_channels=values["out_channels"],
        groups=groups,
        axes=tuple(axes),
        transposed=transposed,
        has_bias=bool(values["bias"]),
        input_order=input_order,
        weight_order=weight_order,
        output_order=output_order,
    )


def _spatial_letters(given: dict[str, Any]) -> str:
    """Which of depth, height and width the convolution has. A layout names them, and so implies the rank."""
    layout = next((given[flag] for flag in _LAYOUT_FLAGS if given.get(flag)), "")
    named = "".join(letter for letter in "DHW" if letter in layout)
    rank = given.get("spatial_dim") or len(named) or 2
    if len(named) == rank:
        return named
    if rank > 1:
        return "DHW"[-rank:]
    sized = "".join(letter for letter in "HW" if given.get(f"in_{letter.lower()}", 1) > 1)
    if len(sized) > 1:
        raise Error("--spatial_dim 1 has one axis, but both -H and -W are above 1; leave one out")
    return sized or "H"


def _order(flag: str, layout: str | None, logical: str) -> Order:
    if layout and sorted(layout) != sorted(logical):
        raise Error(
            f"--{flag} is {layout!r}: a {len(logical) - 2}-D convolution needs the letters {logical} "
            f"in some order, such as N{logical[2:]}C"
        )
    return tuple(map(logical.index, layout or logical))


def _apply_pad_mode(axes: list[Axis], mode: str) -> list[Axis]:
    """The driver pads both sides alike, rounding down, and leaves the padding of a dilated filter as it was given."""
    if mode == "default" or (any(axis.dilation > 1 for axis in axes) and any(axis.taps > 1 for axis in axes)):
        return axes

    def padding(axis: Axis) -> int:
        return max(axis.taps - (axis.size % axis.stride or axis.stride), 0) // 2 if mode == "same" else 0

    return [dataclasses.replace(axis, padding=padding(axis)) for axis in axes]
