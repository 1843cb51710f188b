"""Convolution in its three directions.

Images are [batch, channels, *space] and weights are [filters, channels / groups, *taps]; other orders are views.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilewright.dtypes import DType
from tilewright.errors import Error
from tilewright.graph import scalar
from tilewright.graph.ir import Assembled, Piece, Tensor, compute, new_loops, positions
from tilewright.graph.ops.contractions import sum_of_products
from tilewright.graph.ops.elementwise import cast, common_type, pointwise
from tilewright.graph.ops.views import At, reshape
from tilewright.graph.ops.windows import Window, output_sizes, slide
from tilewright.graph.scalar import Scalar
from tilewright.graph.sizes import assume_equal
from tilewright.indexing.expression import ONE, ZERO, Index, as_index, ceil_divide
from tilewright.indexing.maps import Bound


def _per_group(count: Index, groups: int) -> Index:
    problem = f"{count} channels cannot be divided into {groups} groups"
    if groups < 1:
        raise Error(problem)
    assume_equal(count // groups * groups, count, problem)
    return count // groups


def _finish(totals: Tensor, bias: Tensor | None, dtype: DType) -> Tensor:
    """Add the bias to [batch, groups, channels, ...], and round once."""
    if bias is not None:
        bias = reshape(bias, [*totals.shape[1:3], *[ONE] * (totals.rank - 3)])
        totals = pointwise(lambda total, shift: total + scalar.cast(shift, total.dtype), totals, bias)
    return cast(totals, dtype)


def _assume_gradient_fits(gradient: Tensor, shape: Sequence[Index]) -> None:
    problem = f"the gradient is {list(gradient.shape)}, but the convolution's result is {list(shape)}"
    if gradient.rank != len(shape):
        raise Error(problem)
    for given, expected in zip(gradient.shape, shape, strict=True):
        assume_equal(given, expected, problem)


def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, windows: Sequence[Window], groups: int) -> Tensor:
    dtype, counts = common_type(x, weight), output_sizes(x, windows)
    problem = f"an input of {list(x.shape)} in {groups} groups does not fit a weight of {list(weight.shape)}"
    if weight.rank != x.rank:
        raise Error(problem)
    filters, channels = _per_group(weight.shape[0], groups), weight.shape[1]
    assume_equal(x.shape[1], channels * groups, problem)
    loops = new_loops([*weight.shape[2:], channels])

    def element(at: At) -> Scalar:
        (image, group, output), (*taps, channel) = at[:3], positions(loops)
        pixel, bounds = slide(x, windows, at[3:], tuple(taps))
        value = x.read([image, group * channels + channel, *pixel], bounds)
        return sum_of_products(loops, value, weight.read([group * filters + output, channel, *taps]))

    totals = compute([x.shape[0], groups, filters, *counts], element)
    return reshape(_finish(totals, bias, dtype), [x.shape[0], weight.shape[0], *counts])


def weight_gradient(gradient: Tensor, x: Tensor, windows: Sequence[Window], groups: int) -> Tensor:
    dtype, taps = common_type(gradient, x), [window.taps for window in windows]
    _assume_gradient_fits(gradient, [x.shape[0], *gradient.shape[1:2], *output_sizes(x, windows)])
    filters, channels = _per_group(gradient.shape[1], groups), _per_group(x.shape[1], groups)
    loops = new_loops([gradient.shape[0], *gradient.shape[2:]])

    def element(at: At) -> Scalar:
        (group, output, channel), (image, *place) = at[:3], positions(loops)
        pixel, bounds = slide(x, windows, tuple(place), at[3:])
        value = x.read([image, group * channels + channel, *pixel], bounds)
        return sum_of_products(loops, gradient.read([image, group * filters + output, *place]), value)

    totals = compute([groups, filters, channels, *taps], element)
    return reshape(cast(totals, dtype), [gradient.shape[1], channels, *taps])


class _Phases(NamedTuple):
    """The positions `stride * step + first + phase` of one axis, which all meet the same rows of the gradient.

    Through tap `first_tap + phase + tap_step * t` such a position meets row `step + first_row - row_step * t`.
    """

    stride: int
    first: int
    phases: int
    steps: Index
    taps: int = 0
    first_tap: int = 0
    tap_step: int = 0
    first_row: int = 0
    row_step: int = 0


def _phases(window: Window, length: Index) -> list[_Phases]:
    if window.taps.constant is None or window.before.constant is None:
        raise Error("the input gradient needs a filter size and a padding that are not dynamic")
    stride, dilation, common = window.stride, window.dilation, math.gcd(window.stride, window.dilation)
    runs: list[_Phases] = []
    for first in range(stride):
        reach = first + window.before.offset
        taps = [tap for tap in range(window.taps.offset) if (reach - tap * dilation) % stride == 0]
        run = _Phases(stride, first, 1, ceil_divide(length - first, stride))
        if taps:
            row = (reach - taps[0] * dilation) // stride
            run = _Phases(*run[:4], len(taps), taps[0], stride // common, row, dilation // common)
        if runs and run == (last := runs[-1])._replace(
            first=first, phases=1, first_tap=last.taps and last.first_tap + last.phases
        ):
            runs[-1] = last._replace(phases=last.phases + 1)
        elif run.steps is not ZERO:
            runs.append(run)
    return runs


def _pieces(windows: Sequence[Window], space: Sequence[Index]) -> Iterator[tuple[_Phases, ...]]:
    """Once one axis has no taps the result is zero, and the axes after it need not be cut."""
    if not windows:
        yield ()
        return
    for run in _phases(windows[0], space[0]):
        rests = (
            _pieces(windows[1:], space[1:]) if run.taps else [tuple(_Phases(1, 0, 1, length) for length in space[1:])]
        )
        yield from ((run, *rest) for rest in rests)


def input_gradient(
    gradient: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    windows: Sequence[Window],
    groups: int,
    space: Sequence[Index],
) -> Tensor:
    """Also the transposed convolution. With a stride, each phase is a convolution of stride 1 over some of the taps."""
    dtype, images = common_type(gradient, weight), gradient.shape[0]
    _assume_gradient_fits(gradient, [images, weight.shape[0], *map(Window.count, windows, space)])
    filters, channels = _per_group(weight.shape[0], groups), weight.shape[1]

    def piece(runs: Sequence[_Phases]) -> Piece:
        loops = new_loops([*(run.taps for run in runs), filters])

        def element(at: At) -> Scalar:
            if not all(run.taps for run in runs):
                return scalar.literal(0, dtype.computed)
            (image, group, channel), (*ts, output) = at[:3], positions(loops)
            rows = [step + run.first_row - t * run.row_step for run, step, t in zip(runs, at[3::2], ts, strict=True)]
            taps = [phase + run.first_tap + t * run.tap_step for run, phase, t in zip(runs, at[4::2], ts, strict=True)]
            value = gradient.read([image, group * filters + output, *rows], map(Bound, rows, gradient.shape[2:]))
            return sum_of_products(loops, value, weight.read([group * filters + output, channel, *taps]))

        shape = [images, as_index(groups), channels, *(n for run in runs for n in (run.steps, ONE * run.phases))]
        axes = new_loops(shape)
        image, group, channel, *at = positions(axes)
        pixel = (
            step * run.stride + run.first + phase for run, step, phase in zip(runs, at[::2], at[1::2], strict=True)
        )
        return Piece(_finish(compute(shape, element), bias, dtype), axes, (image, group * channels + channel, *pixel))

    pieces, shape = tuple(map(piece, _pieces(windows, space))), (images, channels * groups, *space)
    return reshape(pieces[0].tensor, shape) if len(pieces) == 1 else Assembled(dtype, shape, pieces)
