"""The gradients of batch and layer normalisation.

Each sum reads the stored operands itself, so that nothing of their size is written but the input's gradient.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from tilewright.graph import scalar
from tilewright.graph.ir import Tensor
from tilewright.graph.ops.elementwise import pointwise
from tilewright.graph.ops.reductions import reduce
from tilewright.graph.scalar import Scalar
from tilewright.indexing.expression import product


@dataclass(frozen=True)
class Normalization:
    """`(x - mean) * inverse * scale + shift`, and the `gradient` of that. All broadcast to `x`."""

    gradient: Tensor
    x: Tensor
    mean: Tensor
    inverse: Tensor  # of the standard deviation
    scale: Tensor

    def _each(self, function: Callable[..., Scalar], *others: Tensor) -> Tensor:
        """`function` of the gradient, the normalised input, and elements of the others."""

        def element(*values: Scalar) -> Scalar:
            gradient, x, mean, inverse, *rest = (scalar.cast(value, self.x.dtype.computed) for value in values)
            return function(gradient, (x - mean) * inverse, *rest)

        return pointwise(element, self.gradient, self.x, self.mean, self.inverse, *others)

    def _sums(self, axes: Collection[int], weight: Callable[[Scalar, Scalar], Scalar]) -> list[Tensor]:
        """Of `weight(gradient, scale)`, with the normalised input as a factor and without."""
        terms = (
            self._each(lambda gradient, normalized, scale: weight(gradient, scale) * normalized, self.scale),
            self._each(lambda gradient, _, scale: weight(gradient, scale), self.scale),
        )
        return [reduce("add", term, axes, keep_axes=True) for term in terms]

    def _share(self, axes: Collection[int]) -> Scalar:
        return 1 / scalar.cast(scalar.index_value(product(self.x.shape[axis] for axis in axes)), self.x.dtype.computed)

    def over_batch(self, uses_own_statistics: bool) -> list[Tensor]:
        """The gradients of `x`, the scale and the shift, for channels on axis 1. They are not yet rounded."""
        axes = {0, *range(2, self.x.rank)}
        sums = self._sums(axes, lambda gradient, _: gradient)

        def of_x(gradient: Scalar, normalized: Scalar, along: Scalar, total: Scalar, *factors: Scalar) -> Scalar:
            explained = normalized * (along * self._share(axes)) + total * self._share(axes)
            return (gradient - explained if uses_own_statistics else gradient) * Scalar.__mul__(*factors)

        return [self._each(of_x, *sums, self.inverse, self.scale), *sums]

    def over_layer(self, axes: Collection[int]) -> list[Tensor]:
        """The same, where the statistics and the parameters both span `axes`."""

        def of_x(gradient: Scalar, normalized: Scalar, along: Scalar, total: Scalar, *factors: Scalar) -> Scalar:
            inverse, scale = factors
            return (gradient * scale - (normalized * along + total) * self._share(axes)) * inverse

        of_parameters = self._sums(set(range(self.x.rank)) - set(axes), lambda gradient, _: gradient)
        return [self._each(of_x, *self._sums(axes, Scalar.__mul__), self.inverse, self.scale), *of_parameters]
