"""The mel scale of pitch."""

from tilewright.graph import scalar
from tilewright.graph.ir import Tensor, compute
from tilewright.graph.ops.views import At
from tilewright.graph.scalar import Scalar, apply, index_value, select
from tilewright.indexing.expression import Index


def mel_weights(bands: Index, length: Index, rate: Scalar, lowest: Scalar, highest: Scalar) -> Tensor:
    """[bins, bands]: triangles whose corners are evenly spaced in mels, and rounded down to bins of a transform."""
    low, high = (apply("log", edge / 700 + 1) for edge in (lowest, highest))

    def real(index: Index) -> Scalar:
        return scalar.cast(index_value(index), rate.dtype)

    def corner(at: At) -> Scalar:
        hertz = (apply("exp", low + (high - low) * real(at[0]) / real(bands + 2)) - 1) * 700
        return apply("floor", real(length + 1) * hertz / rate)

    def weight(at: At) -> Scalar:
        (left, peak, right), own = (corners.read([at[1] + n]) for n in range(3)), real(at[0])
        slope = select(own < peak, (own - left) / (peak - left), (right - own) / (right - peak))
        return select(own.equals(peak), 1, apply("maximum", slope, 0))

    corners = compute([bands + 2], corner)
    return compute([length // 2 + 1, bands], weight)
