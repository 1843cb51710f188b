"""Products, convolutions, normalization, Fourier transforms and linear algebra."""

from collections.abc import Sequence

import numpy as np

from tilewright.dtypes import DType
from tilewright.frontends.stablehlo.call import Call, translates
from tilewright.graph.ir import Tensor
from tilewright.graph.ops import complexes, fourier, linear_algebra, products, reductions, views
from tilewright.graph.ops.arranging import move_axis, row, with_unit_axis
from tilewright.graph.ops.complexes import Parts
from tilewright.graph.ops.elementwise import cast
from tilewright.graph.ops.products import Pairing
from tilewright.graph.ops.windows import Window
from tilewright.graph.scalar import literal
from tilewright.indexing.expression import ZERO, Index


def windows_of(
    taps: Sequence[Index], strides: Sequence[int], dilations: Sequence[int], padding: Sequence[Index]
) -> list[Window]:
    """All but the taps may be left empty."""
    ones, padding = [1] * len(taps), padding or [ZERO] * 2 * len(taps)
    return list(map(Window, taps, strides or ones, dilations or ones, padding[::2], padding[1::2]))


def _factors(call: Call, narrowest: DType) -> list[Parts]:
    """Both in one type. Floats stay as they are if they compute in at least the width of the result."""
    left, right = (x[0].dtype for x in call.values[:2])
    if left is right and left.is_float and call.result.dtype.is_float and narrowest.bytes >= call.result.dtype.bytes:
        return call.values[:2]
    return [tuple(cast(part, call.result.dtype.computed) for part in x) for x in call.values[:2]]


@translates("dot_general")
def _dot_general(call: Call) -> Parts:
    numbers = call.attribute("dot_dimension_numbers")
    summed, batch = (
        Pairing(numbers[f"lhs_{kind}_dimensions"], numbers[f"rhs_{kind}_dimensions"])
        for kind in ("contracting", "batching")
    )
    factors = _factors(call, call.tensors[0].dtype.computed)
    result = complexes.bilinear(lambda x, y: products.contract(x, y, summed, batch), *factors)
    return complexes.with_parts(result, call.result.parts)


@translates("convolution", "dynamic_conv")
def _convolution(call: Call) -> Parts:
    numbers = call.attribute("dimension_numbers")
    if 0 in call.result.shape and None not in call.result.shape:  # here the filter may be larger than the image
        return (views.full(call.result_shape(3), literal(0, call.result.dtype)),) * call.result.parts

    def order(tensor: str, first: str, second: str) -> list[int]:
        leading = (numbers[f"{tensor}_{axis}_dimension"] for axis in (first, second))
        return [*leading, *numbers[f"{tensor}_spatial_dimensions"]]

    images, filters = order("input", "batch", "feature"), order("kernel", "output_feature", "input_feature")
    groups, batch_groups = call.attribute("feature_group_count"), call.attribute("batch_group_count")
    reversed_axes = [axis for axis, is_reversed in enumerate(call.attribute("window_reversal", []), 2) if is_reversed]
    spacings = call.attribute("lhs_dilation") or [1] * len(images[2:])

    def convolve(x: Tensor, weight: Tensor) -> Tensor:
        x, weight = views.transpose(x, images), views.flip(views.transpose(weight, filters), reversed_axes)
        steps = call.attribute("window_strides"), call.attribute("rhs_dilation")
        windows = windows_of(weight.shape[2:], *steps, call.sizes("padding", 2))
        if images[1] < images[0] and groups == 1 and max(spacings, default=1) == 1:  # as JAX writes a weight gradient
            result = products.convolution_over_batch(x, weight, windows, batch_groups)
        else:
            x = products.groups_to_channels(x, batch_groups)
            result = products.spread_convolution(x, weight, windows, spacings, groups * batch_groups)
        return views.transpose(result, np.argsort(order("output", "batch", "feature")).tolist())

    return complexes.with_parts(complexes.bilinear(convolve, *_factors(call, call.tensors[0].dtype)), call.result.parts)


@translates("batch_norm_inference", "batch_norm_training")
def _batch_norm(call: Call) -> Parts:
    """Training also gives the statistics that it took."""
    (x, scale, shift, *stored), features = call.tensors, call.attribute("feature_index")
    others = [axis for axis in range(x.rank) if axis != features]
    taken = [] if stored else [views.reshape(y, scale.shape) for y in reductions.variance_and_mean(x, others, 0)[::-1]]
    mean, variance = stored or taken
    lifted = with_unit_axis(move_axis(x, features, 0), 0)
    result = reductions.batch_norm(lifted, scale, shift, mean, variance, call.attribute("epsilon"))
    return move_axis(row(result, 0), 0, features), *taken


@translates("fft")
def _fft(call: Call) -> Tensor | Parts:
    x, kind, lengths = call.values[0], call.attribute("fft_type"), call.attribute("fft_length")
    *outer, last = enumerate(lengths, x[0].rank - len(lengths))
    step = fourier.inverse if kind.startswith("I") else fourier.transform
    if kind != "IRFFT":
        x = fourier.transform_of_real(call[0], *last) if kind == "RFFT" else step(x, *last)
    for axis, length in outer:
        x = step(x, axis, length)
    return fourier.inverse_to_real(x, *last) if kind == "IRFFT" else x


@translates("cholesky")
def _cholesky(call: Call) -> Parts:
    if call.attribute("lower"):
        return linear_algebra.cholesky(call.values[0], call.label)
    return linear_algebra.transposed(linear_algebra.cholesky(linear_algebra.transposed(call.values[0]), call.label))


@translates("triangular_solve")
def _triangular_solve(call: Call) -> Parts:
    """A matrix on the right is one on the left, once the whole equation is transposed."""
    (matrix, b), lower, is_left = call.values, call.attribute("lower"), call.attribute("left_side")
    if call.attribute("transpose_a") == "ADJOINT":
        matrix = linear_algebra.conjugated(matrix)
    if is_left != (call.attribute("transpose_a") == "NO_TRANSPOSE"):
        matrix, lower = linear_algebra.transposed(matrix), not lower
    b = b if is_left else linear_algebra.transposed(b)
    x = linear_algebra.solve_triangular(matrix, b, lower, call.attribute("unit_diagonal"), call.label)
    return x if is_left else linear_algebra.transposed(x)
