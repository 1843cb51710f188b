"""Convolution."""

from collections.abc import Sequence

from tilewright.errors import Error
from tilewright.graph import scalar
from tilewright.graph.ir import Tensor, compute, new_loops, positions
from tilewright.graph.ops.contractions import sum_of_products
from tilewright.graph.ops.elementwise import cast, common_type, pointwise
from tilewright.graph.ops.views import At, reshape
from tilewright.graph.ops.windows import Window, output_sizes, slide
from tilewright.graph.scalar import Scalar
from tilewright.graph.sizes import assume_equal
from tilewright.indexing.expression import ONE


def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, windows: Sequence[Window], groups: int) -> Tensor:
    """`x` is [batch, channels, *space] and `weight` is [filters, channels / groups, *taps]."""
    dtype = common_type(x, weight)
    counts = output_sizes(x, windows)
    problem = f"an input of {list(x.shape)} in {groups} groups does not fit a weight of {list(weight.shape)}"
    if groups < 1 or weight.rank != x.rank:
        raise Error(problem)
    filters, channels = weight.shape[0] // groups, weight.shape[1]
    assume_equal(x.shape[1], channels * groups, problem)
    assume_equal(weight.shape[0], filters * groups, problem)
    loops = new_loops([*weight.shape[2:], channels])

    def element(at: At) -> Scalar:
        (image, group, output), (*taps, channel) = at[:3], positions(loops)
        pixel, bounds = slide(x, windows, at[3:], tuple(taps))
        value = x.read([image, group * channels + channel, *pixel], bounds)
        return sum_of_products(loops, value, weight.read([group * filters + output, channel, *taps]))

    result: Tensor = compute([x.shape[0], groups, filters, *counts], element)
    if bias is not None:
        bias = reshape(bias, [ONE * groups, filters, *[ONE] * len(windows)])
        result = pointwise(lambda total, shift: total + scalar.cast(shift, total.dtype), result, bias)
    return reshape(cast(result, dtype), [x.shape[0], weight.shape[0], *counts])
