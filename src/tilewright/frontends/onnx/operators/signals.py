"""Fourier transforms. The last axis of a signal holds its real part, and perhaps its imaginary part."""

from collections.abc import Sequence

from tilewright.dtypes import DType
from tilewright.errors import Error
from tilewright.frontends.onnx.node import Node, translates
from tilewright.frontends.onnx.values import element_type
from tilewright.graph import scalar
from tilewright.graph.ir import Tensor
from tilewright.graph.ops import arranging, elementwise, fourier, views
from tilewright.graph.ops.elementwise import arithmetic, cast
from tilewright.graph.ops.mels import mel_weights
from tilewright.graph.ops.views import normalize_axis, with_axis
from tilewright.graph.ops.windows import Window
from tilewright.graph.scalar import Scalar
from tilewright.graph.sizes import assume_nonnegative
from tilewright.indexing.expression import ZERO, Index, as_index, minimum


def _parts(node: Node, x: Tensor) -> tuple[Tensor, ...]:
    elementwise.require_floats(x)
    if x.rank < 2 or node.static(x.shape[-1], "the last size") not in (1, 2):
        raise Error(f"the signal is {list(x.shape)}; its last axis must have size 1 or 2")
    return tuple(cast(arranging.row(x, n, x.rank - 1), x.dtype.computed) for n in range(x.shape[-1].offset))


def _length(node: Node, position: int, default: Index) -> int:
    if given := node.integers("length", position):
        default = as_index(given[0])
    if (length := node.static(default, "the length of the transform")) < 1:
        raise Error(f"the length of the transform is {length}; it must be positive")
    return length


def _resized(parts: Sequence[Tensor], axis: int, length: int) -> tuple[Tensor, ...]:
    none, zero = [ZERO] * parts[0].rank, scalar.literal(0, parts[0].dtype)
    return tuple(views.pad(x, none, with_axis(none, axis, length - x.shape[axis]), zero) for x in parts)


def _forward(parts: Sequence[Tensor], axis: int, length: int, is_onesided: bool) -> Sequence[Tensor]:
    spectrum = fourier.transform(_resized(parts, axis, length), axis, length)
    return _resized(spectrum, axis, length // 2 + 1) if is_onesided else spectrum


@translates("DFT")
def _transform(node: Node) -> Tensor:
    parts, is_onesided = _parts(node, node[0]), bool(node.attribute("onesided", 0))
    given = node.attribute("axis", 1) if node.opset < 20 else (node.integers("axes", 2) or [-2])[0]
    if (axis := normalize_axis(given, node[0].rank)) == parts[0].rank:
        raise Error("the last axis holds the real and imaginary parts; transform another")
    extent = parts[0].shape[axis]
    if not node.attribute("inverse", 0):
        results = _forward(parts, axis, _length(node, 1, extent), is_onesided)
    else:
        parts = (*parts, views.full(parts[0].shape, scalar.literal(0, parts[0].dtype)))[:2]
        length = _length(node, 1, 2 * extent - 2 if is_onesided else extent)
        if is_onesided:
            results = [fourier.inverse_to_real(_resized(parts, axis, length // 2 + 1), axis, length)]
        else:
            results = fourier.inverse(_resized(parts, axis, length), axis, length)
    return cast(arranging.stack(results, parts[0].rank), node[0].dtype)


@translates("STFT")
def _short_time_transform(node: Node) -> Tensor:
    signal, window = node.of_rank(0, 2, 3), node.optional(2)
    parts = _parts(node, signal if signal.rank == 3 else arranging.with_unit_axis(signal, 2))
    length, (step, *_) = _length(node, 3, window.size if window else signal.shape[1]), node.integers("step", 1) or [0]
    Window(as_index(length), step).count(signal.shape[1])  # which checks them
    frames = [views.windows_along(x, 1, as_index(length), step) for x in parts]
    if window:
        frames = [arithmetic(Scalar.__mul__, x, cast(node.shaped(2, length), x.dtype)) for x in frames]
    return cast(arranging.stack(_forward(frames, 2, length, bool(node.attribute("onesided", 1))), 3), signal.dtype)


@translates("MelWeightMatrix")
def _mel_weights(node: Node) -> Tensor:
    bands, length = node.size("bands", 0), node.size("length", 1)
    assume_nonnegative(minimum(bands, length), "the counts of bands and of samples must not be negative")
    rate, lowest, highest = (scalar.cast(node.scalar(position), DType.FLOAT64) for position in (2, 3, 4))
    weights = mel_weights(bands, length, rate, lowest, highest)
    return cast(weights, element_type(node.attribute("output_datatype", 1)))
