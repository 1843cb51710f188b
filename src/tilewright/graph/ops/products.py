"""Products and convolutions with their axes in any order."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright.graph.ir import Tensor, new_loops
from tilewright.graph.ops import convolutions, slices, views
from tilewright.graph.ops.arranging import merge_axes, move_axis, split_axis
from tilewright.graph.ops.einsum import Term, sum_over_labels
from tilewright.graph.ops.elementwise import common_type
from tilewright.graph.ops.windows import Window, output_sizes
from tilewright.graph.scalar import Load, literal
from tilewright.graph.sizes import assume_equal
from tilewright.indexing.expression import ONE, ZERO, as_index


class Pairing(NamedTuple):
    """Axes of two tensors that run together."""

    left: Sequence[int] = ()
    right: Sequence[int] = ()


def contract(left: Tensor, right: Tensor, summed: Pairing, batch: Pairing = Pairing()) -> Tensor:  # noqa: B008
    """The result has the batch axes, then the others of `left`, then those of `right`. It is not yet rounded."""
    problem = f"cannot multiply {list(left.shape)} by {list(right.shape)}: the paired sizes must agree"
    common_type(left, right)
    labels = [list(range(left.rank)), list(range(left.rank, left.rank + right.rank))]
    for own, other in [*zip(*batch, strict=True), *zip(*summed, strict=True)]:
        assume_equal(left.shape[own], right.shape[other], problem)
        labels[1][other] = own
    kept = [*batch.left, *(label for side in labels for label in side if label not in summed.left)]
    return sum_over_labels([Term(left, labels[0]), Term(right, labels[1])], kept).tensor


def groups_to_channels(x: Tensor, groups: int) -> Tensor:
    """[groups * batch, channels, ...] as [batch, groups * channels, ...]."""
    return merge_axes(_swapped(split_axis(x, 0, groups)), 1)


def _swapped(x: Tensor) -> Tensor:
    return move_axis(x, 1, 0)


def _is_flipped(weight: Tensor) -> bool:
    taps = new_loops(weight.shape)
    read = weight.read(taps)
    return isinstance(read, Load) and any(i.coefficient(tap).is_below(0) for i in read.map.indices for tap in taps[2:])


def spread_convolution(
    x: Tensor, weight: Tensor, windows: Sequence[Window], spacings: Sequence[int], groups: int
) -> Tensor:
    """The pixels of `x` lie `spacings` apart, with zeros between them.

    That, or a flipped weight, marks an input gradient, which multiplies no such zeros and reads the weight as it lies.
    """
    gaps = [ZERO, ZERO, *(as_index(spacing - 1) for spacing in spacings)]
    spread = slices.spread(x, gaps, literal(0, x.dtype))
    if (spread is x and not _is_flipped(weight)) or x.size is ZERO or any(window.stride > 1 for window in windows):
        return convolutions.convolution(spread, weight, None, windows, groups)
    forward = [
        replace(
            window, stride=spacing, before=window.span - ONE - window.before, after=window.span - ONE - window.after
        )
        for window, spacing in zip(windows, spacings, strict=True)
    ]
    weight = views.flip(_swapped(groups_to_channels(weight, groups)), range(2, weight.rank))
    return convolutions.input_gradient(x, weight, None, forward, groups, output_sizes(spread, windows))


def convolution_over_batch(x: Tensor, weight: Tensor, windows: Sequence[Window], groups: int) -> Tensor:
    """The groups cut axis 0 of `x`. It is the weight gradient of the convolution with axes 0 and 1 swapped."""
    forward = []
    for window, length in zip(windows, x.shape[2:], strict=True):
        count = window.count(length)
        after = (count - 1) * window.stride + window.span - length - window.before
        forward.append(Window(count, window.dilation, window.stride, window.before, after))
    return _swapped(convolutions.weight_gradient(_swapped(weight), _swapped(x), forward, groups))
