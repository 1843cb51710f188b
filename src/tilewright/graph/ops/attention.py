"""Scaled dot-product attention and its gradients, written as plain products. Dispatch creation fuses them."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tilewright.dtypes import DType
from tilewright.graph import scalar
from tilewright.graph.ir import Tensor, compute, new_loops, positions
from tilewright.graph.ops import random
from tilewright.graph.ops.contractions import matmul, sum_of_products
from tilewright.graph.ops.elementwise import arithmetic, cast, common_type, pointwise, require_operation, widen
from tilewright.graph.ops.reductions import reduce
from tilewright.graph.ops.views import At, broadcast_indices, transpose, with_axis
from tilewright.graph.scalar import Scalar, apply, select
from tilewright.graph.sizes import assume_equal
from tilewright.graph.softmax import Part, Softmax
from tilewright.indexing.expression import ZERO, Index
from tilewright.indexing.maps import Bound, linearize

_GREATEST_SCORE = 2**20


class Statistics(NamedTuple):
    """Of each query's scores, as [..., queries, 1]. Added up, they would lose the total beside a huge mask."""

    peak: Tensor
    log_total: Tensor  # infinite where every key is masked


class Dropout(NamedTuple):
    probability: float
    seed: Tensor


@dataclass(frozen=True)
class Attention:
    """Operands are [..., heads, length, depth]. Consecutive heads of the query may share one of the key and value."""

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    mask: Tensor | None = None  # true where a query may see a key, or else added to the scores
    lookahead: Index | None = None  # query i sees the keys up to i + lookahead
    dropout: Dropout | None = None

    def forward(self) -> tuple[Tensor, Statistics]:
        """A query that sees no key gives zeros."""
        scores = compute(self._scores.shape, lambda at: self._where_visible(at, self._scores.read(at), -math.inf))
        axis = scores.rank - 1
        require_operation("exp", scores.dtype)
        peak = Softmax(reduce("maximum", scores, [axis], keep_axes=True), Part.PEAK, scores, axis)
        relative = arithmetic(lambda score, peak: apply("exp", score - _finite(peak)), scores, peak)
        total = Softmax(reduce("add", relative, [axis], keep_axes=True), Part.TOTAL, scores, axis)
        weights = arithmetic(lambda weight, total: weight * select(total.equals(0), 0, 1 / total), relative, total)
        weights = self._dropped(Softmax(weights, Part.WEIGHTS_OR_ZEROS, scores, axis))
        result = matmul(cast(weights, self._dtype), self._for_each_head(self.value))
        log_total = arithmetic(lambda total: select(total.equals(0), math.inf, apply("log", total)), total)
        return cast(result, self._dtype), Statistics(arithmetic(_finite, peak), log_total)

    def backward(self, gradient: Tensor, result: Tensor, statistics: Statistics) -> list[Tensor]:
        """The gradients of the query, the key and the value, and of the scores with the mask added."""
        wide = self._scores.dtype

        def weight(score: Scalar, peak: Scalar, log_total: Scalar) -> Scalar:
            return apply("exp", score - peak - log_total if self._has_bias else score - (peak + log_total))

        weights = arithmetic(weight, self._scores, *statistics)
        overlap = arithmetic(Scalar.__mul__, cast(gradient, wide), cast(result, wide))
        of_weights = self._dropped(matmul(gradient, _swapped(self._for_each_head(self.value))))
        mean = arithmetic(self._checked, reduce("add", overlap, [overlap.rank - 1], keep_axes=True), statistics.peak)
        of_scores = arithmetic(lambda weight, gradient, mean: weight * (gradient - mean), weights, of_weights, mean)
        of_scores, weights = map(self._visible_part, (of_scores, self._dropped(weights)))
        narrow = cast(of_scores, self._dtype)
        unscaled = matmul(narrow, self._for_each_head(self.key)), self._over_queries(narrow, self.query)
        results = [arithmetic(lambda value: value * self.scale, x) for x in unscaled]
        results.append(self._over_queries(cast(weights, self._dtype), gradient))
        return [*(cast(x, self._dtype) for x in results), of_scores]

    def _checked(self, value: Scalar, peak: Scalar) -> Scalar:
        """Scores that are computed again may differ in their last place, and from some size on that overflows.

        Any remedy would cost an instruction for each score. A huge negative bias is exact, and infinity stays visible.
        """
        magnitude = peak if self._has_bias else apply("abs", peak)
        problem = f"attention's gradients need scaled scores within {_GREATEST_SCORE:,}; normalise the queries and keys"
        return select(scalar.check(~((magnitude > _GREATEST_SCORE) & (magnitude < math.inf)), problem), value, 0)

    @property
    def _dtype(self) -> DType:
        return common_type(self.query, self.key, self.value)

    @property
    def _has_bias(self) -> bool:
        return self.mask is not None and self.mask.dtype is not DType.BOOL

    @cached_property
    def _group(self) -> Index:
        heads, shared = self.query.shape[-3], self.key.shape[-3]
        assume_equal(heads // shared * shared, heads, f"{heads} heads of the query cannot share {shared} of the key")
        return heads // shared

    def _for_each_head(self, x: Tensor) -> Tensor:
        axis = x.rank - 3
        shape = with_axis(x.shape, axis, self.query.shape[-3])
        return compute(shape, lambda at: x.read(with_axis(at, axis, at[axis] // self._group)))

    @cached_property
    def _scores(self) -> Tensor:
        products = matmul(self.query, _swapped(self._for_each_head(self.key)))

        def element(at: At) -> Scalar:
            score = products.read(at) * self.scale
            if self.mask is None:
                return score
            mask = self.mask.read(broadcast_indices(self.mask.shape, at))
            return score + scalar.cast(widen(mask), score.dtype) if self._has_bias else select(mask, score, -math.inf)

        return compute(products.shape, element)

    def _where_visible(self, at: At, value: Scalar, otherwise: float) -> Scalar:
        if self.lookahead is None:
            return value
        distance = Bound(at[-2] + self.lookahead - at[-1], self.query.shape[-2] + self.lookahead)
        return select(scalar.within([distance]), value, otherwise)

    def _visible_part(self, x: Tensor) -> Tensor:
        return compute(x.shape, lambda at: self._where_visible(at, x.read(at), 0))

    def _dropped(self, x: Tensor) -> Tensor:
        if self.dropout is None:
            return x
        probability, seed = self.dropout

        def element(at: At) -> Scalar:
            word, _ = random.words(seed.read([ZERO] * seed.rank), scalar.index_value(linearize(at, x.shape)))
            return select(word < min(int(probability * 2**32), 2**32 - 1), 0, x.read(at))

        kept = compute(x.shape, element)
        return pointwise(lambda value: value * (1 / (1 - probability) if probability < 1 else 0), kept)

    def _over_queries(self, weights: Tensor, x: Tensor) -> Tensor:
        """For each key, the weighted sum of `x` over the queries of all the heads that share it."""
        loops = new_loops([self._group, x.shape[-2]])
        member, query = positions(loops)

        def element(at: At) -> Scalar:
            *batch, shared, key, column = at
            row = *batch, shared * self._group + member, query
            return sum_of_products(loops, weights.read((*row, key)), x.read((*row, column)))

        return compute([*self.key.shape[:-1], x.shape[-1]], element)


def _finite(peak: Scalar) -> Scalar:
    return select(peak.equals(-math.inf), 0, peak)


def _swapped(x: Tensor) -> Tensor:
    return transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])
