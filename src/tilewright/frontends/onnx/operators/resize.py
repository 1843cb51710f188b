"""Resize, and its forerunner Upsample."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import partial

from tilewright.dtypes import DType
from tilewright.errors import Error
from tilewright.frontends.onnx.node import Node, translates
from tilewright.frontends.onnx.values import folded
from tilewright.graph import scalar
from tilewright.graph.ir import Tensor
from tilewright.graph.ops import control, elementwise, quantization, resizing, views
from tilewright.graph.ops.elementwise import cast, widen
from tilewright.graph.ops.views import normalize_axis
from tilewright.graph.scalar import Literal, Scalar, apply, index_value, select
from tilewright.graph.sizes import assume_nonnegative
from tilewright.indexing.expression import ONE, ZERO, Index, ceil_divide, maximum, minimum

_TRANSFORMS = "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"
_CROP = "tf_crop_and_resize"
_ROUNDINGS: dict[str, Callable[[Scalar], Scalar]] = {
    "round_prefer_floor": lambda x: apply("ceil", x - 0.5),
    "round_prefer_ceil": lambda x: apply("floor", x + 0.5),
    "floor": partial(apply, "floor"),
    "ceil": partial(apply, "ceil"),
}
_FINEST_EXACT_SCALE = 256  # a scale with a denominator up to this keeps a size symbolic


def _real(size: Index, dtype: DType = DType.FLOAT64) -> Scalar:
    return scalar.cast(index_value(size), dtype)


@dataclass(frozen=True)
class _Axis:
    """Its scale is `new / old`: two sizes in float64, which keeps ties exact, or a given float32 and 1."""

    length: Index
    count: Index
    new: Scalar
    old: Scalar
    region: tuple[Scalar, Scalar] | None

    @property
    def whole_scale(self) -> int | None:
        scale = self.new / self.old
        if isinstance(scale, Literal) and float(scale.value).is_integer():
            return int(scale.value)
        is_by_sizes = self.old is _real(self.length) and self.count % self.length is ZERO
        return (self.count // self.length).constant if is_by_sizes else None

    def coordinate(self, transform: str, owner: str, position: Index) -> Scalar:
        new, length, count = (_real(size, self.new.dtype) for size in (position, self.length, self.count))
        centered = (new + 0.5) * self.old / self.new - 0.5
        if self.region:
            start, end = (scalar.cast(edge, new.dtype) for edge in self.region)
            along = start * (length - 1) + new * (end - start) * (length - 1) / (count - 1)
            return select(count > 1, along, (start + end) * (length - 1) * 0.5)
        match transform:
            case "half_pixel_symmetric":
                return length * 0.5 * (1 - count * self.old / (length * self.new)) + centered
            case "pytorch_half_pixel":
                return select(count > 1, centered, 0)
            case "align_corners":
                # ONNX's text divides by the whole size of the result, and its tests by the fractional one.
                problem = f"{owner}: align_corners is ambiguous where a scale gives a fractional size; pass sizes"
                is_whole = scalar.check((length * self.new / self.old).equals(count), problem)
                return select(is_whole & (count > 1), new * (length - 1) / (count - 1), 0)
            case "asymmetric":
                return new * self.old / self.new
            case "tf_half_pixel_for_nn":
                return centered + 0.5
        return centered


def _given(node: Node, position: int, count: int) -> list[Scalar]:
    if node.optional(position) is None or node.of_known_length(position).size is ZERO:
        return []
    elementwise.require_floats(node[position])
    return list(map(widen, control.elements_of(folded(node.shaped(position, count)))))


def _by_scale(length: Index, scale: Scalar, region: tuple[Scalar, Scalar] | None, name: str) -> _Axis:
    if isinstance(scale, Literal) and not 0 < scale.value < math.inf:
        raise Error(f"a scale is {scale.value}; it must be positive")
    ratio = Fraction(float(scale.value)) if isinstance(scale, Literal) and not region else None
    if ratio and ratio.denominator <= _FINEST_EXACT_SCALE:
        count = length * ratio.numerator // ratio.denominator
    else:
        share = scalar.cast(region[1] - region[0], scale.dtype) if region else 1
        size = scalar.cast(apply("floor", _real(length, scale.dtype) * share * scale), DType.INT64)
        count = control.read_size(views.full((), size), name)
    return _Axis(length, count, scale, scalar.literal(1, scale.dtype), region)


def _axes(node: Node, crops: bool) -> dict[int, _Axis]:
    x = node[0]
    axes = [normalize_axis(axis, x.rank) for axis in node.attribute("axes", range(x.rank))]
    lengths = [x.shape[axis] for axis in axes]
    edges = _given(node, 1, 2 * len(axes)) if crops else []
    if crops and not edges:
        raise Error(f"{_CROP} needs a region of interest")
    regions = [(edges[n], edges[n + len(axes)]) if crops else None for n in range(len(axes))]
    scales: list[Scalar] = [scalar.literal(value, DType.FLOAT32) for value in node.attribute("scales", [])]
    if scales := scales or _given(node, 2 if node.opset >= 11 else 1, len(axes)):
        if len(scales) != len(axes):
            raise Error(f"there are {len(scales)} scales for {len(axes)} axes; give one for each")
        labels = (f"{node.label}.{axis}" for axis in axes)
        return dict(zip(axes, map(_by_scale, lengths, scales, regions, labels), strict=True))
    node.shaped(3, len(axes))
    counts = node.sizes("sizes", 3)
    ratios = list(zip(counts, lengths, strict=True))
    if (policy := node.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")) == "stretch":
        return {a: _Axis(n, m, _real(m), _real(n), r) for a, (m, n), r in zip(axes, ratios, regions, strict=True)}
    extremum = partial(apply, "minimum" if policy == "not_larger" else "maximum")
    scale, result = functools.reduce(extremum, (_real(m) / _real(n) for m, n in ratios)), {}
    for axis, length, region in zip(axes, lengths, regions, strict=True):
        size = scalar.cast(apply("floor", scale * _real(length) + 0.5), DType.INT64)
        count = control.read_size(views.full((), size), f"{node.label}.{axis}")
        result[axis] = _Axis(length, count, scale, _real(ONE), region)
    return result


@translates("Resize", "Upsample")
def _resize(node: Node) -> Tensor:
    x, mode, is_old = node[0], node.choice("mode", "nearest", "linear", "cubic"), node.opset < 11
    transforms = ("asymmetric",) if is_old else (*_TRANSFORMS, "tf_half_pixel_for_nn", _CROP)
    transform = node.choice("coordinate_transformation_mode", *transforms)
    rounding = node.choice("nearest_mode", *_ROUNDINGS)
    is_floored = transform == "asymmetric" and (is_old or rounding == "floor")
    repeats = mode == "nearest" and (is_floored or (transform in _TRANSFORMS[:3] and rounding.startswith("round")))
    kernel = resizing.LINEAR if mode == "linear" else resizing.cubic(node.attribute("cubic_coeff_a", -0.75))
    if mode != "nearest" and not x.dtype.is_float:
        x = cast(x, DType.FLOAT32 if x.dtype.bytes < 4 else DType.FLOAT64)

    def resample(x: Tensor, axis: int, along: _Axis) -> Tensor:
        coordinate = partial(along.coordinate, transform, str(node))

        def rounded(position: Index) -> Scalar:
            place = coordinate(position)
            if is_old:
                return select(along.new < along.old, apply("ceil", place), apply("floor", place))
            return _ROUNDINGS[rounding](place)

        assume_nonnegative(along.count, f"the size {along.count} is negative")
        if along.whole_scale and not along.region and (along.whole_scale == 1 or repeats):
            return resizing.repeat(x, axis, along.whole_scale)
        assume_nonnegative(along.length - minimum(along.count, 1), f"axis {axis} is empty, and cannot grow")
        if mode == "nearest":
            return resizing.nearest(x, axis, along.count, rounded, str(node))
        reach = maximum(ceil_divide(along.length, maximum(along.count - 1, 1)), 1)
        widening = (apply("maximum", along.old / along.new, 1), reach) if node.attribute("antialias", 0) else None
        excludes = bool(node.attribute("exclude_outside", 0))
        return resizing.interpolate(x, axis, along.count, coordinate, kernel, excludes, widening, str(node))

    axes = _axes(node, transform == _CROP)
    for axis, along in axes.items():
        x = resample(x, axis, along)
    for axis, along in axes.items():
        if along.region:
            coordinate = partial(along.coordinate, transform, str(node))
            x = resizing.fill_outside(x, axis, coordinate, along.length, node.attribute("extrapolation_value", 0.0))
    if x.dtype.is_float and not node[0].dtype.is_float:
        return quantization.quantize(x, None, node[0].dtype)
    return cast(x, node[0].dtype)
