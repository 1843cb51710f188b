"""Ops that move patches and regions of images."""

from functools import partial

from tilewright.errors import Error
from tilewright.frontends.onnx.node import Node, translates
from tilewright.frontends.onnx.operators.layers import covered, kernel_of, stated_windows, windows_of
from tilewright.graph import scalar
from tilewright.graph.ir import Tensor
from tilewright.graph.ops import (
    activations,
    arranging,
    control,
    convolutions,
    detection,
    elementwise,
    grids,
    scatters,
    views,
)
from tilewright.graph.ops.elementwise import arithmetic, cast, pointwise
from tilewright.graph.ops.views import At
from tilewright.graph.ops.windows import Window, output_sizes
from tilewright.graph.scalar import Scalar, apply, index_value
from tilewright.graph.sizes import assume_equal
from tilewright.indexing.expression import ONE, ZERO, Index, as_index, product


@translates("MaxUnpool")
def _unpool(node: Node) -> Tensor:
    x, windows = node[0], stated_windows(node, kernel_of(node), node[0].rank - 2)
    space = [covered(w, count) - w.before - w.after for w, count in zip(windows, x.shape[2:], strict=True)]
    shape = node.sizes("output_shape", 2) if node.optional(2) else [*x.shape[:2], *space]
    values, places = (views.reshape(y, [x.size]) for y in (x, node.shaped(1, *x.shape)))
    empty = views.full([product(shape)], scalar.literal(0, x.dtype))
    return views.reshape(scatters.put_along(None, empty, places, values, 0, str(node)), shape)


@translates("GridSample", "com.microsoft.GridSample")
def _sample_grid(node: Node) -> Tensor:
    x, grid = node[0], node.of_rank(1, max(node[0].rank, 3))
    node.shaped(1, x.shape[0], *grid.shape[1:-1], x.rank - 2)
    elementwise.require_floats(x)
    kernel = node.choice("mode", "linear", "nearest", "cubic", "bilinear", "bicubic").removeprefix("bi")
    padding, aligns = node.choice("padding_mode", "zeros", "border", "reflection"), node.attribute("align_corners", 0)
    return grids.sample(x, cast(grid, x.dtype.computed), grids.Sampling(kernel, padding, bool(aligns)), str(node))


@translates("Col2Im")
def _columns_to_image(node: Node) -> Tensor:
    space, taps = node.sizes("image_shape", 1), node.sizes("block_shape", 2)
    x, windows = node.of_rank(0, 3), stated_windows(node, taps, len(space))
    channels = x.shape[1] // product(taps)
    blocks = views.reshape(x, [x.shape[0], channels, *taps, *map(Window.count, windows, space)])

    def place(at: At) -> list[Index | Scalar]:
        return [*at[:2], *map(index_value, map(Window.position, windows, at[2 + len(taps) :], at[2:]))]

    return scatters.scatter(
        "add", views.full([x.shape[0], channels, *space], scalar.literal(0, x.dtype)), blocks, place
    )


@translates("DeformConv")
def _deformable_convolution(node: Node) -> Tensor:
    x, weight, groups = node[0], node[1], as_index(node.attribute("offset_group", 1))
    elementwise.require_floats(x)
    windows = windows_of(node, weight.shape[2:])
    space, taps = output_sizes(x, windows), product(weight.shape[2:])
    assume_equal(x.shape[1] // groups * groups, x.shape[1], f"{x.shape[1]} channels do not make {groups} offset groups")
    offsets = views.reshape(cast(node[2], x.dtype), [x.shape[0], groups, taps, as_index(len(space)), *space])
    mask = views.reshape(cast(node[4], x.dtype), [x.shape[0], groups, taps, *space]) if node.optional(4) else None
    patches = arranging.merge_axes(detection.deformed_patches(x, offsets, mask, windows, str(node)), 1, 1 + len(space))
    weight = views.reshape(weight, [weight.shape[0], weight.shape[1] * taps, *[ONE] * len(space)])
    points = [Window(ONE)] * len(space)
    return convolutions.convolution(patches, weight, node.optional(3), points, node.attribute("group", 1))


@translates("RoiAlign")
def _align_regions(node: Node) -> Tensor:
    x, count = node.of_rank(0, 4), node[2].size
    elementwise.require_floats(x)
    modes = ("half_pixel", "output_half_pixel")[:: 1 if node.opset >= 16 else -1]
    shift = 0.5 if node.choice("coordinate_transformation_mode", *modes) == "half_pixel" else 0
    scale, boxes = node.attribute("spatial_scale", 1.0), cast(node.shaped(1, count, 4), x.dtype.computed)
    starts, ends = (views.flip(y, [1]) for y in arranging.parts(arithmetic(lambda v: v * scale - shift, boxes), 2))
    lengths = arithmetic(lambda low, high: high - low if shift else apply("maximum", high - low, 1), starts, ends)
    bins = node.attribute("output_height", 1), node.attribute("output_width", 1)
    if min(bins) < 1:
        raise Error(f"the output is {bins[0]} by {bins[1]}; both must be positive")
    samples, averages = max(node.attribute("sampling_ratio", 0), 0), node.choice("mode", "avg", "max") == "avg"
    return detection.align_regions(x, starts, lengths, node.of_rank(2, 1), bins, samples, averages, node.label)


@translates("NonMaxSuppression")
def _suppress(node: Node) -> Tensor:
    scores = node.of_rank(1, 3)
    first, second = arranging.parts(node.shaped(0, scores.shape[0], scores.shape[2], 4), 2)
    if node.attribute("center_point_box", 0):
        lows, highs = (
            arithmetic(partial(lambda h, at, size: at + size * h, half), first, second) for half in (-0.5, 0.5)
        )
    else:
        lows, highs = (arithmetic(partial(apply, name), first, second) for name in ("minimum", "maximum"))
    most = activations.clamp(node.scalar(2), 0, index_value(scores.shape[2])) if node.optional(2) else index_value(ZERO)
    overlap = node.scalar(3) if node.optional(3) else scalar.literal(0, scores.dtype)
    eligible = pointwise(lambda score: score > node.scalar(4) if node.optional(4) else scalar.TRUE, scores)
    count = control.read_size(views.full((), most), f"{node.label}.most")
    return detection.suppress_overlaps(lows, highs, scores, eligible, count, overlap, node.label)
